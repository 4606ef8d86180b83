"""Run NNCF: `static` with a `preset`, or `int4` with a `group` size and perhaps `awq` and `scale_estimation`."""

import os
from pathlib import Path

from benchmarks.peers.job import PeerJob

os.environ["NNCF_CI"] = "1"  # which turns its telemetry off
import nncf
import numpy as np
import onnx

JOB = PeerJob.given()


def static(source: Path, out: Path) -> None:
    model = onnx.load(source)
    first = [node.name for node in model.graph.node[: int(JOB.settings.get("float_nodes", 0))]]
    quantized = nncf.quantize(
        model,
        nncf.Dataset(JOB.samples()),
        preset=nncf.QuantizationPreset(JOB.settings["preset"]),
        fast_bias_correction="accurate_bias" not in JOB.settings,
        ignored_scope=nncf.IgnoredScope(names=first),
    )
    onnx.save(quantized, out)


def int4(source: Path, out: Path) -> None:
    compressed = nncf.compress_weights(
        onnx.load(source),
        mode=nncf.CompressWeightsMode.INT4_ASYM,
        group_size=int(JOB.settings["group"]),
        dataset=nncf.Dataset(JOB.samples()),
        awq="awq" in JOB.settings,
        scale_estimation="scale_estimation" in JOB.settings,
    )
    # It stores a byte for each zero point, which ONNX Runtime refuses. They are packed for it, two to a byte.
    names = {node.input[3] for node in compressed.graph.node if node.op_type == "MatMulNBits" and node.input[3:]}
    for tensor in (each for each in compressed.graph.initializer if each.name in names):
        points = np.pad(onnx.numpy_helper.to_array(tensor), [(0, 0), (0, tensor.dims[1] % 2)])
        tensor.CopyFrom(onnx.numpy_helper.from_array(points[:, ::2] | points[:, 1::2] << 4, tensor.name))
    onnx.save(compressed, out)


if __name__ == "__main__":
    JOB.each_file(static if "static" in JOB.settings else int4)

"""Run ONNX Runtime's quantizers: `dynamic`, `static` with a `method` and perhaps a `percentile`, or `nbits`."""

from pathlib import Path

from benchmarks.peers.job import PeerJob  # first, since it turns the runtime's telemetry off

# isort: split
import onnx
from onnxruntime import quantization

from benchmarks.scorers.figures import Array

JOB = PeerJob.given()


class Reader(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self._samples = iter(JOB.samples())

    def get_next(self) -> dict[str, Array] | None:
        return next(self._samples, None)


def dynamic(source: Path, out: Path) -> None:
    quantization.quantize_dynamic(
        source,
        out,
        per_channel="per_channel" in JOB.settings,
        reduce_range="reduce_range" in JOB.settings,
        weight_type=quantization.QuantType.QUInt8 if "uint8" in JOB.settings else quantization.QuantType.QInt8,
        extra_options={"EnableSubgraph": True},
    )


def static(source: Path, out: Path) -> None:
    quantization.quant_pre_process(source, out, skip_symbolic_shape=True)
    first = [node.name for node in onnx.load(out).graph.node[: int(JOB.settings.get("float_nodes", 0))]]
    quantization.quantize_static(
        onnx.load(out),
        out,
        Reader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_exclude=first,
        calibrate_method=quantization.CalibrationMethod[JOB.settings["method"]],
        extra_options={"CalibPercentile": float(JOB.settings.get("percentile", 99.999))},
    )


def nbits(source: Path, out: Path) -> None:
    """Only its default algorithm takes tables, so those get a second turn."""
    from onnxruntime.quantization import matmul_nbits_quantizer as tools

    algorithms = {"k_quant": tools.KQuantWeightOnlyQuantConfig(), "hqq": tools.HQQWeightOnlyQuantConfig(block_size=32)}
    model = onnx.load(source)
    for operator, algorithm in (("MatMul", algorithms.get(JOB.settings["nbits"])), ("Gather", None)):
        tool = tools.MatMulNBitsQuantizer(
            model, block_size=32, accuracy_level=4, op_types_to_quantize=(operator,), algo_config=algorithm
        )
        tool.process()
        model = getattr(tool.model, "model", tool.model)
    onnx.save(model, out)


if __name__ == "__main__":
    JOB.each_file(next(each for each in (dynamic, static, nbits) if each.__name__ in JOB.settings))

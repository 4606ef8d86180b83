import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import quantizer
from support.litert import snr

onnxruntime = pytest.importorskip("onnxruntime")
X = np.random.default_rng(0).standard_normal((6, 1, 64)).astype(np.float32)


@pytest.fixture
def original(tmp_path):
    """The second of its three layers has an outlier in each column, which wastes the grid."""
    rng = np.random.default_rng(1)
    weights = rng.standard_normal((3, 64, 64)).astype(np.float32) / 8
    weights[0, :, 0], weights[1, 0] = 0, 8
    nodes = [
        helper.make_node("MatMul", ["x", "w0"], ["a"], "first"),
        helper.make_node("Relu", ["a"], ["b"], "relu"),
        helper.make_node("MatMul", ["b", "w1"], ["c"], "second"),
        helper.make_node("Gemm", ["c", "w2", "bias"], ["y"], "third", transB=1),
    ]
    constants = {f"w{n}": w for n, w in enumerate(weights)} | {"bias": weights[2, 0]}
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 64]) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(v, n) for n, v in constants.items()])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), tmp_path / "a.onnx")
    return tmp_path / "a.onnx"


def by_onnx_runtime(source, target):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, target, reduce_range=True)


def by_us(**options):
    return lambda source, target: quantizer.quantize(source, check=False, **options).save(target)


TOOLS = {
    "hybrid": by_us(),
    "weight-only": by_us(scheme="weight-only"),
    "int4": by_us(bits=4),
    "int8": by_us(scheme="int8", data=X, eval_data=X),
    "onnxruntime": by_onnx_runtime,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_onnx_pairs_are_measured_and_the_worst_layer_found(original, tool):
    small = original.with_name("b.onnx")
    TOOLS[tool](original, small)
    report = quantizer.compare(original, small, data=X)
    sessions = (onnxruntime.InferenceSession(path) for path in (original, small))
    assert report.snr_db == pytest.approx(snr(*([s.run(None, {"x": x})[0] for x in X] for s in sessions)), abs=0.5)
    assert (report.layers[0].name, report.warnings) == ("second", ())
    assert report.layers[0].output_snr_db == pytest.approx(report.snr_db, abs=1.5)
    assert report.quantized_model.latency_ms > 0
    for layer in report.layers:
        assert None not in (layer.local_snr_db, layer.cumulative_snr_db)
        assert not layer.elements or (layer.weight_snr_db > 10 and layer.bytes_saved > 0)

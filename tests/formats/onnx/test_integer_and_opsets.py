"""Full-integer models as the runtime really runs them, and the opset upgrades that they need."""

from collections import Counter

import numpy as np
import onnx
import pytest

from support.onnx_graphs import dense, model, node, normal, quantized, run, session, snr, worst_snr

FEEDS = {"x": normal(1, 8, 12, 12)}
SAMPLES = [{"x": normal(1, 8, 12, 12, seed=seed)} for seed in range(8)]


def residual_network(opset=13, **changed):
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["c1"], "first", pads=[1] * 4),
        node("Relu", ["c1"], ["r1"]),
        node("MaxPool", ["r1"], ["p"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["p", "w2"], ["c2"], "middle", pads=[1] * 4),
        node("Conv", ["c2", "w3"], ["c3"], "third", pads=[1] * 4),
        node("Add", ["c3", "p"], ["sum"]),
        node("Relu", ["sum"], ["r2"]),
        node("Flatten", ["r2"], ["flat"]),
        node("Gemm", ["flat", "w4", "b4"], ["y"], "head", transB=1),
    ]
    weights = {"w1": normal(16, 8, 3, 3) / 8, "b1": normal(16), "w4": normal(10, 576), "b4": normal(10)}
    weights |= {"w2": normal(16, 16, 3, 3) / 12, "w3": normal(16, 16, 3, 3, seed=1) / 12}
    return model(nodes, FEEDS, opset=opset, **weights | changed)


def as_run(written, tmp_path):
    session(written, tmp_path / "optimized.onnx")
    return Counter(each.op_type for each in onnx.load(tmp_path / "optimized.onnx").graph.node)


@pytest.mark.parametrize("granularity", ["channel", "tensor"])
def test_the_runtime_fuses_the_pairs_into_integer_kernels(tmp_path, granularity):
    original = residual_network()
    result, written = quantized(original, scheme="int8", granularity=granularity, data=SAMPLES)
    kernels = as_run(written, tmp_path)
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["QGemm"]) == (3, 1, 1)
    assert not kernels["DequantizeLinear"]
    assert worst_snr(original, written, FEEDS) > 28
    assert all(row.encoding.startswith("int8") and row.local_snr_db > 30 for row in result.report.layers)


def test_the_runtimes_fusions_leave_a_hybrid_products_bias_right():
    feeds = {"x": normal(2, 5, 64) * 100}
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Add", ["h", "b"], ["y"])]
    original = model(nodes, feeds, w=normal(64, 48), b=normal(48) * 1000)
    written = quantized(original)[1]
    assert worst_snr(original, written, feeds) > 33


def test_a_skipped_layer_between_integer_ones_stays_float(tmp_path):
    _, written = quantized(residual_network(), scheme="int8", skip="middle", data=SAMPLES)
    kernels = as_run(written, tmp_path)
    assert (kernels["QLinearConv"], kernels["Conv"]) == (2, 1)


def test_a_dead_channel_keeps_its_bias():
    weights = normal(16, 8, 3, 3) / 8
    weights[0], weights[1] = 0, weights[1] * 1e-12
    original = model([node("Conv", ["x", "w", "b"], ["y"])], FEEDS, w=weights, b=np.full(16, 3, np.float32))
    (y,) = run(quantized(original, scheme="int8", data=SAMPLES)[1], FEEDS)
    np.testing.assert_allclose(y[0, :2], 3, atol=0.05)


def test_masks_are_not_quantized():
    feeds = {"x": np.where(normal(5, 64) > 1, np.float32(-1e9), normal(5, 64))}
    result, _ = quantized(dense()[0], scheme="int8", data=[feeds], rounding="nearest")
    assert (result.plan[0].encoding.scheme, "masks" in result.plan[0].reason) == ("weight-only", True)


@pytest.mark.parametrize(
    ("opset", "options", "expected"),
    [
        (9, {"scheme": "weight-only"}, 9),
        (9, {"scheme": "float16"}, 9),
        (9, {"bits": 4, "scheme": "weight-only"}, 9),
        (9, {"bits": 4}, 12),
        (9, {}, 10),
        (11, {}, 11),
        (11, {"scheme": "int8", "granularity": "tensor"}, 11),
        (11, {"scheme": "int8"}, 13),
    ],
)
def test_the_opset_is_raised_only_where_a_form_needs_it(opset, options, expected):
    original, feeds = dense(opset=opset)
    result, written = quantized(original, data=[feeds], **options)
    assert written.opset_import[0].version == expected
    assert any("upgraded" in note for note in result.notes) == (expected > opset)


def scales(*factors):
    return {"s": np.float32([1, 1, *factors])}


CHANGED_MEANING = {
    "Softmax": (9, ["x"], {"axis": 1}, {}),
    "LogSoftmax": (11, ["x"], {}, {}),
    "Hardmax": (11, ["x"], {"axis": 1}, {}),
    "Upsample": (9, ["x", "s"], {"mode": "linear"}, scales(2, 3)),
    "Upsample nearest": (9, ["x", "s"], {"mode": "nearest"}, scales(1.5, 3)),
    "Resize": (10, ["x", "s"], {"mode": "linear"}, scales(0.5, 2)),
    "Resize nearest": (10, ["x", "s"], {}, scales(1.7, 2)),
    "Resize nearest, down": (10, ["x", "s"], {}, scales(0.6, 0.4)),
    "Slice": (9, ["x"], {"starts": [1], "ends": [-2], "axes": [2]}, {}),
    "Clip": (9, ["x"], {"min": -0.5}, {}),
    "Pad": (9, ["x"], {"pads": [0, 0, 1, 2, 0, 0, 3, 0], "value": 2.0}, {}),
    "Squeeze": (9, ["x"], {"axes": [0]}, {}),
    "ReduceSum": (9, ["x"], {"axes": [2]}, {}),
    "Dropout": (9, ["x"], {}, {}),
}


@pytest.mark.parametrize("scheme", ["hybrid", "int8"])
@pytest.mark.parametrize("case", CHANGED_MEANING)
def test_an_upgrade_keeps_what_operators_mean(case, scheme):
    opset, inputs, attributes, constants = CHANGED_MEANING[case]
    nodes = [node(case.split()[0], inputs, ["y"], **attributes), node("MatMul", ["x", "w"], ["z"])]
    original = model(nodes, FEEDS, "yz", opset, w=normal(12, 200), **constants)
    _, written = quantized(original, scheme=scheme, data=[FEEDS])
    (y, z), (new_y, new_z) = run(original, FEEDS), run(written, FEEDS)
    np.testing.assert_allclose(new_y, y, atol=1e-5)
    assert 33 < snr(z, new_z) < 60


def test_a_model_that_cannot_be_upgraded_falls_back():
    nodes = [node("Hardmax", ["x"], ["y"]), node("MatMul", ["x", "w"], ["z"], "dense")]
    result, written = quantized(model(nodes, FEEDS, "yz", 11, w=normal(12, 200)), scheme="int8", data=[FEEDS])
    (step,) = (step for step in result.plan if step.name == "dense")
    assert (step.encoding.scheme, step.reason) == ("weight-only", "the model cannot be upgraded to opset 13")
    assert written.opset_import[0].version == 11

"""Each float pass, alone in a plan, keeps a model's outputs on the real runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper

from quantizer.core.plan import Plan, Step
from quantizer.formats.opening import open_model
from quantizer.targets.registry import find_target
from support import integer, litert, onnx_graphs
from support.builder import Builder
from support.onnx_graphs import node, normal
from tflite_schema.enums import Activation, Op, Padding
from tflite_schema.reader import read_model

FACTORS = np.geomspace(0.01, 1, 16).astype(np.float32)


def after(source, name, value=None, whole=False, **targeting):
    model = open_model(source)
    step = Step(name, None if whole else model.layers[-1], value)
    return model.rewrite(Plan(find_target(model.format, targeting), passes=(step,))).model.to_bytes()


def assert_same_outputs(original, changed, kinds, kernel_sets=litert.REQUIRED):
    assert [operator.kind for operator in read_model(changed).operators()] == kinds
    inputs = litert.random_inputs(original)
    for kernels in kernel_sets:
        assert litert.snr(litert.run(original, inputs)[0], integer.run_real(changed, inputs, kernels)[0]) > 110


def dense(weights, **options):
    b = Builder()
    return b.build(b.dense(b.input((4, 16)), b.constant(weights * 3), **options))


def test_smoothing_makes_up_for_divided_weights():
    weights = normal(8, 16)
    changed = after(dense(weights / FACTORS), "smoothing", FACTORS)
    assert_same_outputs(dense(weights), changed, ["MUL", "FULLY_CONNECTED"])


@pytest.mark.parametrize("kind", ["RELU", "RELU6", "RELU_N1_TO_1"])
def test_an_unfused_activation_clamps_alike(kind):
    model = dense(normal(8, 16), fused_activation_function=Activation[kind])
    assert_same_outputs(model, after(model, "unfuse activation"), ["FULLY_CONNECTED", kind])


def test_square_becomes_mul():
    b = Builder()
    model = b.build(b.op(Op.SQUARE, [b.input((3, 5))], (3, 5)))
    assert_same_outputs(model, after(model, "square to mul"), ["MUL"])


def test_a_pool_over_the_whole_image_becomes_a_mean():
    b = Builder()
    window = {"filter_height": 4, "filter_width": 6, "stride_h": 1, "stride_w": 1, "padding": Padding.VALID}
    model = b.build(b.op(Op.AVERAGE_POOL_2D, [b.input((2, 4, 6, 3))], (2, 1, 1, 3), "Pool2D", **window))
    assert_same_outputs(model, after(model, "pool to mean"), ["MEAN"])


def test_plain_constants_let_micro_run_float16_weights():
    b = Builder()
    weights = b.op(Op.DEQUANTIZE, [b.constant(normal(8, 16, dtype=np.float16))], (8, 16), version=3)
    model = b.build(b.dense(b.input((4, 16)), weights))
    changed = after(model, "plain constants", whole=True, target="micro")
    assert_same_outputs(model, changed, ["FULLY_CONNECTED"], [*litert.REQUIRED, "micro"])


def assert_same_onnx_outputs(original, changed, feeds):
    assert onnx_graphs.worst_snr(original, changed, feeds) > 110
    return onnx.load_from_string(changed)


def test_onnx_smoothing_makes_up_for_divided_weights():
    feeds, weights, nodes = {"x": normal(4, 16)}, normal(16, 8), [node("MatMul", ["x", "w"], ["y"])]
    changed = after(onnx_graphs.model(nodes, feeds, w=weights / FACTORS[:, None]), "smoothing", FACTORS)
    assert_same_onnx_outputs(onnx_graphs.model(nodes, feeds, w=weights), changed, feeds)


def test_an_upgraded_softmax_still_flattens_its_input():
    feeds = {"x": normal(2, 3, 4)}
    model = onnx_graphs.model([node("Softmax", ["x"], ["y"], axis=1)], feeds, opset=11)
    written = assert_same_onnx_outputs(model, after(model, "opset upgrade", 13, whole=True), feeds)
    assert written.opset_import[0].version == 13


def test_inlining_leaves_no_function():
    feeds, body = {"x": normal(2, 3)}, [node("Tanh", ["a"], ["b"])]
    function = helper.make_function("local", "F", ["a"], ["b"], body, [helper.make_opsetid("", 17)])
    model = onnx_graphs.model([node("F", ["x"], ["y"], domain="local")], feeds, functions=[function])
    written = assert_same_onnx_outputs(model, after(model, "inlining", whole=True), feeds)
    assert onnx_graphs.operators(written) == ["Tanh"] and not written.functions

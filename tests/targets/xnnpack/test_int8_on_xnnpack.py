"""Full-integer models stay on XNNPACK wherever the float model does."""

import numpy as np
import pytest

import quantizer
from quantizer.targets.tflite.operators import facts_for
from support import litert
from support.builder import Builder, quantization
from support.integer import assert_no_redundant_conversions, graph_of, kinds, quantize, run_real, samples, worst_snr
from support.integer_cases import CASES
from tflite_schema.enums import Activation, Op, Padding, TensorType

REAL = [case for case in CASES if facts_for(case.code).integer and any(x.dtype == np.float32 for x in case.feeds)]
ENDS = {"input_type": "int8", "output_type": "int8"}


def between_convolutions(code, *constants):
    b = Builder()
    y = b.conv(b.input((1, 6, 6, 8)), 8, name="first")
    return b.build(b.conv(b.op(code, [y, *constants], y.shape, name="middle"), 8, name="last"))


def schemes(result):
    return {layer.name: layer.encoding.scheme for layer in result.plan}


@pytest.mark.parametrize("case", REAL, ids=repr)
def test_no_operator_leaves_xnnpack_for_being_int8(case):
    model = case.model([output.shape for output in case.expected()])
    is_constant_on_the_left = case.code == Op.BATCH_MATMUL and case.inputs[0].role == "constant"
    if not litert.off_xnnpack(model) and not is_constant_on_the_left:
        result = quantize(model, [case.feeds], rounding="nearest")
        assert litert.off_xnnpack(result.to_bytes()) == []
        assert worst_snr(model, result, [case.feeds]) > 34


@pytest.mark.parametrize("operator", [(Op.PRELU, np.float32([[[0.1, -0.3] * 4]])), (Op.HARD_SWISH,), (Op.GELU,)])
def test_an_activation_stays_float_unless_the_model_must_be_all_integer(operator):
    model = between_convolutions(*operator)
    fast, whole = quantize(model), quantize(model, **ENDS)
    assert schemes(fast) == {"first": "int8", "middle": "unchanged", "last": "int8"}
    assert "XNNPACK" in fast.plan[1].reason and litert.off_xnnpack(fast.to_bytes()) == []
    assert all(tensor.type != TensorType.FLOAT32 for tensor in graph_of(whole).tensors)
    assert worst_snr(model, fast) > worst_snr(model, whole) - 0.3 > 28
    if operator[0] != Op.GELU:
        assert set(schemes(quantize(model, target="micro")).values()) == {"int8"}


def test_a_model_that_comes_with_an_integer_input_stays_all_integer():
    b = Builder()
    x = b.op(Op.DEQUANTIZE, [b.input((1, 8), np.int8, quantization=quantization(0.02))], (1, 8))
    model = b.build(b.op(Op.HARD_SWISH, [b.dense(x, 8)], (1, 8), name="swish"))
    assert schemes(quantize(model))["swish"] == "int8"


@pytest.mark.parametrize("code", [Op.RELU, Op.RELU6, Op.RELU_N1_TO_1])
def test_a_clamp_becomes_an_add_that_gives_the_same_codes(code):
    b = Builder()
    x = b.input((1, 256))
    model = b.build(b.op(code, [x], x.shape), b.op(Op.RESHAPE, [x, [256]], (256,)))
    ramp = [np.linspace(-7, 9, 256, dtype=np.float32)[None]]
    result = quantize(model, [ramp], **ENDS)
    assert kinds(result) == ["ADD", "RESHAPE"] and litert.off_xnnpack(result.to_bytes()) == []
    low, high = {Op.RELU: (0, None), Op.RELU6: (0, 6), Op.RELU_N1_TO_1: (-1, 1)}[code]
    step = float(graph_of(result).outputs[0].quantization.scale[0])
    for kernels in litert.KERNEL_SETS:
        clamped, plain = run_real(result.to_bytes(), ramp, kernels)
        assert np.array_equal(np.rint(clamped[0] / step), np.rint(np.clip(plain, low, high) / step))


def test_diff_measures_the_layers_around_a_rewritten_clamp():
    model = between_convolutions(Op.RELU)
    report = quantizer.compare(model, quantize(model).to_bytes(), data=samples(model))
    assert {layer.name for layer in report.layers} >= {"first", "last"}
    assert all(layer.local_snr_db > 30 for layer in report.layers)


def test_residual_sums_between_float_activations_stay_float():
    b = Builder()
    x = b.conv(b.input((1, 6, 6, 8)), 8)
    for block in range(3):
        x = b.op(Op.PRELU, [x, b.random((1, 1, 8), 0.3)], x.shape)
        x = b.op(Op.ADD, [x, b.conv(x, 8)], x.shape, "Add", name=f"sum{block}")
    model = b.build(x)
    result = quantize(model)
    assert [schemes(result)[f"sum{block}"] for block in range(3)] == ["unchanged", "unchanged", "int8"]
    assert litert.off_xnnpack(result.to_bytes()) == [] and worst_snr(model, result) > 30
    assert_no_redundant_conversions(result)


def test_a_pool_over_the_whole_image_is_a_mean():
    b = Builder()
    window = {"filter_width": 2, "filter_height": 2, "stride_w": 2, "stride_h": 2, "padding": Padding.VALID}
    model = b.build(b.op(Op.AVERAGE_POOL_2D, [b.input((1, 2, 2, 64))], (1, 1, 1, 64), "Pool2D", **window))
    result = quantize(model, **ENDS)
    assert kinds(result) == ["MEAN"] and litert.off_xnnpack(result.to_bytes()) == [] and worst_snr(model, result) > 30


def test_a_sum_of_unlike_sizes_stays_float():
    b = Builder()
    x = b.dense(b.input((1, 8)), 8, fused_activation_function=Activation.RELU)  # which keeps the sum out of its bias
    model = b.build(b.op(Op.ADD, [x, [1e-5]], (1, 8), "Add", name="sum"))
    result = quantize(model)
    assert "too far apart" in result.plan[1].reason and litert.off_xnnpack(result.to_bytes()) == []
    assert litert.off_xnnpack(quantize(model, **ENDS).to_bytes()) == ["ADD"]


@pytest.mark.parametrize("side", [16, 96])
def test_a_first_convolution_is_integer_however_large_and_right_on_micro(side):
    b = Builder()
    model = b.build(b.conv(b.conv(b.input((1, side, side, 3)), 48, name="first"), 8, size=1, name="last"))
    result = quantize(model, samples(model, 4))
    assert schemes(result) == {"first": "int8", "last": "int8"} and litert.off_xnnpack(result.to_bytes()) == []
    assert worst_snr(model, result) > 30 and worst_snr(model, result, kernel_sets=["micro"]) > 30

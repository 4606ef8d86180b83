"""Models that load and are silently wrong when they are quantized the obvious way."""

import numpy as np
import pytest

from support import litert
from support.builder import Builder
from support.integer import graph_of, kinds, only, qparams, quantize, run_real, samples, worst_snr
from support.integer_cases import lstm
from tflite_schema.enums import Op, Padding, TensorType

F32 = np.float32
EVERYWHERE = (*litert.REQUIRED, "micro")
SCHEMES = ("int8", "int16x8")


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("tiny", [1e-9, 1e-30, 0])
@pytest.mark.parametrize("kind", ["dense", "conv", "depthwise"])
def test_a_channel_with_tiny_weights_keeps_its_bias(kind, tiny, scheme):
    b = Builder()
    shape = {"dense": (4, 4), "conv": (4, 1, 1, 4), "depthwise": (1, 3, 3, 4)}[kind]
    weights = b.rng.standard_normal(shape).astype(F32)
    np.moveaxis(weights, 3 if kind == "depthwise" else 0, 0)[1] *= F32(tiny)
    x = b.input((9, 4) if kind == "dense" else (1, 3, 3, 4))
    model = b.build(getattr(b, kind)(x, b.constant(weights), bias=b.constant([0.1, 3.0, -0.2, 0.3])))
    result = quantize(model, scheme=scheme)
    for kernels in EVERYWHERE:
        (y,) = run_real(result.to_bytes(), litert.random_inputs(model), kernels)
        np.testing.assert_allclose(y[..., 1], 3, atol=0.06)
    assert worst_snr(model, result) > 30


def detector(tail=None):
    b = Builder()
    x = b.input((8, 16))
    boxes = b.op(Op.MUL, [b.op(Op.LOGISTIC, [b.dense(x, 4)], (8, 4)), 640.0], (8, 4), "Mul", name="boxes")
    scores = b.op(Op.LOGISTIC, [b.dense(x, 3)], (8, 3), name="scores")
    y = b.op(Op.CONCATENATION, [boxes, scores], (8, 7), "Concatenation", axis=1, name="joined")
    return b.build(tail(b, y) if tail else b.op(Op.RESHAPE, [y, [1, 8, 7]], (1, 8, 7)))


@pytest.mark.parametrize("target", ["litert", "micro"])
def test_scores_joined_with_boxes_are_named_and_kept(target):
    model = detector()
    result, inputs = quantize(model, target=target), litert.random_inputs(model)
    assert "flatten" in next(layer.reason for layer in result.plan if layer.name == "joined")
    assert kinds(result)[-2:] == ["CONCATENATION", "RESHAPE"]
    (actual,) = run_real(result.to_bytes(), inputs, "micro" if target == "micro" else "xnnpack")
    assert litert.snr(litert.run(model, inputs)[0][..., 4:], actual[..., 4:]) > 35


def test_scores_that_are_sliced_off_again_survive():
    model = detector(lambda b, y: b.dense(b.op(Op.SLICE, [y, [0, 4], [8, 3]], (8, 3)), 5))
    result = quantize(model)
    assert any("'joined'" in each and "'scores'" in each and "stays float" in each for each in result.warnings)
    assert worst_snr(model, result) > 30


def test_flattening_that_float_cannot_prevent_is_still_named():
    result = quantize(detector(), output_type="int8")
    assert any("'scores'" in warning and "--output-type" in warning for warning in result.warnings)
    assert "DEQUANTIZE" not in kinds(result)
    assert any("--skip" in warning for warning in quantize(detector(lambda b, y: b.dense(y, 2))).warnings)


def test_a_joined_tensor_with_other_readers_keeps_its_own_scale():
    b = Builder()
    x = b.input((8, 16))
    small, large = b.dense(x, 6), b.dense(x, b.random((6, 16), 2))
    model = b.build(b.op(Op.CONCATENATION, [small, large], (8, 12), "Concatenation", axis=1), b.dense(small, 4))
    result = quantize(model, output_type="int8")
    assert len({qparams(tensor) for tensor in only(result, Op.CONCATENATION).inputs}) == 1
    assert worst_snr(model, result, kernel_sets=EVERYWHERE) > 34


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("level", [0.0, 2.5, -1e-20])
def test_a_constant_activation_gets_a_usable_scale(level, scheme):
    b = Builder()
    x = b.input((4, 8))
    flat = b.dense(x, b.constant(np.zeros((8, 8), F32)), bias=b.constant([level] * 8))
    model = b.build(b.op(Op.ADD, [b.dense(flat, 8), x], (4, 8), "Add"), b.op(Op.TANH, [flat], (4, 8)))
    result = quantize(model, scheme=scheme)
    assert all(1e-30 < t.quantization.scale[0] < 1 for t in graph_of(result).tensors if t.quantization and t.producer)
    inputs = litert.random_inputs(model)
    for kernels in EVERYWHERE:
        for expected, actual in zip(
            litert.run(model, inputs), run_real(result.to_bytes(), inputs, kernels), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=0.1)


def test_an_output_far_smaller_than_its_products_still_loads():
    b = Builder()
    weights = b.constant(np.tile(F32([1, -1]), (4, 1)))
    model = b.build(b.dense(b.input((1, 2)), weights, bias=b.constant([1e-7] * 4)))
    data = [[np.full((1, 2), value, F32)] for value in (-50, 1, 50)]
    assert np.abs(litert.run(quantize(model, data).to_bytes(), data[0])[0]).max() < 1e-3


def attention(style, depth):
    b = Builder()
    scores = b.dense(b.input((8, 16)), b.random((8, 16), 0.5), name="scores")
    keep = b.input((8, 8))
    if style in ("product", "scaled"):
        mask = b.op(Op.MUL, [b.op(Op.SUB, [1.0, keep], (8, 8), "Sub"), depth], (8, 8), "Mul", name="mask")
    elif style == "subtracted":
        mask = b.op(Op.MUL, [b.op(Op.SUB, [1.0, keep], (8, 8), "Sub"), -depth], (8, 8), "Mul", name="mask")
    elif style == "select":
        truth = b.op(Op.GREATER, [keep, 0.5], (8, 8), dtype=np.bool_)
        masked = b.op(Op.SELECT_V2, [truth, scores, depth], (8, 8), name="masked")
    else:
        mask = keep if style == "input" else b.constant(np.triu(np.full((8, 8), depth, F32), 1))
    if style != "select":
        code = Op.SUB if style == "subtracted" else Op.ADD
        masked = b.op(code, [scores, mask], (8, 8), code.name.title(), name="masked")
    if style == "scaled":
        masked = b.op(Op.MUL, [masked, 0.25], (8, 8), "Mul")
    model = b.build(b.op(Op.SOFTMAX, [masked], (8, 8), "Softmax", beta=1.0, name="weights"))
    data = samples(model)
    for inputs in data:
        kept = (inputs[1] > 0) | np.eye(8, dtype=bool)
        inputs[1] = np.where(kept, 0, depth).astype(F32) if style == "input" else kept.astype(F32)
    return model, data


MASKS = [(style, depth) for style in ("product", "scaled", "subtracted") for depth in (-1e4, -1e9, -3e38)]
MASKS += [(style, depth) for style in ("select", "constant", "input") for depth in (-1e9, -np.inf)]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("style", "depth"), MASKS)
def test_a_mask_does_not_flatten_the_scores(style, depth, scheme):
    model, data = attention(style, depth)
    result = quantize(model, data, scheme=scheme, output_type="int8" if scheme == "int8" else None)
    assert only(result, Op.SOFTMAX).inputs[0].type != TensorType.FLOAT32
    assert worst_snr(model, result, data[:4]) > 28
    if scheme == "int8":  # with a float output, the SOFTMAX is float too
        assert worst_snr(model, quantize(model, data), data[:4]) > 28


@pytest.mark.parametrize("skip", ["mask", "masked", "weights"])
def test_a_mask_crosses_between_float_and_integer_layers(skip):
    model, data = attention("product", -3e38)
    assert worst_snr(model, quantize(model, data, skip=skip), data[:4], EVERYWHERE) > 28


@pytest.mark.parametrize("style", ["product", "subtracted", "select"])
def test_a_mask_that_no_sample_uses_still_works(style):
    model, data = attention(style, -1e9)
    unpadded = [[x, np.ones_like(keep)] for x, keep in data]
    assert worst_snr(model, quantize(model, unpadded), data[:4]) > 26


@pytest.mark.parametrize("depth", [-1e9, -np.inf])
@pytest.mark.parametrize("code", [Op.REDUCE_MAX, Op.EXP])
def test_a_mask_before_another_operator_is_added_in_float(code, depth):
    b = Builder()
    mask = np.triu(np.full((8, 8), depth, F32), 1)
    y = b.op(Op.ADD, [b.dense(b.input((8, 16)), 8), b.constant(mask)], (8, 8), "Add")
    model = b.build(b.op(code, [y], (8, 8)) if code == Op.EXP else b.op(code, [y, [1]], (8,), "Reducer"))
    result = quantize(model)
    assert "mask" in result.plan[1].reason
    assert worst_snr(model, result) > 30


def test_a_large_factor_on_small_scores_is_no_mask():
    b = Builder()
    scores = b.op(Op.MUL, [b.dense(b.input((8, 16)), b.random((8, 16), 5e-5), bias=False), 1e4], (8, 8), "Mul")
    model = b.build(b.op(Op.SOFTMAX, [scores], (8, 8), "Softmax", beta=1.0))
    assert worst_snr(model, quantize(model)) > 28


@pytest.mark.parametrize("skip", [(), "op:PADV2", "op:MAX_POOL_2D"])
@pytest.mark.parametrize("filler", [-np.inf, -3.4e38, -1e9])
def test_padding_with_minus_infinity_before_a_max_pool(filler, skip):
    b = Builder()
    x = b.conv(b.input((1, 6, 6, 3)), 4, bias=b.constant([-2.0] * 4))
    padded = b.op(Op.PADV2, [x, [[0, 0], [1, 1], [1, 1], [0, 0]], filler], (1, 8, 8, 4))
    window = {"filter_width": 2, "filter_height": 2, "stride_w": 2, "stride_h": 2, "padding": Padding.VALID}
    model = b.build(b.op(Op.MAX_POOL_2D, [padded], (1, 4, 4, 4), "Pool2D", **window))
    assert worst_snr(model, quantize(model, skip=skip), kernel_sets=EVERYWHERE) > 34


@pytest.mark.parametrize("factor", [8, 1000])
def test_one_outlier_sample_changes_no_range_and_is_named(factor):
    b = Builder()
    model = b.build(b.dense(b.dense(b.input((1, 64)), 32), 8))
    data = samples(model, 32)
    result = quantize(model, [*data, [data[0][0] * factor]], rounding="nearest")
    assert result.to_bytes() == quantize(model, data, rounding="nearest").to_bytes()
    assert any("leave out samples" in warning for warning in result.warnings)


@pytest.mark.parametrize("padding", Padding)
def test_an_average_over_the_whole_image_gets_a_scale_of_its_own(padding):
    b = Builder()
    window = {"filter_width": 12, "filter_height": 10, "stride_w": 12, "stride_h": 10, "padding": padding}
    model = b.build(b.op(Op.AVERAGE_POOL_2D, [b.input((2, 10, 12, 16))], (2, 1, 1, 16), "Pool2D", **window))
    result = quantize(model)
    assert kinds(result) == ["QUANTIZE", "MEAN", "DEQUANTIZE"]
    assert worst_snr(model, result, kernel_sets=EVERYWHERE) > 34


def test_a_leaky_relu_does_not_round_positive_values_again():
    b = Builder()
    x = b.input((64, 16))
    model = b.build(b.op(Op.LEAKY_RELU, [x], x.shape, "LeakyRelu", alpha=0.7))
    leaky = only(quantize(model), Op.LEAKY_RELU)
    assert qparams(leaky.inputs[0])[0] == qparams(leaky.outputs[0])[0]


def test_sizes_that_are_computed_in_float_stay_exact():
    b = Builder()
    x = b.input((1, 301, 2, 1))
    shape = b.op(Op.SHAPE, [b.op(Op.TANH, [x], x.shape)], (4,), "Shape", dtype=np.int32, out_type=TensorType.INT32)
    scaled = b.op(Op.MUL, [b.op(Op.CAST, [shape], (4,)), 1.5], (4,), "Mul")
    result = quantize(b.build(b.op(Op.CAST, [scaled], (4,), dtype=np.int32)))
    assert litert.run(result.to_bytes(), [np.zeros(x.shape, F32)])[0].tolist() == [1, 451, 3, 1]
    assert "DEQUANTIZE" not in kinds(result)


def test_indices_that_arrive_as_floats_are_not_rounded():
    b = Builder()
    ids = b.op(Op.CAST, [b.op(Op.RESHAPE, [b.input((1, 6)), [6]], (6,))], (6,), dtype=np.int32)
    model = b.build(b.op(Op.GATHER, [b.random((1000, 4)), ids], (6, 4), "Gather"))
    data = [[b.rng.integers(0, 1000, (1, 6)).astype(F32)] for _ in range(4)]
    assert worst_snr(model, quantize(model, data), data) > 35


def test_a_divisor_that_rounds_to_zero_later_does_not_stop_the_run():
    b = Builder()
    model = b.build(b.op(Op.DIV, [b.input((8,)), b.input((8,))], (8,), "Div"))
    result = quantize(model, [[x, np.abs(y) + 1] for x, y in samples(model)], output_type="int8")
    assert only(result, Op.DIV).outputs[0].type == TensorType.INT8
    assert (run_real(result.to_bytes(), [np.ones(8, F32), np.full(8, 1e-6, F32)], "builtin")[0] > 1).all()


def test_a_comparison_of_large_values_stays_float_since_its_kernel_would_abort():
    b = Builder()
    model = b.build(b.op(Op.GREATER, [b.input((8,)), 100.0], (8,), dtype=np.bool_))
    data = [[x * 500] for (x,) in samples(model)]
    result = quantize(model, data)
    assert kinds(result) == ["GREATER"]
    assert "scales below 1" in result.plan[0].reason


def test_a_layer_that_meets_nan_stays_float():
    b = Builder()
    result = quantize(b.build(b.op(Op.SQRT, [b.dense(b.input((1, 8)), 8)], (1, 8))))
    assert [layer.reason for layer in result.plan] == ["", "meets NaN on the samples"]


@pytest.mark.parametrize("options", [{"norm": True}, {"fused_activation_function": 1}])
def test_an_lstm_that_the_integer_kernel_would_get_wrong_stays_float(options):
    case = lstm(**options)
    model = case.model([output.shape for output in case.expected()])
    result = quantize(model, [case.feeds])
    assert not result.plan[0].encoding.is_full_integer and "LSTM" in result.plan[0].reason
    assert worst_snr(model, result, [case.feeds]) > 25

"""Signed weights, which x86 multiplies fastest, and the 16-bit sums that it then uses if it has no VNNI."""

import itertools

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from support.onnx_graphs import model, node, normal, operators, quantized, run, session, worst_snr

ROUNDINGS = ["nearest", "balanced", "calibrated"]


def in_kernel_order(conv_weights):
    """A row for each output channel: by kernel position, and within that by input channel."""
    return np.moveaxis(conv_weights, 1, -1).reshape(len(conv_weights), -1)


def pair_sums(rows):
    return np.abs(rows[:, :-1:2].astype(int) + rows[:, 1::2])


def codes_of(written):
    (codes,) = (numpy_helper.to_array(each) for each in written.graph.initializer if len(each.dims) > 1)
    return codes


def every_pair(columns, spare=0):
    """Rows of codes with 127 in two places, then rows of zeros up to a multiple of 16 and `spare` more."""
    pairs = list(itertools.combinations(range(columns), 2))
    rows = np.zeros((-(-len(pairs) // 16) * 16 + spare, columns), np.int8)
    np.put_along_axis(rows[: len(pairs)], np.array(pairs), 127, 1)
    return rows


def saturated_by_conv(weights, groups):
    x = np.full((1, weights.shape[1] * groups, *[5] * (weights.ndim - 2)), 255, np.uint8)
    conv = node("QLinearConv", ["x", "one", "zero", "w", "one", "signed", "step", "zero"], ["y"], group=groups)
    qparams = {"one": np.float32(1), "zero": np.uint8(0), "signed": np.int8(0), "step": np.float32(255 * 254 / 200)}
    (y,) = run(model([conv], {"x": x}, w=weights, **qparams), {"x": x})
    return (y.reshape(len(weights), -1).min(1) != 200) & weights.reshape(len(weights), -1).any(1)


# On a processor with VNNI, or another architecture, nothing saturates and these two hold trivially.
@pytest.mark.parametrize("spare", [0, 2])  # which decides between the direct kernel and the matrix product
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("shape", [(4, 3, 3), (3, 3, 3), (5, 1, 1), (1, 3, 3), (3, 5), (3, 2, 2, 2)], ids=str)
def test_a_convolution_saturates_only_on_neighbours_in_kernel_order(shape, groups, spare):
    weights = every_pair(np.prod(shape), spare).reshape(-1, *shape)
    saturated, expected = saturated_by_conv(weights, groups), pair_sums(in_kernel_order(weights)).max(1) > 128
    assert not saturated.any() or np.array_equal(saturated, expected)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("columns", [7, 32])
def test_a_product_saturates_only_on_neighbours(rows, columns):
    weights, x = every_pair(columns), np.full((rows, columns), 255, np.uint8)
    (y,) = run(model([node("MatMulInteger", ["x", "w"], ["y"])], {"x": x}, w=weights.T), {"x": x})
    saturated = (y != 255 * weights.sum(1)).any(0)
    assert not saturated.any() or np.array_equal(saturated, pair_sums(weights).max(1) > 128)


@pytest.mark.parametrize("spare", [0, 3])
def test_a_depthwise_convolution_never_saturates(spare):
    weights = every_pair(9, spare).reshape(-1, 1, 3, 3)
    assert not saturated_by_conv(weights, len(weights)).any()


def hard_weights(*shape):
    """All of one sign and near their peak, so that every pair would saturate."""
    return (np.abs(normal(*shape)) + 6) * np.sign(normal(shape[0], *[1] * (len(shape) - 1)))


def with_extremes(*shape):
    """Samples, of which the first puts nearly every activation on its largest code."""
    samples = [np.clip(normal(*shape, seed=seed) + 1, 0, 2) for seed in range(12)]
    samples[0][:] = 2
    samples[0].flat[0] = 0
    return [{"x": x} for x in samples]


def written_for(original, samples, **options):
    return quantized(original, data=samples, min_elements=0, **options)


@settings(max_examples=40)
@given(
    st.sampled_from([(4, 3, 3), (3, 3, 3), (5, 1, 1), (1, 3, 3), (3, 5), (2, 2, 2, 2)]),
    st.sampled_from([1, 2]),
    st.sampled_from(ROUNDINGS),
    st.sampled_from(["channel", "tensor"]),
    st.booleans(),
)
def test_convolutions_are_signed_and_right_on_the_largest_activations(shape, groups, rounding, granularity, is_moved):
    weights, samples = hard_weights(16, *shape), with_extremes(1, shape[0] * groups, *[6] * (len(shape) - 1))
    nodes, order = [node("Conv", ["x", "w"], ["y"], group=groups)], (*range(2, weights.ndim), 1, 0)
    stored, back = {"w": weights}, np.argsort(order).tolist()
    if is_moved:
        nodes, stored = [node("Transpose", ["v"], ["w"], perm=back), *nodes], {"v": weights.transpose(order)}
    original = model(nodes, samples[0], **stored)
    result, written = written_for(original, samples, scheme="int8", rounding=rounding, granularity=granularity)
    codes = codes_of(written).transpose(back) if is_moved else codes_of(written)
    assert result.plan[0].rounding == rounding or is_moved  # whose columns are not in the samples' order
    assert codes.dtype == np.int8 and 120 < pair_sums(in_kernel_order(codes)).max() <= 128
    assert worst_snr(original, written, samples[0]) > 35


@settings(max_examples=40)
@given(
    st.integers(16, 300),
    st.booleans(),
    st.sampled_from(["hybrid", "int8"]),
    st.sampled_from(ROUNDINGS),
    st.sampled_from(["channel", "tensor"]),
)
def test_products_are_signed_and_right_on_the_largest_activations(
    columns, is_transposed, scheme, rounding, granularity
):
    weights, samples = hard_weights(1200 if rounding == "nearest" else 64, columns), with_extremes(3, columns)
    gemm = node("Gemm", ["x", "w"], ["y"], transB=int(is_transposed))
    original = model([gemm], samples[0], w=weights if is_transposed else weights.T)
    result, written = written_for(original, samples, scheme=scheme, rounding=rounding, granularity=granularity)
    codes = codes_of(written) if is_transposed else codes_of(written).T
    assert result.plan[0].rounding == rounding
    assert codes.dtype == np.int8 and 120 < pair_sums(codes).max() <= 128
    assert worst_snr(original, written, samples[0]) > 35


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(
    ("products", "shape", "kind"),
    [
        ([("x", "w")], (2, 32, 32), np.int8),
        ([("x", "w")], (2, 33, 33), np.uint8),
        ([("w", "x")], (32, 32), np.uint8),
        ([("x", "w"), ("x", "flipped")], (32, 32), np.uint8),
    ],
    ids=["a stack", "a stack of odd rows", "on the left", "summed along both axes"],
)
def test_weights_whose_pairs_are_not_known_stay_unsigned(products, shape, kind, rounding):
    samples, outputs = with_extremes(*shape), [f"y{index}" for index in range(len(products))]
    nodes = [node("MatMul", inputs, [output]) for inputs, output in zip(products, outputs, strict=True)]
    flip = [node("Transpose", ["w"], ["flipped"])] * (len(products) > 1)
    original = model([*flip, *nodes], samples[0], outputs, w=np.abs(hard_weights(*shape)))
    result, written = written_for(original, samples, rounding=rounding, granularity="tensor")
    assert {step.encoding.scheme for step in result.plan} == {"hybrid"}
    assert codes_of(written).dtype == kind
    assert worst_snr(original, written, samples[0]) > 35


def test_depthwise_weights_keep_their_whole_range():
    samples = with_extremes(1, 16, 6, 6)
    original = model([node("Conv", ["x", "w"], ["y"], group=16)], samples[0], w=hard_weights(16, 1, 3, 3))
    written = written_for(original, samples, scheme="int8")[1]
    assert codes_of(written).dtype == np.int8 and pair_sums(in_kernel_order(codes_of(written))).min() > 128
    assert worst_snr(original, written, samples[0]) > 35


def test_calibrated_rounding_still_beats_nearest():
    mixing = normal(64, 64) / (1 + np.arange(64, dtype=np.float32))[:, None]
    samples = [{"x": normal(64, 64, seed=seed) @ mixing} for seed in range(13)]
    original = model([node("MatMul", ["x", "w"], ["y"])], samples[0], w=normal(64, 96))
    errors = {}
    for rounding in ("nearest", "calibrated"):
        written = quantized(original, data=samples[1:], scheme="int8", rounding=rounding)[1]
        scales = next(
            numpy_helper.to_array(x) for x in written.graph.initializer if x.dims == [96] and x.data_type == 1
        )
        errors[rounding] = np.square(samples[0]["x"] @ (codes_of(written) * scales - normal(64, 96))).sum()
    assert errors["calibrated"] < errors["nearest"] / 2


@pytest.mark.parametrize("scheme", ["hybrid", "int8"])
def test_the_runtime_gives_signed_weights_to_its_integer_kernels(scheme, tmp_path):
    samples = with_extremes(1, 8, 6, 6)
    nodes = [
        node("Conv", ["x", "a"], ["c"]),
        node("Conv", ["c", "b"], ["d"], group=16),
        node("Flatten", ["d"], ["f"]),
        node("Gemm", ["f", "g", "bias"], ["h"], transB=1),
        node("MatMul", ["h", "m"], ["y"]),
    ]
    weights = {"a": normal(16, 8, 3, 3), "b": normal(16, 1, 3, 3), "g": normal(64, 64), "m": normal(64, 80)}
    written = written_for(model(nodes, samples[0], **weights, bias=normal(64)), samples, scheme=scheme)[1]
    session(written, tmp_path / "optimized.onnx")
    optimized = onnx.load(tmp_path / "optimized.onnx")
    types = {each.name: each.data_type for each in optimized.graph.initializer}
    positions = {"QLinearConv": 3, "QGemm": 3, "MatMulIntegerToFloat": 1, "MatMulInteger": 1}
    kernels = [each for each in optimized.graph.node if each.op_type in positions]
    assert len(kernels) == (4 if scheme == "int8" else 2), operators(optimized)
    assert {types[each.input[positions[each.op_type]]] for each in kernels} == {onnx.TensorProto.INT8}

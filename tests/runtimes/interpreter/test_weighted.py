"""Convolutions, matrix products and embeddings: float, hybrid and full-integer, at 8 and 4 bits."""

from itertools import product

import numpy as np
import pytest

from quantizer.api.interpreter import Interpreter
from support import litert
from support.builder import Builder, quantization
from support.kernel_cases import ACTIVATIONS, BOTH
from support.kernels import F32, Case, as_constant, assert_same, coded, constant, grid_for, normal, weights, whole
from tflite_schema.enums import Activation, DimensionType, Op, Padding, TensorType
from tflite_schema.graph import Blocks
from tflite_schema.tables import Record

IMAGE = normal(2, 9, 11, 4) + F32(0.5)
LAYOUTS = [((1, 1), (1, 1)), ((2, 2), (1, 1)), ((1, 3), (1, 1)), ((2, 1), (1, 1)), ((1, 1), (2, 3))]


def window_options():
    for index, (padding, (stride, dilation)) in enumerate(product(Padding, LAYOUTS)):
        yield {
            "padding": padding, "stride_h": stride[0], "stride_w": stride[1], "dilation_h_factor": dilation[0],
            "dilation_w_factor": dilation[1], "fused_activation_function": ACTIVATIONS[index % 4],
        }  # fmt: skip


def convolutions():
    bias = constant(normal(8))
    for options in window_options():
        for shape in ((8, 3, 2, 4), (8, 1, 1, 4), (8, 3, 3, 2)):
            yield Case(Op.CONV_2D, [IMAGE, constant(normal(*shape)), bias], "Conv2D", **options)
        for channels in (4, 8):
            inputs = [IMAGE, constant(normal(1, 3, 4, channels)), constant(normal(channels))]
            yield Case(Op.DEPTHWISE_CONV_2D, inputs, "DepthwiseConv2D", depth_multiplier=channels // 4, **options)
    for padding, size, (down, across) in product(Padding, (2, 3), ((1, 1), (2, 2), (3, 2))):
        extra = 0 if padding == Padding.SAME else size
        shape = [2, *(n * s + (extra and extra - s) for n, s in ((9, down), (11, across))), 8]
        yield Case(
            Op.TRANSPOSE_CONV, [shape, constant(normal(8, size, size, 4)), IMAGE, bias], "TransposeConv",
            padding=padding, stride_h=down, stride_w=across, fused_activation_function=ACTIVATIONS[size - 2],
        )  # fmt: skip


def products():
    biases = (None, constant(normal(8)))
    for (shape, keep), bias, activation in product(
        (((3, 32), False), ((2, 3, 32), True), ((2, 4, 16), False)), biases, ACTIVATIONS[:2]
    ):
        yield Case(
            Op.FULLY_CONNECTED, [normal(*shape) + 1, constant(normal(8, 32)), bias],
            "FullyConnected", keep_num_dims=keep, fused_activation_function=activation, asymmetric_quantize_inputs=True,
        )  # fmt: skip
    for adj_x, adj_y, batch in product(BOTH, BOTH, ((), (3,))):
        x, y = normal(2, 3, *(5, 16)[:: 1 - 2 * adj_x]), normal(*batch, *(16, 6)[:: 1 - 2 * adj_y])
        yield Case(
            Op.BATCH_MATMUL, [x, constant(y)], "BatchMatMul", adj_x=adj_x, adj_y=adj_y, asymmetric_quantize_inputs=True
        )


CASES = [*convolutions(), *products()]


def channel_axis(case):
    if case.code == Op.BATCH_MATMUL:
        return case.inputs[1].array.ndim - 1 - case.options["adj_y"]
    return 3 if case.code == Op.DEPTHWISE_CONV_2D else 0


def only(*codes):
    return [case for case in CASES if case.code in codes]


def hybrid(case, per_channel=True, bits=8):
    return case.changed(_1=weights(case.inputs[1].array, channel_axis(case) if per_channel else None, bits))


def integer(case, dtype, per_channel=True, bits=8):
    data, bias = (2, 3) if case.code == Op.TRANSPOSE_CONV else (0, 2)
    x, real = coded(case.inputs[data].array, dtype), case.inputs[1].array
    if dtype == np.uint8 or (case.code, dtype) == (Op.BATCH_MATMUL, np.int16):
        w = as_constant(coded(real, dtype))
    else:
        w = weights(real, channel_axis(case) if per_channel else None, bits)
    operands = {f"_{data}": x, "_1": w, "outputs": [(dtype, grid_for(case.expected()[0], dtype))]}
    if len(case.inputs) > bias and case.inputs[bias] is not None:
        scale = x.qparams.scale * w.qparams.scale
        codes = np.rint(case.inputs[bias].array / scale).astype(np.int64 if dtype == np.int16 else np.int32)
        operands[f"_{bias}"] = constant(codes, quantization(scale))
    return case.changed(**operands)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_float(case):
    case.check()


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_hybrid_follows_xnnpack(case):
    hybrid(case).check(["xnnpack"])


@pytest.mark.parametrize("case", only(Op.FULLY_CONNECTED, Op.CONV_2D, Op.BATCH_MATMUL), ids=repr)
def test_hybrid_with_one_scale(case):
    if case.code != Op.CONV_2D or case.inputs[1].array.shape[3] == 4:  # groups need a scale for each channel
        hybrid(case, per_channel=False).check(["xnnpack"])


@pytest.mark.parametrize("per_channel", BOTH)
@pytest.mark.parametrize("case", only(Op.FULLY_CONNECTED) + only(Op.CONV_2D)[::3], ids=repr)
def test_hybrid_int4(case, per_channel):
    hybrid(case, per_channel, bits=4).check(["xnnpack"])


def test_hybrid_differs_from_dequantized_weights():
    case = hybrid(only(Op.FULLY_CONNECTED)[0])
    x, w = case.feeds[0], case.inputs[1]
    (ours,) = Interpreter(case.model([(3, 8)])).run(x).values()
    assert 35 < litert.snr(x @ (w.array * w.qparams.scale[:, None]).T, ours) < 60


def test_hybrid_takes_rows_that_are_zero_or_of_one_sign():
    x = np.stack([np.zeros(32, F32), np.abs(normal(32)) + 1, -np.abs(normal(32)) - 1])
    hybrid(only(Op.FULLY_CONNECTED)[2]).changed(_0=x).check(["xnnpack"])


@pytest.mark.parametrize("code", [Op.CONV_2D, Op.DEPTHWISE_CONV_2D])
def test_hybrid_on_a_range_whose_zero_point_is_a_tie(code):
    hybrid(only(code)[0]).changed(_0=IMAGE.clip(-1, 1)).check(["xnnpack"])


def test_hybrid_takes_old_unsigned_weights_for_signed():
    case = hybrid(only(Op.FULLY_CONNECTED)[2], per_channel=False)
    case.changed(_1=constant(case.inputs[1].array.view(np.uint8), case.inputs[1].qparams)).check()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_integer_is_within_one_step(case, dtype):
    if (case.code, dtype) != (Op.BATCH_MATMUL, np.uint8):  # the runtime has none
        integer(case, dtype, per_channel=case.code != Op.BATCH_MATMUL).check()


@pytest.mark.parametrize("case", only(Op.FULLY_CONNECTED, Op.CONV_2D, Op.DEPTHWISE_CONV_2D)[::2], ids=repr)
def test_int4_weights_with_int8_activations(case):
    integer(case, np.int8, bits=4).check()


def test_an_integer_bias_is_not_read_by_its_own_scale():
    case = integer(only(Op.CONV_2D)[0], np.int8)
    case.changed(_2=constant(case.inputs[2].array, quantization(3 * case.inputs[2].qparams.scale))).check(["builtin"])


def test_a_convolution_that_takes_several_pieces_agrees_with_litert():
    b = Builder()
    model = b.build(b.conv(b.input((2, 97, 97, 16), name="x"), 8))
    x = b.rng.standard_normal((2, 97, 97, 16)).astype(np.float32)
    (actual,) = Interpreter(model).run(x).values()
    assert litert.snr(litert.run(model, [x])[0], actual) > 100


@pytest.mark.parametrize("options", list(window_options()))
def test_depthwise_on_a_large_image(options):
    inputs = [normal(2, 45, 50, 8), constant(normal(1, 3, 5, 8)), constant(normal(8))]
    Case(Op.DEPTHWISE_CONV_2D, inputs, "DepthwiseConv2D", depth_multiplier=1, **options).check()


def test_weights_may_be_inputs():
    for case in (only(code)[0] for code in (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED, Op.BATCH_MATMUL)):
        case.changed(_1=case.inputs[1].array).check()


@pytest.mark.parametrize(("padding", "stride", "dilation"), list(product(Padding, (1, 2), (1, 2))))
def test_three_dimensions(padding, stride, dilation):
    options = {"padding": padding, "stride_d": stride, "stride_h": 1, "stride_w": 2, "dilation_h_factor": dilation}
    x, filters = normal(2, 5, 6, 7, 3), constant(normal(2, 3, 2, 3, 4))
    forward = Case(Op.CONV_3D, [x, filters, constant(normal(4))], "Conv3D", fused_activation_function=1, **options)
    forward.check()
    Case(
        Op.CONV_3D_TRANSPOSE, [list(x.shape), filters, forward.expected()[0], constant(normal(3))], "Conv3D", **options
    ).check()


@pytest.mark.parametrize(
    ("mode", "size", "shape"), [(1, 2, (18, 22)), (1, 4, (18, 22)), (1, 3, (18, 22)), (2, 3, (19, 23))]
)
def test_mediapipes_transposed_convolution(mode, size, shape):
    b = Builder()
    y = b.op(
        "Convolution2DTransposeBias",
        [b.input(IMAGE.shape), b.random((3, size, size, 4)), b.random((3,))],
        (2, *shape, 3),
    )
    b.graph.operators[0].custom_options = np.int32([mode, 2, 2]).view(np.uint8)
    model = b.build(y)
    assert_same(*litert.run(model, [IMAGE]), *Interpreter(model).run(IMAGE).values())


@pytest.mark.parametrize(("axis", "bits"), list(product((None, 0), (8, 4))))
def test_quantized_embeddings(axis, bits):
    Case(Op.EMBEDDING_LOOKUP, [np.int32([3, 0, 3]), weights(normal(5, 6), axis, bits)]).check()


@pytest.mark.parametrize(("axis", "bits"), list(product((None, 0, 2), (8, 4))))
def test_dequantized_weights(axis, bits):
    Case(Op.DEQUANTIZE, [weights(normal(5, 3, 6), axis, bits)]).check(["builtin"])


@pytest.mark.parametrize("code", [Op.FULLY_CONNECTED, Op.EMBEDDING_LOOKUP])
def test_blockwise_weights(code):
    b = Builder()
    table = b.constant(whole(8, 96, low=-7, high=8), TensorType.INT4)
    table.blocks = Blocks(b.constant((0.01 + np.abs(normal(8, 3))).astype(np.float16)), None, 32)
    if code == Op.FULLY_CONNECTED:
        x = normal(3, 96)
        y = b.dense(b.input(x.shape), table, fused_activation_function=Activation.RELU)
    else:
        x = np.int32([7, 0, 2])
        y = b.op(code, [b.input(x.shape, np.int32), table], (3, 96))
    model = b.build(y)
    assert_same(*litert.run(model, [x]), *Interpreter(model).run(x).values())


def test_sparse_weights():
    b = Builder()
    segments, indices = (Record("Int32Vector", values=values) for values in ((0, 2, 2, 3), (0, 3, 1)))
    levels = [
        Record("DimensionMetadata", format=DimensionType.DENSE, dense_size=3),
        Record("DimensionMetadata", format=DimensionType.SPARSE_CSR, array_segments=segments, array_indices=indices),
    ]
    sparsity = Record("SparsityParameters", traversal_order=(0, 1), dim_metadata=levels)
    sparse = b.tensor((3, 4), data=F32([1, 2, 3]).view(np.uint8), sparsity=sparsity)
    model = b.build(b.dense(b.input((2, 4)), b.op(Op.DENSIFY, [sparse], (3, 4))))
    assert_same(*litert.run(model, [normal(2, 4)]), *Interpreter(model).run(normal(2, 4)).values())

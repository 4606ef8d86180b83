"""Float operators with weights, and others whose integer kernels take paths that their float ones do not."""

import numpy as np

from support.kernel_cases import CASES as PLAIN_CASES
from support.kernels import F32, Case, constant, normal, positive, variable
from tflite_schema.enums import Activation, Op, Padding

_IMAGE = 2 * normal(1, 6, 8, 4) + 1
_WINDOW = {"stride_w": 1, "stride_h": 2, "padding": Padding.SAME}


def stored(*shape, seed=5, scale=0.3):
    return constant(scale * normal(*shape, seed=seed))


def products():
    for bias in (stored(6), None):
        yield Case(Op.FULLY_CONNECTED, [normal(5, 16), stored(6, 16), bias], "FullyConnected")
    yield Case(Op.FULLY_CONNECTED, [normal(5, 15), stored(6, 15)], "FullyConnected", fused_activation_function=1)
    yield Case(Op.FULLY_CONNECTED, [normal(2, 3, 16), stored(6, 16), stored(6)], "FullyConnected", keep_num_dims=True)
    yield Case(Op.CONV_2D, [_IMAGE, stored(6, 3, 3, 4), stored(6)], "Conv2D", **_WINDOW, fused_activation_function=3)
    yield Case(Op.CONV_2D, [_IMAGE, stored(6, 3, 3, 2), stored(6)], "Conv2D", **_WINDOW)
    yield Case(Op.CONV_2D, [_IMAGE, stored(5, 3, 3, 4), stored(5)], "Conv2D", **_WINDOW, dilation_w_factor=2)
    for times in (1, 2):
        inputs = [_IMAGE, stored(1, 3, 3, 4 * times), stored(4 * times)]
        yield Case(Op.DEPTHWISE_CONV_2D, inputs, "DepthwiseConv2D", **_WINDOW, depth_multiplier=times)
    for bias in ([stored(5)], []):
        yield Case(Op.TRANSPOSE_CONV, [[1, 12, 8, 5], stored(5, 3, 3, 4), _IMAGE, *bias], "TransposeConv", **_WINDOW)
    yield Case(Op.BATCH_MATMUL, [normal(2, 5, 8) + 1, stored(8, 6)], "BatchMatMul")
    yield Case(Op.BATCH_MATMUL, [normal(2, 5, 8), stored(2, 6, 8)], "BatchMatMul", adj_y=True)
    yield Case(Op.BATCH_MATMUL, [normal(2, 5, 8) + 1, positive(2, 6, 8)], "BatchMatMul", adj_y=True)
    yield Case(Op.BATCH_MATMUL, [stored(2, 8, 5), normal(2, 8, 6) - 1], "BatchMatMul", adj_x=True)
    yield Case(Op.GATHER, [stored(9, 6), np.int32([[1, 8, 0, 4]])], "Gather")
    yield Case(Op.EMBEDDING_LOOKUP, [np.int32([1, 8, 0, 4]), stored(9, 6)])


def lstm(code=Op.UNIDIRECTIONAL_SEQUENCE_LSTM, coupled=False, peephole=False, projection=False, norm=False, **options):
    cells, outputs, batch = 10, 6 if projection else 10, 2
    gates = [None if coupled else 0, 1, 2, 3]

    def each(*shape, seed, present=True):
        return [stored(*shape, seed=seed + gate) if present and gate is not None else None for gate in gates]

    peepholes = each(cells, seed=30, present=peephole)
    inputs = [
        normal(batch, 8) if code == Op.LSTM else normal(batch, batch if options.get("time_major") else 7, 8),
        *each(cells, 8, seed=10), *each(cells, outputs, seed=20), *peepholes[:2], peepholes[3], *each(cells, seed=40),
        *([stored(outputs, cells), stored(outputs)] if projection else [None, None]),
        variable(batch, outputs), variable(batch, cells), *each(cells, seed=50, present=norm),
    ]  # fmt: skip
    table = "LSTM" if code == Op.LSTM else "UnidirectionalSequenceLSTM"
    return Case(code, inputs, table, **{"fused_activation_function": Activation.TANH, **options})


def svdf(rank, bias):
    inputs = [normal(2, 12), stored(8 * rank, 12), stored(8 * rank, 5), bias, variable(2, 8 * rank * 5)]
    return Case(Op.SVDF, inputs, "SVDF", rank=rank, fused_activation_function=Activation.RELU)


def recurrent():
    yield lstm()
    yield lstm(time_major=True, cell_clip=0.8)
    yield lstm(coupled=True)
    yield lstm(peephole=True)
    yield lstm(projection=True)
    yield lstm(Op.LSTM)
    yield from (svdf(rank, bias) for rank, bias in ((1, None), (2, stored(8))))


def others():
    wide, narrow = normal(2, 3, 2, 4, 3), normal(2, 1, 2, 1, 3, seed=1)
    yield from (Case(op, [wide, narrow], op.name.title()) for op in (Op.ADD, Op.SUB, Op.MUL))
    yield from (Case(op, [wide, narrow]) for op in (Op.MAXIMUM, Op.SQUARED_DIFFERENCE))
    yield from (Case(op, [_IMAGE, stored(4)], op.name.title()) for op in (Op.ADD, Op.SUB, Op.MUL))
    yield Case(Op.DIV, [_IMAGE, positive(1, 6, 8, 4) + 1], "Div")
    yield Case(Op.DIV, [_IMAGE, constant(F32([2, -3, 4, 5]))], "Div")
    yield Case(Op.DIV, [_IMAGE, constant(F32(255))], "Div")
    yield Case(Op.MAXIMUM, [_IMAGE, constant(F32(0.5))])
    yield Case(Op.RELU6, [_IMAGE / 9])
    yield Case(Op.MEAN, [_IMAGE, [1, 2]], "Reducer", keep_dims=True)
    yield Case(Op.CONCATENATION, [_IMAGE, stored(1, 6, 8, 2, scale=3)], "Concatenation", axis=3)


def thinned(cases, most=5):
    """A few of each operator's, from all over, since options that differ rarely meet an integer kernel's own paths."""
    by_code = {}
    for case in cases:
        by_code.setdefault(case.code, []).append(case)
    return [
        case for found in by_code.values() for case in (found if len(found) < 10 else found[:: len(found) // most + 1])
    ]


CASES = [*thinned(PLAIN_CASES), *products(), *recurrent(), *others()]

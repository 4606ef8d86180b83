"""The options and shapes over which each operator without weights is tested, in its plain form."""

from itertools import product

import numpy as np

from support.kernels import F32, Case, constant, normal, positive, truths, whole
from tflite_schema.enums import Activation, Op, Padding, TensorType

I32, I64, BOOL = np.int32, np.int64, np.bool_
BOTH = (False, True)
ACTIVATIONS = (Activation.NONE, Activation.RELU, Activation.RELU_N1_TO_1, Activation.RELU6)
BROADCASTS = [((2, 3, 4), (2, 3, 4)), ((2, 1, 4), (3, 1)), ((1, 5, 6, 3), (3,)), ((), (4, 2))]
X, IMAGE = 3 * normal(2, 3, 4, 6), 3 * normal(2, 7, 9, 3)


def ops(names):
    return [Op[name] for name in names.split()]


def elementwise():
    for op in ops("""ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN
                  SIN SQUARE TANH ZEROS_LIKE"""):
        yield Case(op, [X])
    yield Case(Op.ROUND, [F32([-2.5, -1.5, 0.5, 1.5, 2.5])])
    yield from (Case(op, [positive(5, 9)]) for op in ops("LOG SQRT RSQRT"))
    yield from (Case(Op.GELU, [X], "Gelu", approximate=approximate) for approximate in BOTH)
    yield from (Case(Op.LEAKY_RELU, [X], "LeakyRelu", alpha=alpha) for alpha in (0.2, 1.5))
    yield from (Case(Op.PRELU, [IMAGE, constant(normal(*shape))]) for shape in ((3,), (1, 1, 3), (7, 9, 3)))
    yield from (Case(op, [(X + 1j * X[::-1]).astype(np.complex64)]) for op in ops("REAL IMAG COMPLEX_ABS"))
    for first, second in BROADCASTS:
        x, y = 3 * normal(*first), 3 * normal(*second, seed=1)
        x, y = np.asarray(x), np.asarray(y)
        for op, activation in product(ops("ADD SUB MUL DIV"), ACTIVATIONS):
            yield Case(op, [x, y], op.name.title(), fused_activation_function=activation)
        yield from (Case(op, [x, y]) for op in ops("MAXIMUM MINIMUM SQUARED_DIFFERENCE FLOOR_DIV FLOOR_MOD"))
        yield Case(Op.POW, [np.asarray(np.abs(x)), y])
        for op in ops("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"):
            yield Case(op, [np.asarray(x.round()), np.asarray(y.round())], outputs=[BOOL])
        yield from (
            Case(op, [np.asarray(x > 0), np.asarray(y > 0)], outputs=[BOOL]) for op in ops("LOGICAL_AND LOGICAL_OR")
        )
        yield Case(Op.SELECT_V2, [np.asarray(x > 0), y, x])
    large = normal(1, 40, 50, 6)
    yield from (
        Case(op, [large, constant(normal(*shape))]) for op in ops("MAXIMUM PRELU") for shape in ((6,), (1, 1, 6))
    )
    odd = 2 * whole(4, 6, seed=1) + 1
    for op in ops("ADD SUB MUL DIV"):
        yield Case(op, [9 * whole(4, 6), odd], op.name.title(), [I32], fused_activation_function=Activation.NONE)
    yield Case(Op.ADD, [whole(4, 6), odd], "Add", [I32], fused_activation_function=Activation.RELU6)
    for op in ops("FLOOR_DIV FLOOR_MOD MAXIMUM BITWISE_XOR"):
        yield Case(op, [9 * whole(4, 6), odd], outputs=[I32])
    yield Case(Op.RIGHT_SHIFT, [999 * whole(4, 6), 2 * odd], outputs=[I32])
    yield Case(Op.ATAN2, [X, X[::-1].copy()])
    yield Case(Op.LOGICAL_NOT, [truths(4, 5)], outputs=[BOOL])
    yield Case(Op.ADD_N, [X, 2 * X, X * X])
    yield from (Case(Op.SELECT, [truths(*shape), X, -X]) for shape in (X.shape, (2,)))
    for source, target in ((X, I32), (X, BOOL), (whole(9), F32), (truths(9), F32), (whole(9), I64), (X, np.complex64)):
        yield Case(Op.CAST, [source], outputs=[target])
    yield from (Case(Op.BITCAST, [X], outputs=[target]) for target in (I32, np.uint8))
    yield Case(Op.BITCAST, [whole(3, 2, dtype=np.int16)], outputs=[I32])
    yield Case(Op.BUCKETIZE, [X.round()], "Bucketize", [I32], boundaries=F32([-2, 0, 0.5, 3]))
    yield from (Case(Op.FAKE_QUANT, [X], "FakeQuant", min=-2.1, max=4.0, num_bits=bits) for bits in (4, 8))


def pools():
    layouts = [((2, 2), (2, 2)), ((3, 2), (1, 2)), ((3, 3), (2, 1)), ((7, 9), (1, 1)), ((1, 1), (1, 1))]
    for op, padding, (size, stride), activation in product(
        ops("MAX_POOL_2D AVERAGE_POOL_2D L2_POOL_2D"), Padding, layouts, ACTIVATIONS[::2]
    ):
        yield Case(
            op, [IMAGE], "Pool2D", padding=padding, filter_height=size[0], filter_width=size[1],
            stride_h=stride[0], stride_w=stride[1], fused_activation_function=activation,
        )  # fmt: skip


def resizes():
    for (op, table), size, (corners, centres) in product(
        ((Op.RESIZE_BILINEAR, "ResizeBilinear"), (Op.RESIZE_NEAREST_NEIGHBOR, "ResizeNearestNeighbor")),
        ([14, 18], [4, 13], [1, 5]),
        ((False, False), (True, False), (False, True)),
    ):
        yield Case(op, [IMAGE, size], table, align_corners=corners, half_pixel_centers=centres)


def reductions():
    for axes, keep in product(([1, 2], [-1], [0, 0, 3], [0, 1, 2, 3]), BOTH):
        for op in ops("SUM MEAN REDUCE_MAX REDUCE_MIN"):
            yield Case(op, [X + 1, axes], "Reducer", keep_dims=keep)
        yield Case(Op.REDUCE_PROD, [1 + X / 30, axes], "Reducer", keep_dims=keep)
        yield Case(Op.REDUCE_ANY, [X > 5, axes], "Reducer", [BOOL], keep_dims=keep)
        yield Case(Op.REDUCE_ALL, [X < 5, axes], "Reducer", [BOOL], keep_dims=keep)
    yield from (Case(op, [whole(5, 7), 1], "Reducer", [I32]) for op in ops("SUM MEAN"))
    for (op, table), axis, dtype in product(((Op.ARG_MAX, "ArgMax"), (Op.ARG_MIN, "ArgMin")), (1, -1), (I32, I64)):
        yield Case(op, [X.round(), [axis]], table, [dtype], output_type=TensorType[dtype.__name__.upper()])
    for axis, exclusive, reverse in product((1, -1), BOTH, BOTH):
        yield Case(Op.CUMSUM, [X, axis], "Cumsum", exclusive=exclusive, reverse=reverse)
    yield Case(Op.TOPK_V2, [X.round(), 3], outputs=[F32, I32])
    yield from (Case(Op.SOFTMAX, [X], "Softmax", beta=beta) for beta in (1.0, 0.3))
    yield Case(Op.LOG_SOFTMAX, [X])
    yield Case(Op.L2_NORMALIZATION, [X * (X[..., :1] > 0)], "L2Norm")
    for radius in (1, 20):
        yield Case(
            Op.LOCAL_RESPONSE_NORMALIZATION, [X], "LocalResponseNormalization",
            radius=radius, bias=1.5, alpha=0.1, beta=0.75,
        )  # fmt: skip
    yield from (Case(Op.RFFT2D, [X, lengths], outputs=[np.complex64]) for lengths in ([4, 8], [2, 4], [1, 8]))


def shapes():
    yield Case(Op.RESHAPE, [X, [6, -1, 2]])
    yield Case(Op.RESHAPE, [X], "Reshape", new_shape=(4, -1))
    yield from (Case(Op.SQUEEZE, [normal(1, 3, 1, 2)], "Squeeze", squeeze_dims=axes) for axes in (None, (-2,)))
    yield from (Case(Op.EXPAND_DIMS, [X, axis]) for axis in (1, -1))
    yield from (Case(Op.TRANSPOSE, [X, order]) for order in ([0, 3, 1, 2], [3, 2, 1, 0]))
    yield Case(Op.SHAPE, [X], "Shape", [I32], out_type=TensorType.INT32)
    yield Case(Op.RANK, [X], outputs=[I32])
    for axis in (0, 2, -1):
        yield Case(Op.CONCATENATION, [X, -X, X / 2], "Concatenation", axis=axis)
        yield Case(Op.PACK, [X, -X], "Pack", values_count=2, axis=axis)
        yield Case(Op.UNPACK, [X], "Unpack", [F32] * X.shape[axis], num=X.shape[axis], axis=axis)
        yield Case(Op.SPLIT, [axis, X], "Split", [F32] * 2, num_splits=2)
    yield Case(Op.SPLIT_V, [X, [1, -1, 2], 3], "SplitV", [F32] * 3, num_splits=3)
    yield Case(Op.SLICE, [X, [1, 0, 1, 2], [1, -1, 2, -1]])
    masks = ("begin_mask", "end_mask", "shrink_axis_mask")
    for options in ({}, *({mask: 0b0110} for mask in masks), {"begin_mask": 8, "end_mask": 8}):
        yield Case(Op.STRIDED_SLICE, [X, [0, 1, -3, 4], [9, 2, -1, 0], [1, 1, 1, -2]], "StridedSlice", **options)
    for options in ({"ellipsis_mask": 1}, {"new_axis_mask": 1}, {"ellipsis_mask": 1, "shrink_axis_mask": 2}):
        yield Case(Op.STRIDED_SLICE, [X[0], [0, 1], [1, 3], [1, 1]], "StridedSlice", **options)
    yield Case(Op.STRIDED_SLICE, [X[0], [1, 1, 2], [1, 2, 3], [1, 1, 1]], "StridedSlice", offset=True)
    margins = [[0, 0], [1, 2], [3, 0], [0, 1]]
    yield Case(Op.PAD, [X, margins])
    yield Case(Op.PAD, [normal(2, 40, 50, 9), margins])
    yield Case(Op.PADV2, [X, margins, constant(F32([-1.5]))])
    yield from (Case(Op.MIRROR_PAD, [X, margins], "MirrorPad", mode=mode) for mode in (0, 1))
    yield Case(Op.TILE, [X, [1, 2, 1, 3]])
    yield Case(Op.BROADCAST_TO, [normal(3, 1), [2, 3, 4]], version=2)
    yield Case(Op.BROADCAST_ARGS, [I32([3, 1]), I32([2, 1, 4])], outputs=[I32])
    yield from (Case(Op.REVERSE_V2, [X, axes]) for axes in ([1], [2, 3]))
    yield Case(Op.REVERSE_SEQUENCE, [X, [6, 0, 3]], "ReverseSequence", seq_dim=3, batch_dim=1)
    yield Case(Op.SPACE_TO_DEPTH, [normal(2, 4, 6, 3)], "SpaceToDepth", block_size=2)
    yield Case(Op.DEPTH_TO_SPACE, [normal(2, 2, 3, 8)], "DepthToSpace", block_size=2)
    yield Case(Op.SPACE_TO_BATCH_ND, [IMAGE, [2, 3], [[1, 0], [1, 2]]])
    yield Case(Op.SPACE_TO_BATCH_ND, [IMAGE[0], [2], [[1, 0]]])
    yield Case(Op.BATCH_TO_SPACE_ND, [normal(12, 3, 2, 2), [2, 3], [[1, 0], [1, 2]]])
    yield Case(Op.BATCH_TO_SPACE_ND, [normal(4, 3, 2), [2], [[0, 1]]])


def indexing():
    for axis, batch in ((0, 0), (-1, 0), (2, 1), (1, 1), (3, -1)):
        yield Case(Op.GATHER, [X, whole(2, 5, low=0, high=2)], "Gather", axis=axis, batch_dims=batch)
    yield Case(Op.GATHER, [X, np.array(1, I64)], "Gather", axis=1)
    yield from (Case(Op.GATHER_ND, [X, whole(3, 2, depth, low=0, high=2)]) for depth in (1, 2, 4))
    yield Case(Op.EMBEDDING_LOOKUP, [I32([2, 0, 2]), constant(normal(4, 6))])
    yield Case(Op.SCATTER_ND, [I32([[0], [2], [0]]), normal(3, 4), [5, 4]])
    yield Case(Op.SPARSE_TO_DENSE, [I32([[0, 1], [2, 3]]), [3, 4], normal(2), 7.0], "SparseToDense")
    yield Case(Op.SPARSE_TO_DENSE, [I32([1, 3]), [5], 2.0, 7.0], "SparseToDense")
    yield from (Case(Op.DYNAMIC_UPDATE_SLICE, [X, normal(1, 2, 2, 6), I32(at)]) for at in ([1, 0, 1, 0], [-3, 9, 9, 9]))
    yield Case(Op.MATRIX_DIAG, [X])
    yield Case(Op.MATRIX_SET_DIAG, [X, normal(2, 3, 4)])
    yield Case(Op.WHERE, [X > 2], outputs=[I64])
    yield Case(Op.UNIQUE, [whole(30)], "Unique", [I32, I32], idx_out_type=TensorType.INT32)
    yield Case(Op.HASHTABLE_LOOKUP, [I32([7, 2, 99, -4]), [-4, 3, 7], normal(3, 2)], outputs=[F32, np.uint8])
    yield Case(Op.SEGMENT_SUM, [normal(5, 3), I32([0, 0, 1, 2, 2])])
    for op in ops("UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN"):
        yield Case(op, [whole(5, 3), I32([2, 0, -1, 2, 0]), 4], outputs=[I32])
        yield Case(op, [normal(5, 3), I32([2, 0, 1, 2, 0]), 3])


def making():
    yield Case(Op.FILL, [I32([2, 3]), 1.5])
    yield Case(Op.RANGE, [np.array(9, I32), -4, -3], outputs=[I32])
    yield Case(Op.RANGE, [np.array(0.5, F32), 3.0, 0.1])
    for axis in (-1, 0, 1):
        yield Case(Op.ONE_HOT, [whole(2, 3, low=-1, high=5), 4, 2.0, -1.0], "OneHot", axis=axis)
    yield Case(Op.DILATE, [normal(3, 4), [2, 3], 0.5])


def suppression():
    corners = normal(60, 2)
    boxes = np.concatenate([corners, corners + 1 + positive(60, 2, seed=1)], 1)
    boxes[::3] = boxes[::3, [2, 3, 0, 1]]
    for most in (5, 60):
        inputs = [boxes, positive(60), most, 0.4, 0.5]
        yield Case(Op.NON_MAX_SUPPRESSION_V4, inputs, outputs=[I32, I32])
        yield from (Case(Op.NON_MAX_SUPPRESSION_V5, [*inputs, sigma], outputs=[I32, F32, I32]) for sigma in (0.0, 0.5))


CASES = [
    case
    for family in (elementwise, pools, resizes, reductions, shapes, indexing, making, suppression)
    for case in family()
]

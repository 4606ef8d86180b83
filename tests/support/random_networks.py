"""Small convolutional networks with branches, from a seed."""

import numpy as np

from support.builder import Builder
from tflite_schema.enums import Op, Padding


def random_network(seed, largest=24, widest=48):
    b, rng = Builder(seed), np.random.default_rng(seed)
    side = int(rng.integers(2, largest + 1))
    made = [b.input((1, side, side, int(rng.integers(1, 9))))]
    for _ in range(rng.integers(1, 12)):
        made.append(_layer(b, rng, made[-int(rng.integers(1, min(len(made), 3) + 1))], made, largest, widest))
    if rng.integers(2):
        y = b.op(Op.MEAN, [made[-1], [1, 2]], (1, made[-1].shape[3]), "Reducer")
        for _ in range(rng.integers(1, 4)):
            y = b.dense(y, int(rng.integers(2, 8 * widest)))
        made.append(b.op(Op.SOFTMAX, [y], y.shape, "Softmax", beta=1.0) if rng.integers(2) else y)
    read = {tensor for operator in b.graph.operators for tensor in operator.inputs}
    return b.build(*(tensor for tensor in made if tensor not in read and tensor in b.graph.tensors))


def _layer(b, rng, x, made, largest, widest):
    _, side, _, depth = x.shape
    channels, size, stride = int(rng.integers(1, widest + 1)), int(rng.choice([1, 3, 5])), int(rng.integers(1, 3))
    same_side = [each for each in made if each.shape[1] == side]
    match rng.integers(10):
        case 0:
            return b.depthwise(x, size=size, stride=stride)
        case 1:
            other = next(each for each in same_side if each.shape == x.shape)
            code = (Op.ADD, Op.MUL, Op.SUB)[size // 2] if other is not x else Op.ADD
            return b.op(code, [x, other], x.shape, code.name.title())
        case 2:
            shape = (1, side, side, depth + same_side[0].shape[3])
            return b.op(Op.CONCATENATION, [x, same_side[0]], shape, "Concatenation", axis=3)
        case 3:
            window = {"filter_width": 2, "filter_height": 2, "stride_w": 2, "stride_h": 2, "padding": Padding.SAME}
            shape = (1, -(-side // 2), -(-side // 2), depth)
            return b.op(Op.MAX_POOL_2D if stride == 1 else Op.AVERAGE_POOL_2D, [x], shape, "Pool2D", **window)
        case 4:
            return b.op(Op.PAD, [x, [[0, 0], [1, 1], [1, 1], [0, size]]], (1, side + 2, side + 2, depth + size))
        case 5:
            return b.op((Op.LOGISTIC, Op.TANH, Op.RELU6)[size // 2], [x], x.shape)
        case 6 if 2 * side <= largest:
            shape = (1, 2 * side, 2 * side, channels)
            inputs = [list(shape), b.random((channels, 3, 3, depth), 0.2), x, b.random((channels,), 0.1)]
            return b.op(Op.TRANSPOSE_CONV, inputs, shape, "TransposeConv", stride_w=2, stride_h=2)
    return b.conv(x, channels, size, stride, fused_activation_function=stride - 1)

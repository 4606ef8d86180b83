"""Float models in the shapes that LiteRT's GPU accelerator treats differently."""

from support.builder import Builder
from support.layers import LAYERS, gather
from tflite_schema.enums import Op, Padding


def pointwise(b, groups=1, **options):
    return b.conv(b.input((2, 7, 6, 32)), b.random((64, 1, 1, 32 // groups), 0.2), **options)


def pointwise_along_one_axis(b):
    inputs = [b.input((1, 6, 7, 32)), b.random((64, 1, 1, 32), 0.2), b.random((64,))]
    return b.op(Op.CONV_2D, inputs, (1, 6, 3, 64), "Conv2D", padding=Padding.VALID, stride_w=3, stride_h=1)


def rows(b, shape=(1, 4, 32)):
    return b.dense(b.input(shape), 64)


def tied(b, code):
    table, ids = b.random((40, 64), 0.2), b.input((5,), "int32")
    inputs, options = ([table, ids], "Gather") if code == Op.GATHER else ([ids, table], None)
    return b.dense(b.op(code, inputs, (5, 64), options), table)


def gated(b, shape):
    """A dense layer's result, broadcast over an image."""
    gate = b.dense(b.input((1, 64)), 32)
    gate = gate if shape == gate.shape else b.op(Op.RESHAPE, [gate, list(shape)], shape)
    return b.op(Op.MUL, [b.conv(b.input((1, 4, 5, 8)), 32), gate], (1, 4, 5, 32), "Mul")


def with_positions(b):
    """The start and the end of a text encoder: constant rows on either side, and a division by a computed scalar."""
    x = b.op(Op.ADD, [b.input((6, 64)), b.random((6, 64))], (6, 64), "Add")
    y = b.op(Op.MUL, [b.random((6, 1)), b.dense(x, 32)], (6, 32), "Mul")
    count = b.op(Op.SUM, [b.op(Op.ABS, [x], x.shape), [0, 1]], (), "Reducer")
    return b.op(Op.DIV, [y, count], y.shape, "Div")


def read_twice(b):
    weights = b.random((64, 64), 0.1)
    return b.dense(b.dense(b.input((2, 64)), weights), b.op(Op.TRANSPOSE, [weights, [1, 0]], (64, 64)))


_SHARED = """dense, dense with odd rows, dense with sequences, conv, grouped conv,
depthwise, depthwise with multiplier, transpose conv, conv 3d, conv 3d transpose, batch matmul,
batch matmul with batches and adj_y, embedding, gather"""
MODELS = {name: LAYERS[name] for name in map(str.strip, _SHARED.split(","))} | {
    "pointwise": pointwise,
    "strided pointwise": lambda b: pointwise(b, stride=2),
    "pointwise strided along one axis": pointwise_along_one_axis,
    "strided conv": lambda b: b.conv(b.input((1, 5, 6, 32)), 64, stride=2),
    "grouped pointwise": lambda b: pointwise(b, groups=2),
    "dense that merges rows": rows,
    "dense that merges an image": lambda b: rows(b, (2, 3, 3, 32)),
    "gather by a vector": lambda b: gather(b, ids=(5,)),
    "gather tied to a dense layer": lambda b: tied(b, Op.GATHER),
    "embedding tied to a dense layer": lambda b: tied(b, Op.EMBEDDING_LOOKUP),
    "broadcast": lambda b: gated(b, (1, 1, 1, 32)),
    "broadcast between ranks": lambda b: gated(b, (1, 32)),
    "positions": with_positions,
    "weight that is also transposed": read_twice,
}


def gpu_model(name):
    b = Builder()
    return b.build(MODELS[name](b))


def random_network(seed):
    """A few blocks of a convolutional network, of any width, and a dense head."""
    b = Builder(seed)
    pick = lambda *values: values[b.rng.integers(len(values))]  # noqa: E731
    x = b.input((pick(1, 1, 2), pick(7, 8), pick(6, 9), pick(3, 8, 16)))
    for _ in range(3):
        width, stride, relu = pick(6, 16, 24, 33), pick(1, 1, 2), {"fused_activation_function": pick(0, 1, 3)}
        match pick("conv", "residual", "separable", "gate"):
            case "conv":
                x = b.conv(x, width, pick(1, 2, 3), stride, **relu)
            case "residual":
                branches = [b.conv(x, width, 3, stride, **relu), b.conv(x, width, 1, stride)]
                x = b.op(Op.ADD, branches, branches[0].shape, "Add")
            case "separable":
                x = b.conv(b.depthwise(x, None, pick(3, 5), stride, **relu), width, 1)
            case "gate":
                mean = b.op(Op.MEAN, [x, [1, 2]], (x.shape[0], 1, 1, x.shape[3]), "Reducer", keep_dims=True)
                gate = b.op(Op.LOGISTIC, [b.conv(mean, x.shape[3], 1)], mean.shape)
                x = b.op(Op.MUL, [x, gate], x.shape, "Mul")
    if pick(True, False):
        x = b.op(Op.RESHAPE, [x, [x.shape[0], -1]], (x.shape[0], x.size // x.shape[0]))
    return b.build(b.dense(x, pick(10, 32)))

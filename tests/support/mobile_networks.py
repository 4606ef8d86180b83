"""Small mobile networks in both formats, whose channels differ in size as those of trained ones do.

A `Net` takes tensors as (handle, channels). Every tensor is 8 by 8, or 1 by 1 once it is pooled.
"""

import numpy as np

from support import litert, onnx_graphs
from support.builder import Builder
from tflite_schema.enums import Activation, Op, Padding

SIDE = 8


class Net:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def gains(self, channels, spread):
        """A few large ones among many small."""
        return np.where(np.arange(channels) % 4, spread ** -self.rng.uniform(0.5, 1, channels), 1.0)

    def weights(self, outputs, size, inputs, before=1.0, after=1.0):
        """As (outputs, height, width, inputs), with a bias, for channels of the sizes `before` and `after`."""
        after = np.broadcast_to(after, outputs)
        kernel = self.rng.standard_normal((outputs, size, size, inputs)) * (size * size * inputs) ** -0.5
        bias = 0.3 * self.rng.standard_normal(outputs) * after
        return (kernel * after[:, None, None, None] / before).astype(np.float32), bias.astype(np.float32)

    def conv(self, x, outputs, size=1, before=1.0, after=1.0):
        return self.convolve(x, *self.weights(outputs, size, x[1], before, after))

    def depthwise(self, x):
        return self.convolve(x, *self.weights(x[1], 3, 1)[:1], np.zeros(x[1], np.float32))

    def excited(self, x, gate):
        return self.mul(x, gate(self, self.conv(self.unary("relu", self.conv(self.pool(x), 4)), x[1])))

    def samples(self, count, seed=1):
        return np.random.default_rng(seed).standard_normal((count, *self.input_shape)).astype(np.float32)


class Tflite(Net):
    input_shape = (1, SIDE, SIDE, 4)

    def __init__(self, seed=0):
        super().__init__(seed)
        self.b = Builder()
        self.input = self.b.input(self.input_shape), 4

    def _op(self, code, inputs, shape, table=None, **options):
        return self.b.op(code, inputs, tuple(shape), table, **options), shape[-1]

    def convolve(self, x, kernel, bias):
        if kernel.shape[3] == 1:
            weights = self.b.constant(kernel.transpose(3, 1, 2, 0))
            return self.b.depthwise(x[0], weights, bias=self.b.constant(bias)), len(kernel)
        return self.b.conv(x[0], self.b.constant(kernel), bias=self.b.constant(bias)), len(kernel)

    def unary(self, name, x):
        code = Op.LOGISTIC if name == "sigmoid" else Op[name.upper()]
        slopes = [self.rng.uniform(-0.3, 0.3, x[1]).astype(np.float32)] * (name == "prelu")
        return self._op(code, [x[0], *slopes], x[0].shape)

    def _binary(self, code, table, x, y, **options):
        other = np.float32(y) if np.isscalar(y) else y[0]
        return self._op(code, [x[0], other], np.broadcast_shapes(x[0].shape, other.shape), table, **options)

    def add(self, x, y):
        return self._binary(Op.ADD, "Add", x, y)

    def sub(self, x, y):
        return self._binary(Op.SUB, "Sub", x, y)

    def mul(self, x, y):
        return self._binary(Op.MUL, "Mul", x, y)

    def hard_sigmoid(self, x):
        return self.mul(self._binary(Op.ADD, "Add", x, 3, fused_activation_function=Activation.RELU6), 1 / 6)

    def pool(self, x):
        return self._op(Op.MEAN, [x[0], [1, 2]], (1, 1, 1, x[1]), "Reducer", keep_dims=True)

    def max_pool(self, x):
        window = {"filter_width": 3, "filter_height": 3, "stride_w": 1, "stride_h": 1, "padding": Padding.SAME}
        return self._op(Op.MAX_POOL_2D, [x[0]], x[0].shape, "Pool2D", **window)

    def shifted(self, x):
        """Padded with zeros on one side, and cut on the other."""
        padded, _ = self._op(Op.PAD, [x[0], [[0, 0], [1, 0], [0, 0], [0, 0]]], (1, SIDE + 1, SIDE, x[1]))
        return self._op(Op.SLICE, [padded, [0, 0, 0, 0], list(x[0].shape)], x[0].shape)

    def widened(self, x, more):
        return self._op(Op.PAD, [x[0], [[0, 0]] * 3 + [[1, more - 1]]], (*x[0].shape[:3], x[1] + more))

    def concat(self, x, y):
        return self._op(Op.CONCATENATION, [x[0], y[0]], (*x[0].shape[:3], x[1] + y[1]), "Concatenation", axis=-1)

    def halves(self, x):
        parts = [self.b.tensor((*x[0].shape[:3], x[1] // 2)) for _ in range(2)]
        return [(part, x[1] // 2) for part in self.b.op(Op.SPLIT, [3, x[0]], parts, "Split", num_splits=2)]

    def tail(self, x, count):
        return self._op(Op.SLICE, [x[0], [0, 0, 0, x[1] - count], [1, SIDE, SIDE, count]], (1, SIDE, SIDE, count))

    def build(self, *outputs):
        return self.b.build(*(x[0] for x in outputs))

    @staticmethod
    def run(model, samples):
        interpreter = litert.load(model)
        return [np.stack(each) for each in zip(*(litert.invoke(interpreter, [x]) for x in samples), strict=True)]


class Onnx(Net):
    input_shape = (1, 4, SIDE, SIDE)

    def __init__(self, seed=0):
        super().__init__(seed)
        self.nodes, self.constants, self.input = [], {}, ("x", 4)

    def _node(self, operator, inputs, channels, outputs=1, **attributes):
        names = [each if isinstance(each, str) else f"c{len(self.nodes)}_{at}" for at, each in enumerate(inputs)]
        self.constants |= {name: x for name, x in zip(names, inputs, strict=True) if not isinstance(x, str)}
        results = [f"t{len(self.nodes)}_{at}" for at in range(outputs)]
        self.nodes.append(onnx_graphs.node(operator, names, results, **attributes))
        return (results[0], channels) if outputs == 1 else [(result, channels) for result in results]

    def convolve(self, x, kernel, bias):
        window = {"group": x[1] // kernel.shape[3], "pads": [kernel.shape[1] // 2] * 4}
        return self._node("Conv", [x[0], kernel.transpose(0, 3, 1, 2).copy(), bias], len(kernel), **window)

    def unary(self, name, x):
        if name == "relu6":
            return self._node("Clip", [x[0], np.float32(0), np.float32(6)], x[1])
        if name == "prelu":
            return self._node("PRelu", [x[0], self.rng.uniform(-0.3, 0.3, (x[1], 1, 1)).astype(np.float32)], x[1])
        return self._node(name.title().replace("_", ""), [x[0]], x[1])

    def _binary(self, operator, x, y):
        return self._node(operator, [x[0], np.float32(y) if np.isscalar(y) else y[0]], x[1])

    def add(self, x, y):
        return self._binary("Add", x, y)

    def sub(self, x, y):
        return self._binary("Sub", x, y)

    def mul(self, x, y):
        return self._binary("Mul", x, y)

    def hard_sigmoid(self, x):
        return self._node("HardSigmoid", [x[0]], x[1], alpha=1 / 6, beta=0.5)

    def pool(self, x):
        return self._node("GlobalAveragePool", [x[0]], x[1])

    def max_pool(self, x):
        return self._node("MaxPool", [x[0]], x[1], kernel_shape=[3, 3], pads=[1] * 4)

    def shifted(self, x):
        padded, _ = self._node("Pad", [x[0], np.int64([0, 0, 1, 0, 0, 0, 0, 0])], x[1])
        return self._node("Slice", [padded, np.int64([0]), np.int64([SIDE]), np.int64([2])], x[1])

    def widened(self, x, more):
        return self._node("Pad", [x[0], np.int64([0, 1, 0, 0, 0, more - 1, 0, 0])], x[1] + more)

    def concat(self, x, y):
        return self._node("Concat", [x[0], y[0]], x[1] + y[1], axis=1)

    def halves(self, x):
        return self._node("Split", [x[0]], x[1] // 2, outputs=2, axis=1)

    def tail(self, x, count):
        return self._node("Slice", [x[0], np.int64([-count]), np.int64([x[1]]), np.int64([1])], count)

    def build(self, *outputs):
        feeds = {"x": self.samples(1)[0]}
        built = onnx_graphs.model(self.nodes, feeds, [x[0] for x in outputs], **self.constants)
        return built.SerializeToString()

    @staticmethod
    def run(model, samples):
        session = onnx_graphs.session(model)
        return [np.stack(each) for each in zip(*(session.run(None, {"x": x}) for x in samples), strict=True)]


FORMATS = (Tflite, Onnx)
#: The ways in which exporters spell `x * gate(x)`.
GATED = {
    "hard swish": lambda n, x: n.unary("hard_swish", x),
    "hard sigmoid": lambda n, x: n.mul(x, n.hard_sigmoid(x)),
    "divided last": lambda n, x: n.mul(n.mul(n.unary("relu6", n.add(x, 3)), x), 1 / 6),
    "divided first": lambda n, x: n.mul(n.mul(x, 1 / 6), n.unary("relu6", n.add(x, 3))),
    "silu": lambda n, x: n.mul(x, n.unary("sigmoid", x)),
    "quick gelu": lambda n, x: n.mul(n.unary("sigmoid", n.mul(x, 1.702)), x),
}
ACTIVATIONS = GATED | {name: lambda n, x, name=name: n.unary(name, x) for name in ("relu", "prelu")}


def inverted_residual(net, activation="hard swish", spread=100):
    """Most of the wide tensor's channels are up to `spread` times narrower than the rest, and matter as much."""
    gains, activate = 20 * net.gains(32, spread), ACTIVATIONS[activation]
    x = net.conv(net.input, 16, 3)
    y = net.excited(net.depthwise(activate(net, net.conv(x, 32, after=gains))), type(net).hard_sigmoid)
    return net.build(net.conv(net.add(x, net.conv(y, 16, before=gains)), 8))


def random_mobile_network(net, steps=12):
    """Any tensor may be read again later, or be an output."""
    rng, made = net.rng, [net.conv(net.input, 8, 3, after=net.gains(8, 30))]
    activations = [*ACTIVATIONS.values(), lambda n, x: n.unary("tanh", x)]

    def uneven(x, channels):
        return net.conv(x, channels, int(rng.choice([1, 1, 3])), after=3 * net.gains(channels, 30))

    def alike(x):
        others = [y for y in made if y[1] == x[1] and y is not x]
        return others[rng.integers(len(others))] if others and rng.random() < 0.5 else uneven(x, x[1])

    moves = [
        *[lambda x: activations[rng.integers(len(activations))](net, uneven(x, 8))] * 3,
        lambda x: activations[rng.integers(len(activations))](net, x),
        lambda x: uneven(x, 6),
        net.depthwise,
        net.max_pool,
        net.shifted,
        lambda x: net.widened(x, 2),
        lambda x: net.add(x, alike(x)),
        lambda x: net.sub(alike(x), x),
        lambda x: net.mul(x, alike(x)),
        lambda x: net.add(x, net.pool(alike(x))),
        lambda x: net.concat(x, made[rng.integers(len(made))]),
        lambda x: net.concat(*reversed(net.halves(x))),
        lambda x: net.tail(x, 4),
        lambda x: uneven(net.excited(x, type(net).hard_sigmoid), 8),
        lambda x: net.excited(x, lambda n, y: n.unary("sigmoid", y)),
    ]
    for _ in range(steps):
        made.append(moves[rng.integers(len(moves))](made[-1]))
    return net.build(uneven(made[-1], 4), *[made[rng.integers(len(made))]] * int(rng.random() < 0.3))

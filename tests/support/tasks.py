"""Small models whose outputs mean something: boxes and scores, masks, and streams."""

import numpy as np

from support import litert, onnx_graphs
from support.builder import Builder
from support.onnx_graphs import node, normal
from tflite_schema.enums import Activation, Op

SIDE, DEPTH, CLASSES = 6, 48, 24
CELLS = SIDE * SIDE


def maps(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 1, SIDE, SIDE, 8)).astype(np.float32)


def trunk(b):
    x = b.input((1, SIDE, SIDE, 8), name="x")
    for name in ("first", "second"):
        x = b.conv(x, DEPTH, name=name, fused_activation_function=Activation.RELU)
    return x


def head(b, x, channels, gain=1.0, bias=0.0, name=None):
    weights = b.random((channels, 1, 1, DEPTH), gain * DEPTH**-0.5)
    return b.conv(x, weights, name=name, bias=b.constant(np.full(channels, bias, np.float32)))


def reshaped(b, x, *shape, name=None):
    return b.op(Op.RESHAPE, [x, np.int32(shape)], shape, name=name)


def joined(b, pieces, axis, name=None):
    shape = list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    return b.op(Op.CONCATENATION, pieces, tuple(shape), "Concatenation", name=name, axis=axis)


def boxes_and_scores(b, x):
    boxes = reshaped(b, head(b, x, 4, 20, 320), 1, CELLS, 4)
    logits = head(b, x, CLASSES, 3, -3)
    return [boxes, reshaped(b, b.op(Op.LOGISTIC, [logits], logits.shape), 1, CELLS, CLASSES)]


def joined_detector():
    """y is (1, cells, 4 + classes): boxes of about 320, then probabilities."""
    b = Builder()
    return b.build(joined(b, boxes_and_scores(b, trunk(b)), 2, "y"))


def joined_onnx_detector():
    """The same with channels first, and with no float operator before the join."""
    nodes = [
        node("Transpose", ["x"], ["t"], perm=[0, 3, 1, 2]),
        node("Conv", ["t", "w0"], ["c0"], pads=[1] * 4),
        node("Relu", ["c0"], ["r0"]),
        node("Conv", ["r0", "w1"], ["c1"], pads=[1] * 4),
        node("Relu", ["c1"], ["r1"]),
        node("Conv", ["r1", "wb", "bb"], ["boxes"]),
        node("Conv", ["r1", "ws", "bs"], ["logits"]),
        node("Sigmoid", ["logits"], ["scores"]),
        node("Concat", ["boxes", "scores"], ["both"], axis=1),
        node("Reshape", ["both", "shape"], ["y"]),
    ]
    weights = {
        "w0": normal(DEPTH, 8, 3, 3) / 8, "w1": normal(DEPTH, DEPTH, 3, 3) / 20,
        "wb": normal(4, DEPTH, 1, 1) * 3, "bb": np.full(4, 320, np.float32),
        "ws": normal(CLASSES, DEPTH, 1, 1) * 0.4, "bs": np.full(CLASSES, -3, np.float32),
    }  # fmt: skip
    model = onnx_graphs.model(nodes, {"x": maps(1)[0]}, shape=np.int64([1, 4 + CLASSES, CELLS]), **weights)
    return model.SerializeToString()


def logit_detector():
    """Boxes and logits apart. One channel's logits are hugely negative, as on a black border."""
    b = Builder()
    x = trunk(b)
    weights = (b.rng.standard_normal((8, 1, 1, DEPTH)) * 0.5).astype(np.float32)
    weights[0] = -100 * np.abs(weights[0])
    logits = b.conv(x, b.constant(weights), name="head", bias=b.constant(np.full(8, -2.5, np.float32)))
    return b.build(
        reshaped(b, head(b, x, 32), 1, 8 * CELLS, 4, name="a"), reshaped(b, logits, 1, 8 * CELLS, 1, name="b")
    )


def outputs_on(model, samples):
    """Each output's real values, stacked, on the stock runtime."""
    if model[4:8] != b"TFL3":
        session = onnx_graphs.session(model)
        return [np.stack(each) for each in zip(*(session.run(None, {"x": x}) for x in samples), strict=True)]
    interpreter = litert.load(model)
    stacks = map(np.stack, zip(*(litert.invoke(interpreter, [x]) for x in samples), strict=True))
    scales = (detail["quantization"] for detail in interpreter.get_output_details())
    return [(x.astype(float) - zero) * scale if scale else x for x, (scale, zero) in zip(stacks, scales, strict=True)]


def f1(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())

"""Small models with loops, state and branches, for tests of what runs them."""

import numpy as np

from support.builder import Builder, quantization
from tflite_schema.enums import Activation, Op, TensorType


def loop():
    """`y` is `x` with the sine taken `count` times."""
    b = Builder()
    condition, body = b.subgraph(), b.subgraph()
    left, _ = condition.input((1,), np.int32), condition.input((4,))
    condition.finish(condition.op(Op.GREATER, [left, [0]], (1,), dtype=bool))
    left, x = body.input((1,), np.int32), body.input((4,), name="inner")
    body.finish(body.op(Op.SUB, [left, [1]], (1,), "Sub", dtype=np.int32), body.op(Op.SIN, [x], (4,), name="sine"))
    inputs = [b.input((1,), np.int32, "count"), b.input((4,), name="x")]
    outputs = [b.tensor((1,), np.int32), b.tensor((4,), name="y")]
    b.op(Op.WHILE, inputs, outputs, "While", cond_subgraph_index=condition.index, body_subgraph_index=body.index)
    return b.build(outputs[1])


def accumulator():
    """The signature "add" adds `x` to a variable that starts at 10, and "read" gives it times `by`."""
    b = Builder()
    start, reader = b.subgraph(), b.subgraph()

    def handle(graph):
        return graph.op(Op.VAR_HANDLE, [], (), "VarHandle", dtype=TensorType.RESOURCE, container="", shared_name="sum")

    def opened(graph):
        graph.op(Op.CALL_ONCE, [], [], "CallOnce", init_subgraph_index=start.index)
        variable = handle(graph)
        return variable, graph.op(Op.READ_VARIABLE, [variable], (4,))

    start.op(Op.ASSIGN_VARIABLE, [handle(start), np.full(4, 10, np.float32)], [])
    variable, before = opened(b)
    b.op(Op.ASSIGN_VARIABLE, [variable, b.op(Op.ADD, [before, b.input((4,), name="x")], (4,), "Add", name="new")], [])
    b.finish(b.op(Op.READ_VARIABLE, [variable], (4,), name="sum"), signature="add")
    scaled = reader.op(Op.MUL, [opened(reader)[1], reader.input((1,), name="by")], (4,), "Mul", name="scaled")
    return reader.build(scaled, signature="read")


def diamond():
    """`y = sin(a) + cos(a)`, where `a` is a dense layer of `x` with float16 weights; `z = -x`. Any batch."""
    b = Builder()
    x = b.input((1, 4), name="x", shape_signature=(-1, 4))
    weights = b.op(Op.DEQUANTIZE, [b.rng.standard_normal((4, 4)).astype(np.float16)], (4, 4), name="weights", version=3)
    a = b.dense(x, weights, name="a")
    sides = [b.op(Op.SIN, [a], (1, 4), name="sin"), b.op(Op.COS, [a], (1, 4), name="cos")]
    return b.build(b.op(Op.ADD, sides, (1, 4), "Add", name="y"), b.op(Op.NEG, [x], (1, 4), name="z"))


def rnn():
    b = Builder()
    state = b.tensor((1, 3), name="state", is_variable=True)
    inputs = [b.input((1, 5, 4), name="x"), b.random((3, 4)), b.random((3, 3)), b.random((3,)), state]
    options = {"fused_activation_function": Activation.TANH, "name": "y"}
    return b.build(b.op(Op.UNIDIRECTIONAL_SEQUENCE_RNN, inputs, (1, 5, 3), "SequenceRNN", **options))


def int8_relu():
    """From codes of (0.5, 0) to codes of (0.25, -128)."""
    b = Builder()
    x = b.input((1, 4), np.int8, "x", quantization=quantization(0.5))
    return b.build(b.op(Op.RELU, [x], b.tensor((1, 4), np.int8, "y", quantization=quantization(0.25, -128))))

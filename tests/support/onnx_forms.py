"""An ONNX model for every place that a weight can be, and the options for every encoding."""

import functools

import numpy as np
from onnx import TensorProto, helper

from support.onnx_graphs import constant, graph, info, model, node, normal

X, W = normal(5, 64), normal(64, 96)
IDS = np.array([[3, 0, -1], [39, 7, 7]])


def one(operator, x, *weights, opset=17, **attributes):
    names = {f"w{position}": values for position, values in enumerate(weights)}
    return model([node(operator, ["x", *names], ["y"], **attributes)], {"x": x}, opset=opset, **names), {"x": x}


def chain(*nodes, x=X, outputs=("y",), opset=17, functions=(), **weights):
    return model(nodes, {"x": x}, outputs, opset, functions, **weights), {"x": x}


def product(x="x", w="w", y="y"):
    return node("MatMul", [x, w], [y])


def branches():
    # Both use the same names, for different tensors.
    first = graph([product("x", "w", "t"), node("Relu", ["t"], ["r"])], [], [info("r", [5, 96])], w=W)
    second = graph([constant("w", -W[::-1]), product("x", "w", "t")], [], [info("t", [5, 96])])
    return chain(
        node("ReduceMax", ["x"], ["peak"], keepdims=0),
        node("Greater", ["peak", "zero"], ["yes"]),
        node("Not", ["yes"], ["no"]),
        node("If", ["yes"], ["a"], then_branch=first, else_branch=second),
        node("If", ["no"], ["b"], then_branch=first, else_branch=second),
        outputs=("a", "b"),
        zero=np.float32(0),
    )


def loop(is_carried):
    passed = [info("w_in", [64, 64])] * is_carried, [info("w_out", [64, 64])] * is_carried
    steps = [node("Identity", ["go"], ["again"]), product("h", "w_in" if is_carried else "w", "next")]
    body = graph(
        steps + [node("Identity", ["w_in"], ["w_out"])] * is_carried,
        [info("i", [], np.int64), info("go", [], bool), info("h", [5, 64]), *passed[0]],
        [info("again", [], bool), info("next", [5, 64]), *passed[1]],
    )
    repeat = node("Loop", ["n", "", "x", *["w"] * is_carried], ["y", *["unused"] * is_carried], body=body)
    return chain(repeat, n=np.int64(2), w=normal(64, 64))


def scan():
    body = graph([product("row", "w", "out")], [info("row", [64])], [info("out", [96])], w=W)
    return chain(node("Scan", ["x"], ["y"], body=body, num_scan_inputs=1))


def function():
    nodes = [constant("own", normal(64, 64)), product("a", "own", "t"), product("t", "given", "b")]
    block = helper.make_function("local", "Block", ["a", "given"], ["b"], nodes, [helper.make_opsetid("", 17)])
    calls = node("Block", ["x", "u"], ["h"], domain="local"), node("Block", ["x", "w"], ["y"], domain="local")
    return chain(*calls, outputs=("h", "y"), functions=[block], u=normal(64, 32), w=W)


def recurrent(operator, gates):
    weights = normal(2, gates * 32, 64) / 16, normal(2, gates * 32, 32) / 16
    return one(operator, normal(4, 2, 64), *weights, hidden_size=32, direction="bidirectional")


def tied(*head, **weights):
    return chain(node("Gather", ["w", "x"], ["e"]), *head, x=IDS, w=normal(40, 64), **weights)


def half(*arrays):
    return [array.astype(np.float16) for array in arrays]


FORMS = {
    "MatMul": lambda: one("MatMul", normal(2, 5, 64), W),
    "MatMul in opset 9": lambda: one("MatMul", X, W, opset=9),
    "MatMul in opset 21": lambda: one("MatMul", X, W, opset=21),
    "MatMul of a vector": lambda: one("MatMul", normal(64), W),
    "MatMul of odd sizes": lambda: one("MatMul", normal(5, 77), normal(77, 51)),
    "MatMul by a stack": lambda: one("MatMul", normal(3, 5, 64), normal(3, 64, 32)),
    "MatMul from the left": lambda: chain(product("w", "x"), x=normal(2, 96, 7), w=W),
    "MatMul from the left of a vector": lambda: chain(product("w", "x"), x=normal(96), w=W),
    "Gemm": lambda: one("Gemm", X, W.T, normal(96), transB=1),
    "Gemm in full": lambda: one("Gemm", X.T, W, normal(5, 96), transA=1, alpha=0.5, beta=-3.0),
    "Gemm without its bias": lambda: one("Gemm", X, W, normal(96), beta=0.0),
    "Gemm from the left": lambda: chain(node("Gemm", ["w", "x", "c"], ["y"], transA=1, transB=1), w=W, c=normal(96, 1)),
    "Conv": lambda: one("Conv", normal(1, 32, 6, 6), normal(24, 32, 3, 3), normal(24), pads=[1, 0, 1, 2]),
    "Conv of odd sizes in opset 9": lambda: one("Conv", normal(1, 7, 6, 6), normal(50, 7, 3, 3), opset=9),
    "Conv in groups": lambda: one("Conv", normal(1, 64, 9), normal(24, 32, 3), group=2, strides=[2]),
    "depthwise Conv": lambda: one("Conv", normal(1, 96, 6, 6), normal(96, 1, 5, 5), group=96, auto_pad="SAME_UPPER"),
    "ConvTranspose": lambda: one("ConvTranspose", normal(1, 32, 5), normal(32, 24, 4), normal(24), strides=[2]),
    "ConvTranspose in groups": lambda: one("ConvTranspose", normal(1, 32, 5), normal(32, 24, 4), group=2),
    "Einsum": lambda: one("Einsum", normal(2, 5, 64), normal(4, 64, 24), equation="...d,hde->...he"),
    "LSTM": lambda: recurrent("LSTM", 4),
    "GRU": lambda: recurrent("GRU", 3),
    "Gather": lambda: chain(node("Gather", ["w", "x"], ["y"]), x=IDS, w=W),
    "Gather of one row": lambda: chain(node("Gather", ["w", "x"], ["y"], axis=-3), x=np.array(3), w=normal(40, 4, 32)),
    "Gather of columns": lambda: chain(node("Gather", ["w", "x"], ["y"], axis=1), x=IDS, w=W),
    "Gather of odd rows": lambda: chain(node("Gather", ["w", "x"], ["y"]), x=IDS, w=normal(90, 51)),
    "Gather of fixed rows": lambda: chain(
        node("Gather", ["w", "at"], ["e"]), node("Add", ["x", "e"], ["y"]), w=W.T, at=np.arange(5)
    ),
    "Constant": lambda: chain(constant("w", W), product()),
    "behind Cast, Transpose and Identity": lambda: chain(
        node("Cast", ["stored"], ["a"], to=TensorProto.FLOAT),
        node("Transpose", ["a"], ["b"]),
        node("Identity", ["b"], ["w"]),
        product(),
        stored=W.T.astype(np.float64),
    ),
    "kernel behind Transpose": lambda: chain(
        node("Transpose", ["w"], ["k"], perm=[3, 2, 0, 1]),
        node("Conv", ["x", "k"], ["y"]),
        x=normal(1, 32, 6, 6),
        w=normal(3, 2, 32, 24),
    ),
    "kernel behind Unsqueeze": lambda: chain(
        node("Unsqueeze", ["w", "axes"], ["k"]),
        node("Conv", ["x", "k"], ["y"]),
        x=normal(1, 32, 1, 6),
        w=normal(24, 32, 3),
        axes=np.array([2]),
    ),
    "tied by Transpose": lambda: tied(node("Transpose", ["w"], ["t"]), product("e", "t")),
    "tied as a transposed copy": lambda: tied(product("e", "t"), t=normal(40, 64).T),
    "tied across axes": lambda: chain(product(y="h"), node("Gemm", ["h", "w"], ["y"], transB=1), w=W),
    "also read by Add": lambda: chain(product(), node("Add", ["w", "x0"], ["z"]), outputs="yz", w=W, x0=normal(96)),
    "also an output": lambda: chain(product(), outputs="yw", w=W),
    "If": branches,
    "Loop": lambda: loop(False),
    "carried by a Loop": lambda: loop(True),
    "Scan": scan,
    "function": function,
    "float16 Gemm": lambda: one("Gemm", *half(X, W, normal(96))),
    "float16 Conv": lambda: one("Conv", *half(normal(1, 32, 6), normal(48, 32, 3), normal(48))),
    "float16 Gather": lambda: chain(node("Gather", ["w", "x"], ["y"]), x=IDS, w=W.astype(np.float16)),
}
# With the least SNR. A step of 1/127 of a 4-sigma peak leaves 41 dB, and of 1/7 leaves 16; each further rounding
# in a row takes up to 3 more.
OPTIONS = {
    "hybrid": ({}, 33),
    "per tensor": ({"granularity": "tensor"}, 32),
    "weight-only": ({"scheme": "weight-only"}, 36),
    "float16": ({"scheme": "float16"}, 65),
    "4 bits": ({"bits": 4}, 13),
    "4 bits per tensor": ({"bits": 4, "granularity": "tensor", "scheme": "weight-only"}, 12),
    "4 bits in blocks": ({"bits": 4, "granularity": "block"}, 13),
    "8 bits in blocks": ({"granularity": "block"}, 33),
    "int8": ({"scheme": "int8"}, 30),
}
built = functools.cache(lambda form: FORMS[form]())

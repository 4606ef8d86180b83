#!/usr/bin/env -S uv run --script
# /// script
# requires-python = ">=3.11"
# dependencies = ["ai-edge-litert==2.3.0", "flatbuffers", "numpy"]
# ///
"""Build models with random weights, for speed and memory only: synthetic_models.py OUT_DIR [NAME...]

wide     16 layers of 4096 x 4096: 1 GiB
huge     48 such layers: 3 GiB, past the flatbuffer's own limit
deep     1,000 layers of 64 x 64, each FULLY_CONNECTED + ADD + TANH: 3,000 operators
deep10   ten times as deep

Weights follow the flatbuffer (Buffer.offset and size) in wide and huge, and lie inside it otherwise.
"""

import sys
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as fb

SHAPES = {"wide": (16, 4096), "huge": (48, 4096), "deep": (1000, 64), "deep10": (10000, 64)}
HEADER_BYTES = 1 << 16


def weights(layer, width):
    values = np.random.default_rng(layer).standard_normal((width, width), np.float32) * np.float32(0.3 * width**-0.5)
    return values.view(np.uint8).ravel()


def build(path, layers, width):
    outside = width > 64
    graph = fb.SubGraphT(tensors=[], operators=[], name="main")
    codes = [fb.BuiltinOperator.FULLY_CONNECTED, fb.BuiltinOperator.ADD, fb.BuiltinOperator.TANH]
    model = fb.ModelT(3, [fb.OperatorCodeT(c, builtinCode=c) for c in codes], [graph], buffers=[fb.BufferT()])

    def tensor(name, shape, buffer=None):
        if buffer:
            model.buffers.append(buffer)
        graph.tensors.append(fb.TensorT(shape, name=name, buffer=len(model.buffers) - 1 if buffer else 0))
        return len(graph.tensors) - 1

    def operator(code, name, inputs, kind=0, options=None):
        output = tensor(name, [1, width])
        graph.operators.append(fb.OperatorT(code, inputs, [output], kind, options))
        return output

    x = tensor("x", [1, width])
    graph.inputs = [x]
    size = 4 * width * width
    for i in range(layers):
        data = fb.BufferT(offset=HEADER_BYTES + i * size, size=size) if outside else fb.BufferT(weights(i, width))
        w = tensor(f"layer{i}/weights", [width, width], data)
        y = operator(
            0, f"layer{i}/dense", [x, w, -1], fb.BuiltinOptions.FullyConnectedOptions, fb.FullyConnectedOptionsT()
        )
        y = operator(1, f"layer{i}/add", [x, y], fb.BuiltinOptions.AddOptions, fb.AddOptionsT())
        x = operator(2, f"layer{i}/tanh", [y])
    graph.outputs = [x]
    model.signatureDefs = [fb.SignatureDefT([fb.TensorMapT("x", 0)], [fb.TensorMapT("y", x)], "serving_default")]
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), b"TFL3")
    with path.open("wb") as file:
        file.write(bytes(builder.Output()).ljust(HEADER_BYTES, b"\0"))
        for i in range(layers if outside else 0):
            file.write(weights(i, width))


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or SHAPES:
        build(out / f"{name}.tflite", *SHAPES[name])

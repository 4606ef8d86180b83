"""The same noise in every run, so that two forms of a model that draws random numbers can be compared."""

import zlib

import numpy as np

from quantizer.formats.onnx.file.protos import Type
from quantizer.formats.onnx.graph import ModelGraph, Node
from quantizer.formats.onnx.passes.draft import Draft

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_PERIOD = 65521  # a prime, so that it lines up with no axis
_DYNAMIC_SLICE_SINCE = 10
_CAST_LIKE_SINCE = 15


def with_fixed_noise(model: ModelGraph) -> ModelGraph:
    """A `seed` attribute would not do: the generator moves on with each run."""
    nodes = [node for node in model.nodes if node.operator in _RANDOM and node.outputs]
    if not nodes or model.opset < _DYNAMIC_SLICE_SINCE:
        return model
    draft = Draft(model)
    for node in nodes:
        _read_from_table(draft, node)
    return ModelGraph(draft.finish())


def _read_from_table(draft: Draft, node: Node) -> None:
    generator = np.random.default_rng(zlib.crc32(node.outputs[0].label.encode()))
    if "Normal" in node.operator:
        table = generator.normal(node.attribute("mean", 0.0), abs(node.attribute("scale", 1.0)), _PERIOD)
    else:
        low, high = node.attribute("low", 0.0), node.attribute("high", 1.0)
        table = low + (high - low) * generator.random(_PERIOD)
    edit, integers = draft.edit(node), draft.integers
    add = edit.before.add
    if node.reads:
        shape, size = add("Shape", node.reads[0].name), edit.before.reshape(add("Size", node.reads[0].name), [1])
    else:
        shape, size = integers(node.attribute("shape", ())), integers([int(np.prod(node.attribute("shape", ())))])
    repeats = add("Add", add("Div", size, integers([_PERIOD])), integers([1]))
    noise = add("Tile", draft.constant(table.astype(np.float32)), repeats)
    noise = add("Reshape", add("Slice", noise, integers([0]), size), shape)
    if node.reads and not node.attribute("dtype") and draft.model.opset >= _CAST_LIKE_SINCE:
        edit.become("CastLike", noise, node.reads[0].name)
    else:
        edit.become("Cast", noise, to=node.attribute("dtype", int(Type.FLOAT)))

"""A model with some of its tensors as further outputs.

A tensor inside an If, a Loop or a Scan may be computed any number of times, in any shapes. It is handed outwards as a
log of two vectors: all its values, and each time's rank and shape.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from onnx.helper import make_node, make_tensor, make_tensor_value_info

from quantizer.formats.onnx.file.protos import DTYPES, Type, pb
from quantizer.formats.onnx.file.stored import Stored
from quantizer.formats.onnx.graph import ADDED, Graph, ModelGraph, Node
from quantizer.formats.onnx.inference import with_inferred_types
from quantizer.numerics import Array

_SCAN_SINCE = 9  # the opset; the first Scan had a batch axis


class _Vector(NamedTuple):
    name: str
    type: int


def tapped(model: ModelGraph, labels: Collection[str], stacks: bool) -> tuple[Stored, dict[str, list[str]]]:
    """Return the model, and for each label that can be tapped the outputs that `turns` reads.

    With `stacks`, a Loop stacks its turns, which takes linear time but fails if their sizes differ.
    """
    if not labels:
        return model.stored, {}
    proto = pb.ModelProto()
    proto.CopyFrom(model.stored.proto)
    copy = ModelGraph(replace(model.stored, proto=proto))
    inside = any(value.graph.owner and label in labels for label, value in copy.values.items())
    typed = ModelGraph(with_inferred_types(model.stored)).graphs if inside else copy.graphs
    has_scan = any(not each.domain and each.version >= _SCAN_SINCE for each in proto.opset_import)
    editor, logs = _Editor(copy), defaultdict[Graph, dict[str, list[_Vector]]](dict)
    for graph, twin in reversed(list(zip(copy.graphs, typed, strict=True))):  # the innermost first
        owner = graph.owner
        if owner and (owner.operator in ("If", "Loop") or (owner.operator == "Scan" and has_scan)):
            infos = (*twin.proto.input, *twin.proto.value_info, *twin.proto.output)
            types = {info.name: info.type.tensor_type.elem_type for info in infos}
            for name, value in graph.values.items():
                if value.label in labels and types.get(name) in DTYPES:
                    logs[graph][value.label] = editor.log(graph, name, types[name])
            is_stacked = stacks or owner.operator == "Scan"
            hand_out = editor.out_of_if if owner.operator == "If" else editor.stacked if is_stacked else editor.carried
            for label, log in logs[graph].items():
                logs[owner.graph][label] = [_Vector(hand_out(owner, graph, each), each.type) for each in log]
    exposed = {label: [each.name for each in log] for label, log in logs[copy.main].items()}
    exposed |= {value.label: [name] for name, value in copy.main.values.items() if value.label in labels}
    for name in sorted({name for names in exposed.values() for name in names} - {x.name for x in copy.main.outputs}):
        proto.graph.output.add(name=name)
    return copy.stored, exposed


def turns(outputs: Sequence[Array]) -> Iterator[Array]:
    """Yield a tapped tensor's value for each time that it was computed."""
    if len(outputs) == 1:
        yield outputs[0]
        return
    values, numbers, start = outputs[0], iter(outputs[1].tolist()), 0
    for rank in numbers:
        shape = list(itertools.islice(numbers, rank))
        yield values[start : (start := start + math.prod(shape))].reshape(shape)


class _Editor:
    """Adds nodes under fresh names. Each way out of a subgraph returns the vector's name in the graph around it."""

    def __init__(self, model: ModelGraph) -> None:
        self._names = (name for number in itertools.count() if (name := f"{ADDED}tap{number}") not in model.values)

    def log(self, graph: Graph, name: str, kind: int) -> list[_Vector]:
        shape = self._node(graph, "Shape", name)
        sizes = self._node(graph, "Concat", self._node(graph, "Shape", shape), shape, axis=0)
        return [_Vector(self._flat(graph, name), kind), _Vector(sizes, Type.INT64)]

    def out_of_if(self, owner: Node, graph: Graph, vector: _Vector) -> str:
        for branch in owner.graphs:
            result = vector.name if branch is graph else self._constant(branch, vector.type, [])
            branch.proto.output.append(make_tensor_value_info(result, vector.type, None))
        owner.proto.output.append(outer := next(self._names))
        return outer

    def stacked(self, owner: Node, graph: Graph, vector: _Vector) -> str:
        graph.proto.output.append(make_tensor_value_info(vector.name, vector.type, None))
        owner.proto.output.append(outer := next(self._names))
        for attribute in owner.proto.attribute:
            if attribute.name in ("scan_output_axes", "scan_output_directions"):
                attribute.ints.append(0)
        return self._flat(owner.graph, outer)

    def carried(self, owner: Node, graph: Graph, vector: _Vector) -> str:
        """It becomes the first of the values that one turn passes to the next, whose shapes are free to change."""
        previous, outer = itertools.islice(self._names, 2)
        owner.proto.input.extend([""] * (2 - len(owner.proto.input)))
        owner.proto.input.insert(2, self._constant(owner.graph, vector.type, []))
        owner.proto.output.insert(0, outer)
        joined = self._node(graph, "Concat", previous, vector.name, axis=0)
        graph.proto.input.insert(2, make_tensor_value_info(previous, vector.type, None))
        graph.proto.output.insert(1, make_tensor_value_info(joined, vector.type, None))
        return outer

    def _flat(self, graph: Graph, name: str) -> str:
        return self._node(graph, "Reshape", name, self._constant(graph, Type.INT64, [-1]))

    def _constant(self, graph: Graph, kind: int, values: list[int]) -> str:
        name = next(self._names)
        graph.proto.node.insert(
            0, make_node("Constant", [], [name], value=make_tensor("", kind, [len(values)], values))
        )
        return name

    def _node(self, graph: Graph, operator: str, *inputs: str, **attributes: Any) -> str:
        graph.proto.node.append(make_node(operator, inputs, [name := next(self._names)], **attributes))
        return name

"""A model with some of its tensors as further outputs."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator

from onnx.helper import make_node, make_tensor_value_info

from quantizer.formats.onnx.file.protos import DTYPES, pb
from quantizer.formats.onnx.file.stored import Stored
from quantizer.formats.onnx.graph import ADDED, Graph, ModelGraph, Node
from quantizer.formats.onnx.inference import with_inferred_types

_Tap = tuple[str, str, int]  # a label, the name that holds its value in some graph, and its type


def tapped(model: ModelGraph, labels: Collection[str]) -> tuple[Stored, dict[str, str]]:
    """Also the output that holds each label that can be tapped.

    A tensor inside an If or a Loop is handed outwards: as last computed, or empty if it never was.
    """
    if not labels:
        return model.stored, {}
    proto = pb.ModelProto()
    proto.CopyFrom(model.stored.proto)
    copy = ModelGraph(Stored(proto, model.stored.blobs))
    inside = any(value.graph.owner and label in labels for label, value in copy.values.items())
    typed = ModelGraph(with_inferred_types(model.stored)).graphs if inside else copy.graphs
    names = (name for number in itertools.count() if (name := f"{ADDED}tap{number}") not in copy.values)
    taps: dict[Graph, list[_Tap]] = defaultdict(list)
    for graph, twin in reversed(list(zip(copy.graphs, typed, strict=True))):  # the innermost first
        infos = (*twin.proto.input, *twin.proto.value_info, *twin.proto.output)
        types = {info.name: info.type.tensor_type.elem_type for info in infos}
        taps[graph] += [(v.label, name, types.get(name, 0)) for name, v in graph.values.items() if v.label in labels]
        owner = graph.owner
        if owner and owner.operator in ("If", "Loop"):
            hand_out = _out_of_if if owner.operator == "If" else _out_of_loop
            known = [tap for tap in taps[graph] if tap[2] in DTYPES]
            taps[owner.graph] += [
                (label, hand_out(owner, graph, name, kind, names), kind) for label, name, kind in known
            ]
    exposed = {label: name for label, name, _ in taps[copy.main]}
    for name in sorted(set(exposed.values()) - {value.name for value in copy.main.outputs}):
        proto.graph.output.add(name=name)
    return copy.stored, exposed


def _out_of_if(owner: Node, graph: Graph, name: str, kind: int, names: Iterator[str]) -> str:
    for branch in owner.graphs:
        result = next(names)
        branch.proto.node.append(make_node("Identity", [name], [result]) if branch is graph else _nothing(result, kind))
        branch.proto.output.append(make_tensor_value_info(result, kind, None))
    owner.proto.output.append(outer := next(names))
    return outer


def _out_of_loop(owner: Node, graph: Graph, name: str, kind: int, names: Iterator[str]) -> str:
    """As the first of the values that one iteration passes to the next, whose shapes are free to change."""
    start, previous, result, outer = itertools.islice(names, 4)
    owner.graph.proto.node.insert(0, _nothing(start, kind))
    owner.proto.input.extend([""] * (2 - len(owner.proto.input)))
    owner.proto.input.insert(2, start)
    owner.proto.output.insert(0, outer)
    graph.proto.node.append(make_node("Identity", [name], [result]))
    graph.proto.input.insert(2, make_tensor_value_info(previous, kind, None))
    graph.proto.output.insert(1, make_tensor_value_info(result, kind, None))
    return outer


def _nothing(name: str, kind: int) -> pb.NodeProto:
    return make_node("Constant", [], [name], value=pb.TensorProto(data_type=kind, dims=[0]))

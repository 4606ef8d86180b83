"""A part of a model as a model of its own."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from quantizer.formats.onnx.file.protos import TYPES, Type, all_nodes, pb
from quantizer.formats.onnx.file.stored import Stored
from quantizer.formats.onnx.file.wire import copied_without
from quantizer.formats.onnx.graph import ModelGraph, Node, Value
from quantizer.numerics import Array


@dataclass(frozen=True)
class Excerpt:
    nodes: set[Node]
    tensors: list[pb.TensorProto]
    fed: list[Value]
    wanted: Sequence[Value]

    def stored(self, model: ModelGraph, examples: Mapping[Value, Array]) -> Stored:
        """Return the excerpt as a model, whose inputs have the types of the examples and any shapes."""
        proto: pb.ModelProto = copied_without(model.stored.proto, "graph", "metadata_props")
        proto.ir_version = max(proto.ir_version, 4)
        graph = proto.graph
        graph.name = "excerpt"
        graph.node.extend(node.proto for node in sorted(self.nodes, key=model.positions.__getitem__))
        graph.initializer.extend(self.tensors)
        sizes = self._sizes()
        for value in self.fed:
            declared, example = graph.input.add(name=value.name).type.tensor_type, examples[value]
            declared.elem_type = TYPES.get(example.dtype, Type.STRING)
            if value in sizes and example.ndim == 1:
                declared.shape.dim.add(dim_value=len(example))
        for value in self.wanted:
            graph.output.add(name=value.name)
        return replace(model.stored, proto=proto, data_files=())

    def with_labels_kept(self, stored: Stored) -> Stored:
        """Rename the tensors that share a name with one of another branch, so that the excerpt labels them alike."""
        values = (value for node in self.nodes for value in (*node.reads, *node.outputs))
        if names := {value.name: value.port for value in values if value.name != value.port}:
            graph = stored.proto.graph
            for each in (*graph.input, *graph.initializer, *graph.output):
                each.name = names.get(each.name, each.name)
            for node in all_nodes(graph.node):
                for ends in (node.input, node.output):
                    ends[:] = [names.get(name, name) for name in ends]
        return stored

    def _sizes(self) -> set[Value]:
        """Return what a Resize's sizes are joined from. ONNX Runtime refuses them unless it knows their lengths."""
        found = [node.inputs[3] for node in self.nodes if node.operator == "Resize" and node.inputs[3:]]
        for value in found:
            if value and value.producer in self.nodes and value.producer.operator in ("Concat", "Cast"):
                found += value.producer.reads
        return set(filter(None, found))


def find_excerpt(given: Container[Value], wanted: Sequence[Value]) -> Excerpt | None:
    """Return the nodes between what is given and what is wanted, or None if that depends on anything else."""
    nodes, fed, tensors, seen = set[Node](), [], [], set(wanted)
    for value in (pending := list(wanted)):
        if value in given:
            fed.append(value)
        elif value.producer:
            nodes.add(value.producer)
            pending += (fresh := [each for each in dict.fromkeys(value.producer.reads) if each not in seen])
            seen.update(fresh)
        elif value.tensor is not None:
            tensors.append(value.tensor)
        else:
            return None
    # A node that has to run for another of its outputs gives this one too.
    return Excerpt(nodes, tensors, [value for value in fed if value.producer not in nodes], wanted)

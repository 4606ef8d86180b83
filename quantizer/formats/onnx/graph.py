"""A model's graphs as objects: each name resolved in its scope to a value that knows its producer and readers."""

import heapq
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from quantizer.formats.onnx.file.protos import Damaged, attribute, opset_of, pb, subgraphs
from quantizer.formats.onnx.file.stored import Stored
from tflite_schema.graph import UniqueNames, printable

#: Starts the name of each node and tensor that a rewrite adds. It tells a layer from the scaffolding around it.
ADDED = "qm__"


@dataclass(slots=True, eq=False)
class Value:
    name: str
    graph: "Graph" = field(repr=False)
    label: str = ""
    port: str = ""  # its label without the model's namespace
    tensor: pb.TensorProto | None = field(default=None, repr=False)  # of an initializer or a Constant node
    producer: "Node | None" = field(default=None, repr=False)
    consumers: "list[Node]" = field(default_factory=list, repr=False)  # in any graph, once for each reading
    is_input: bool = False
    is_output: bool = False

    @property
    def only_reader(self) -> "Node | None":
        return self.consumers[0] if len(self.consumers) == 1 and not self.is_output else None

    def comes_from(self, operator: str) -> bool:
        return self.producer is not None and self.producer.operator == operator


@dataclass(slots=True, eq=False)
class Node:
    proto: pb.NodeProto = field(repr=False)
    graph: "Graph" = field(repr=False)
    operator: str  # led by its domain, unless that is the standard one
    inputs: list[Value | None] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)  # without those that are left out
    graphs: "list[Graph]" = field(default_factory=list)
    reads: list[Value] = field(default_factory=list)  # its inputs, and what its subgraphs take from outside

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.proto, name, default)


@dataclass(slots=True, eq=False)
class Graph:
    proto: pb.GraphProto = field(repr=False)
    owner: Node | None = field(repr=False)
    values: dict[str, Value] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)  # in an order that runs
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        """Yield every node, with those of a subgraph just before the node that owns it."""
        for node in self.nodes:
            for graph in node.graphs:
                yield from graph.walk()
            yield node


class ModelGraph:
    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.opset = opset_of(stored.proto)
        self.graphs: list[Graph] = []
        self.main = self._read(stored.proto.graph, None, ChainMap())
        self.nodes = list(self.main.walk())
        labels = UniqueNames()  # sibling subgraphs may repeat a name
        self.values: dict[str, Value] = {}
        for graph in self.graphs:
            for value in graph.values.values():
                value.port = labels.claim(printable(value.name))
                value.label = stored.qualified(value.port)
                self.values[value.label] = value

    @cached_property
    def positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    def _read(self, proto: pb.GraphProto, owner: Node | None, outer: ChainMap[str, Value]) -> Graph:
        graph = Graph(proto, owner)
        self.graphs.append(graph)
        _define_values(graph)
        scope = outer.new_child(graph.values)
        pending = []
        for node in graph.nodes:
            node.inputs = [_find(name, graph, scope) if name else None for name in node.proto.input]
            node.reads = [value for value in node.inputs if value]
            for value in node.reads:
                value.consumers.append(node)
            pending += [(node, body) for body in subgraphs(node.proto)]
        for node, body in pending:
            inner = self._read(body, node, scope)
            node.graphs.append(inner)
            taken = [*(value for each in inner.nodes for value in each.reads), *inner.outputs]
            node.reads += dict.fromkeys(value for value in taken if value.graph is not inner)
        graph.outputs = [_find(info.name, graph, scope) for info in proto.output]
        for value in graph.outputs:
            value.is_output = True
        graph.nodes = _in_order(graph)
        return graph


def _define_values(graph: Graph) -> None:
    def define(name: str) -> Value:
        if _text(name) in graph.values:
            raise Damaged(f"it defines the tensor '{printable(name)}' twice")
        graph.values[name] = Value(name, graph)
        return graph.values[name]

    for tensor in graph.proto.initializer:
        define(tensor.name).tensor = tensor
    for sparse in graph.proto.sparse_initializer:
        define(sparse.values.name)
    for info in graph.proto.input:
        graph.inputs.append(graph.values.get(info.name) or define(info.name))
        graph.inputs[-1].is_input = True
    for proto in graph.proto.node:
        domain, _ = _text(proto.domain), _text(proto.name)
        operator = _text(proto.op_type) if domain in ("", "ai.onnx") else f"{domain}.{_text(proto.op_type)}"
        node = Node(proto, graph, operator, outputs=[define(name) for name in proto.output if name])
        graph.nodes.append(node)
        for value in node.outputs:
            value.producer = node
            if operator == "Constant" and proto.attribute and proto.attribute[0].HasField("t"):
                value.tensor = proto.attribute[0].t


def _text(name: str | bytes) -> str:
    if isinstance(name, bytes):  # protobuf gives bytes for a string that is not UTF-8
        raise Damaged(f"it is damaged: the name {name[:60]!r} is not UTF-8")
    return name


def _find(name: str, graph: Graph, scope: ChainMap[str, Value]) -> Value:
    value = graph.values.get(name) or scope.get(name)
    if value is None:
        raise Damaged(f"it reads the tensor '{printable(_text(name))}', which nothing defines")
    return value


def _in_order(graph: Graph) -> list[Node]:
    """Return the nodes in an order that runs, the file's if possible.

    ONNX Runtime accepts any, so some tools do not sort.
    """
    positions = {node: position for position, node in enumerate(graph.nodes)}
    followers, waiting = defaultdict(list), [0] * len(positions)
    for node, position in positions.items():
        for value in node.reads:
            if value.producer in positions:
                followers[value.producer].append(position)
                waiting[position] += 1
    ready, ordered = [position for position, count in enumerate(waiting) if not count], []
    while ready:
        ordered.append(graph.nodes[heapq.heappop(ready)])
        for position in followers[ordered[-1]]:
            waiting[position] -= 1
            if not waiting[position]:
                heapq.heappush(ready, position)
    if len(ordered) < len(positions):
        raise Damaged("its graph has a cycle")
    return ordered

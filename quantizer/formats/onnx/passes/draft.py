"""Edits to a model, gathered and then written out as another."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantizer.formats.onnx.file.protos import MICROSOFT, TYPES, Type, pb, set_attributes, subgraphs
from quantizer.formats.onnx.file.stored import BLOB_BYTES, Blob, Stored, refer
from quantizer.formats.onnx.file.wire import copied_without
from quantizer.formats.onnx.graph import ADDED, Graph, ModelGraph, Node, Value
from quantizer.numerics import Array

#: Before this IR version, every initializer had to be an input as well.
_FREE_INITIALIZERS_SINCE = 4


class Steps:
    """A run of added nodes."""

    def __init__(self, draft: "Draft") -> None:
        self.draft = draft
        self.nodes: list[pb.NodeProto] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        name = self.draft.new_name()
        self.nodes.append(pb.NodeProto(name=name, op_type=operator, input=inputs, output=[name]))
        set_attributes(self.nodes[-1], **attributes)
        return name

    def cast(self, name: str, have: int, want: int) -> str:
        return name if have == want else self.add("Cast", name, to=want)

    def transpose(self, name: str, order: Sequence[int]) -> str:
        return name if list(order) == sorted(order) else self.add("Transpose", name, perm=order)

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        return self.add("Reshape", name, self.draft.integers(shape))


@dataclass(slots=True)
class Edit:
    """What takes a node's place. `core` starts as a copy of it."""

    before: Steps
    core: pb.NodeProto
    after: Steps
    is_removed: bool = False
    result: str = ""  # the name of its first output, if that is no longer the node's

    def become(self, operator: str, *inputs: str, domain: str = "", **attributes: Any) -> None:
        """Change the node, which keeps its name and outputs."""
        self.core.op_type = operator
        self.core.input[:] = inputs
        self.core.ClearField("attribute")
        set_attributes(self.core, **attributes)
        if domain:
            self.core.domain = domain

    def divert(self) -> str:
        """Give the node's result a new name, for `after` to work on. Its last step takes the old one."""
        self.core.output[0] = self.before.draft.new_name()
        return str(self.core.output[0])

    def nodes(self, node: Node) -> list[pb.NodeProto]:
        if self.is_removed:
            return []
        (self.after.nodes or [self.core])[-1].output[0] = self.result or node.proto.output[0]
        return [*self.before.nodes, self.core, *self.after.nodes]


class Draft:
    def __init__(self, model: ModelGraph) -> None:
        self.model = model
        self._prologues: dict[Graph, Steps] = defaultdict(lambda: Steps(self))
        #: Runs first, in the main graph, so that every subgraph sees it and the runtime folds it when it loads.
        self.shared = self._prologues[model.main]
        self.dropped: set[Value] = set()
        #: What passes computed for one layer and the next may read too, by the tensor and what was done to it.
        self.derived: dict[tuple[Graph, str, object], str] = {}
        self._edits: dict[Node, Edit] = {}
        self._blobs = list(model.stored.blobs)
        self._initializers: dict[Graph, list[pb.TensorProto]] = defaultdict(list)
        self._small: dict[object, str] = {}
        taken = {value.name for value in model.values.values()} | {node.proto.name for node in model.nodes}
        self._names = (name for number in itertools.count() if (name := f"{ADDED}{number}") not in taken)

    def new_name(self) -> str:
        return next(self._names)

    def edit(self, node: Node) -> Edit:
        if node not in self._edits:
            core = pb.NodeProto()
            core.CopyFrom(node.proto)
            self._edits[node] = Edit(Steps(self), core, Steps(self))
        return self._edits[node]

    def store(self, blob: Blob, kind: int, shape: Sequence[int]) -> str:
        tensor = pb.TensorProto(name=self.new_name(), data_type=kind, dims=shape)
        self._initializers[self.model.main].append(refer(tensor, blob, self._blobs))
        return tensor.name

    def define(self, value: Value, values: Array, kind: int = 0, shape: Sequence[int] = ()) -> None:
        """Store other values under a constant's name, and drop whatever computed it.

        Packed codes need their `kind` and `shape`.
        """
        tensor = pb.TensorProto(name=value.name, data_type=kind or TYPES[values.dtype], dims=shape or values.shape)
        self._initializers[value.graph].append(refer(tensor, Blob.of(values), self._blobs))
        self.dropped.add(value)
        if maker := value.producer:
            edit, position = self.edit(maker), list(maker.proto.output).index(value.name)
            edit.core.output[position] = self.new_name()
            edit.result = edit.core.output[0]
            self.release(self._remove_if_unused(maker))

    def _remove_if_unused(self, node: Node) -> list[Value]:
        """Remove a node whose results nothing reads, and return what it read."""
        if any(value not in self.dropped and self._is_read(value) for value in node.outputs):
            return []
        self.edit(node).is_removed = True
        self.dropped.update(node.outputs)
        return node.reads

    def constant(self, values: Array | np.generic) -> str:
        """Return the name of a constant with these values, which is stored once however often it is asked for."""
        array = np.asarray(values)
        key = (array.dtype, array.shape, array.tobytes()) if array.nbytes <= 16 * BLOB_BYTES else object()
        if key not in self._small:
            self._small[key] = self.store(Blob.of(array), TYPES[array.dtype], array.shape)
        return self._small[key]

    def integers(self, numbers: Sequence[int]) -> str:
        return self.constant(np.array(numbers, np.int64))

    def floats(self, values: Array, kind: int = Type.FLOAT) -> str:
        """Store a float constant, in half precision where that loses nothing and saves more than the Cast takes."""
        with np.errstate(all="ignore"):
            half = values.astype(np.float16)
        if kind == Type.FLOAT16 or (values.size > 32 and np.array_equal(half, values)):
            return self.shared.cast(self.constant(half), Type.FLOAT16, kind)
        return self.shared.cast(self.constant(values.astype(np.float32)), Type.FLOAT, kind)

    def release(self, values: Iterable[Value]) -> None:
        """Drop those of these constants that nothing reads any more, and whatever computed them."""
        pending = list(dict.fromkeys(values))
        while pending:
            value = pending.pop()
            if value in self.dropped or self._is_read(value):
                continue
            if value.producer:
                pending += self._remove_if_unused(value.producer)
            elif value.tensor is not None:
                self.dropped.add(value)

    def _is_read(self, value: Value) -> bool:
        for reader in value.consumers:
            edit = self._edits.get(reader)
            if edit is None or any(value.name in node.input for node in edit.nodes(reader)):
                return True
        return value.is_output

    def redefine(self, value: Value, name: str) -> None:
        """Make a constant that is still read a copy of a shared one."""
        if value.producer:
            self.edit(value.producer).become("Identity", name)
            self.release(value.producer.reads)
        else:
            self.dropped.add(value)
            prologue = self._prologues[value.graph]
            prologue.add("Identity", name)
            prologue.nodes[-1].output[0] = value.name

    def finish(self) -> Stored:
        original = self.model.stored
        proto: pb.ModelProto = copied_without(original.proto, "graph")
        self._write(self.model.main, proto.graph)
        proto.ir_version = max(proto.ir_version, _FREE_INITIALIZERS_SINCE)
        domains = {entry.domain for entry in proto.opset_import}
        if MICROSOFT not in domains and any(edit.core.domain == MICROSOFT for edit in self._edits.values()):
            proto.opset_import.add(domain=MICROSOFT, version=1)
        return replace(original, proto=proto, blobs=self._blobs)

    def _write(self, graph: Graph, into: pb.GraphProto) -> None:
        source = graph.proto
        gone = {name for name, value in graph.values.items() if value in self.dropped}
        into.CopyFrom(copied_without(source, "node", "initializer", "input", "value_info"))
        into.initializer.extend(tensor for tensor in source.initializer if tensor.name not in gone)
        into.initializer.extend(self._initializers[graph])
        into.value_info.extend(info for info in source.value_info if info.name not in gone)
        # Left as inputs in a later version, they would turn into defaults, which the runtime does not optimize.
        listed_by_rule = graph.owner is None and self.model.stored.proto.ir_version < _FREE_INITIALIZERS_SINCE
        for info, value in zip(source.input, graph.inputs, strict=True):
            if value not in self.dropped and not (listed_by_rule and value.tensor is not None):
                into.input.append(info)
        into.node.extend(self._prologues[graph].nodes)
        for node in graph.nodes:
            into.node.extend(self._edits[node].nodes(node) if node in self._edits else [node.proto])
            for inner, body in zip(node.graphs, subgraphs(into.node[-1]) if node.graphs else (), strict=True):
                self._write(inner, body)

    @property
    def warnings(self) -> list[str]:
        inputs = [value for value in self.model.main.inputs if value in self.dropped]
        if not inputs or self.model.stored.proto.ir_version < _FREE_INITIALIZERS_SINCE:
            return []
        return [
            f"{len(inputs)} weight(s), such as {inputs[0].label}, were also inputs that a caller could override; "
            "they are now constants. Use --skip for a layer whose weights you feed"
        ]

"""A copy of a model while passes change it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from quantizer.formats.tflite.constants import Constant
from quantizer.numerics import Array
from quantizer.targets.tflite import versions
from tflite_schema.graph import Model, Operator, Subgraph, Tensor

Part = TypeVar("Part", Subgraph, Operator, Tensor)
_OFFLINE_PLAN = "OfflineMemoryAllocation"


class Draft:
    """A copy of a model in which passes queue what they add. `finish` places that, and removes what is left unread.

    Arguments are parts of the copy, which `twin` finds for parts of the original.
    """

    def __init__(self, original: Model, constants: Mapping[Tensor, Constant]) -> None:
        self.constants = constants  # the original's
        self.model, self._twins = original.copy()
        self.warnings: list[str] = []
        self._original = original
        self._before: dict[Operator | Subgraph, list[Operator]] = defaultdict(list)
        self._after: dict[Operator, list[Operator]] = defaultdict(list)
        self._successors: dict[Tensor, list[Tensor]] = defaultdict(list)
        self._shared: dict[object, Tensor] = {}
        #: What passes computed for one layer and the next may read too, by the tensor and what was done to it.
        self.derived: dict[tuple[Tensor, object], Tensor] = {}
        self._removed: set[Operator] = set()
        self._names = 0

    def twin(self, original: Part) -> Part:
        twin: Part = self._twins[original]
        return twin

    def name(self, kind: str) -> str:
        """Return a short name for a new tensor, since names are stored in the file."""
        self._names += 1
        return f"{kind}:{self._names}"

    def like(self, graph: Subgraph, pattern: Tensor, kind: str) -> Tensor:
        """Add a float tensor with the shape of `pattern` to the twin of a subgraph of the original."""
        return self.twin(graph).add(Tensor(self.name(kind), pattern.shape, shape_signature=pattern.shape_signature))

    def constant(self, graph: Subgraph, kind: str, values: Array) -> Tensor:
        return self.twin(graph).add(Tensor.constant(self.name(kind), values))

    def shared_constant(self, graph: Subgraph, kind: str, values: Array) -> Tensor:
        """Return a small constant that no one changes afterwards, so that equal ones are one tensor."""
        key = graph, values.dtype.name, values.shape, values.tobytes()
        if key not in self._shared:
            self._shared[key] = self.constant(graph, kind, values)
        return self._shared[key]

    def succeed(self, old: Tensor, new: Tensor) -> Tensor:
        """Add `new` where `old` stands, so that it takes over the index if `old` is no longer read."""
        self._successors[old].append(new)
        return new

    def redirect(self, original: Tensor, new: Tensor) -> None:
        """Make the readers of a tensor of the original read one of the draft."""
        for reader in map(self.twin, original.consumers):
            reader.inputs = [new if each is self.twin(original) else each for each in reader.inputs]

    def store_instead(self, original: Tensor, stored: Tensor) -> None:
        """Replace a computed tensor with a constant, which takes its name if it has none."""
        name, label = (stored.name, "") if stored.name else (original.name, original.label)
        new = Tensor(name, stored.shape, stored.type, stored.data, stored.quantization, label=label)
        self.redirect(original, self.succeed(self.twin(original), new))
        self.twin(original).label = ""

    def put_before(self, anchor: Operator | Subgraph, operator: Operator) -> None:
        """Queue an operator before another, or at the start of a subgraph."""
        self._before[anchor].append(operator)

    def put_after(self, anchor: Operator, operator: Operator) -> None:
        self._after[anchor].append(operator)

    def last_of(self, anchor: Operator) -> Operator:
        """Return the operator, or the last that was put after it."""
        return self._after.get(anchor, [anchor])[-1]

    def remove(self, originals: Iterable[Operator]) -> None:
        self._removed.update(map(self.twin, originals))

    def finish(self) -> Model:
        was_read = {self._twins[tensor] for tensor in _read_tensors(self._original)}
        was_listed = was_read | {self._twins[t] for o in self._original.operators() for t in o.outputs}
        for graph in self.model.subgraphs:
            placed = (x for o in graph.operators for x in (*self._before.get(o, ()), o, *self._after.get(o, ())))
            graph.operators = [x for x in (*self._before.get(graph, ()), *placed) if x not in self._removed]
            graph.tensors = [x for t in graph.tensors for x in (*self._successors.get(t, ()), t)]
            _prune(self.model, graph, was_read, was_listed)
        self._drop_offline_plan()
        versions.state_release(self.model)
        return self.model.link()

    def _drop_offline_plan(self) -> None:
        if _OFFLINE_PLAN in dict(self.model.metadata):
            self.model.metadata = [entry for entry in self.model.metadata if entry[0] != _OFFLINE_PLAN]
            self.warnings.append("the model's offline memory plan no longer fits its tensors, and was removed")


def _ends(model: Model, graph: Subgraph) -> list[Tensor]:
    signatures = (signature for signature in model.signatures if signature.subgraph is graph)
    return [*graph.inputs, *graph.outputs, *(t for s in signatures for _, t in (*s.inputs, *s.outputs))]


def _read_tensors(model: Model) -> list[Tensor]:
    inputs = [t for o in model.operators() for t in (*o.inputs, *o.intermediates) if t is not None]
    return inputs + [tensor for graph in model.subgraphs for tensor in _ends(model, graph)]


def _prune(model: Model, graph: Subgraph, was_read: set[Tensor], was_listed: set[Tensor]) -> None:
    """Remove what the passes left unread. Whatever was already unread in the original stays."""
    read: set[Tensor | None] = set(_ends(model, graph))
    kept = []
    for operator in reversed(graph.operators):
        is_orphan = read.isdisjoint(operator.outputs) and not was_read.isdisjoint(operator.outputs)
        if not is_orphan:
            kept.append(operator)
            read.update(operator.inputs, operator.intermediates, operator.outputs)
    graph.operators = kept[::-1]
    staying = [tensor for tensor in graph.tensors if tensor in read or (tensor.label and tensor not in was_listed)]
    read.update(staying, (x for t in staying if t.blocks for x in (t.blocks.scales, t.blocks.zero_points)))
    graph.tensors = [tensor for tensor in graph.tensors if tensor in read]

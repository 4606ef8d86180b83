"""An ONNX model's graph, as the shared passes read and edit it."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from quantizer.core.errors import ModelError
from quantizer.core.graph import Change, Edited, Edits, Evaluate, Foldable, Preparing, QatCodes, RangeRule
from quantizer.core.layers import Layer
from quantizer.core.plan import UNFUSING
from quantizer.formats.onnx import affine, inference, qat
from quantizer.formats.onnx.computed_weights import computed_operands
from quantizer.formats.onnx.file.protos import Damaged
from quantizer.formats.onnx.file.stored import Stored
from quantizer.formats.onnx.graph import ModelGraph, Value
from quantizer.formats.onnx.layers import Layers
from quantizer.formats.onnx.passes import editor
from quantizer.formats.onnx.passes.float import inlining
from quantizer.formats.onnx.passes.unfusing import unfuse
from quantizer.numerics import Array

if TYPE_CHECKING:
    from quantizer.core.flow import Flow


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise ModelError(f"cannot read {name}: {error}") from error


class OnnxView:
    def __init__(self, stored: Stored, name: str) -> None:
        self.stored, self.name = stored, name
        self.implied_passes = (inlining.NAME,) if stored.proto.functions else ()

    @cached_property
    def graph(self) -> ModelGraph:
        return ModelGraph(inlining.inlined(self.stored) if self.stored.proto.functions else self.stored)

    @cached_property
    def index(self) -> Layers:
        """The graph's constants, and where each of its layers lies."""
        with self.reading():
            return Layers(self.graph)

    @cached_property
    def layers(self) -> list[Layer]:
        return list(self.index.places)

    @cached_property
    def outputs(self) -> set[Value]:
        return {value for value in self.graph.values.values() if value.is_output}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The main graph's shapes by name, with -1 for an unknown length."""
        return inference.shapes(self.graph.stored)

    @property
    def rescaling_record(self) -> bytes:
        return editor.record_of(self.stored)

    def shape(self, value: Value) -> tuple[int, ...]:
        """Return the value's shape, which is empty if its rank is unknown."""
        return self.shapes.get(value.name, ()) if value.graph is self.graph.main else ()

    def rank(self, value: Value) -> int:
        return len(self.shape(value))

    def reading(self) -> AbstractContextManager[None]:
        return reading(self.name)

    def foldable(self, layer: Layer) -> Foldable | None:
        uses = self.index.places[layer].uses
        return affine.foldable(uses[0], self.index, self.shape) if len(uses) == 1 else None

    def computed_operands(self) -> Iterable[tuple[Layer, Value]]:
        return computed_operands(self.index)

    def compute(self, tensors: Iterable[Value], evaluate: Evaluate) -> Iterable[tuple[Value, Array]]:
        return self.index.compute(tensors)

    def qat_codes(self, layer: Layer) -> Iterable[QatCodes]:
        return qat.qat_codes(self.index.places[layer], self.index.constants)

    def range_rule(self, layer: Layer) -> RangeRule | None:
        return qat.range_rule(layer.node, self.index.constants)

    def flow(self) -> "Flow":
        from quantizer.formats.onnx.flow import describe_flow

        return describe_flow(self.index, {name: inference.tried(x) for name, x in self.shapes.items()})

    def edited(self, edits: Edits) -> Edited:
        stored, warnings = editor.apply(self.index, edits, self.rank)
        return Edited(OnnxView(stored, self.name), warnings)

    def run_own_pass(self, name: str, preparing: Preparing) -> Change:
        found = unfuse(self.index, preparing, self.rank) if name == UNFUSING else None
        return found and (Edited(OnnxView(found[0], self.name), ()), found[1])

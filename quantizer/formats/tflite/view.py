"""A .tflite model's graph, as the shared passes read and edit it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from quantizer.core.graph import Change, Edited, Edits, Evaluate, Foldable, Preparing, QatCodes, RangeRule
from quantizer.core.layers import CustomOperator, Layer
from quantizer.formats.tflite import affine, computed_weights, qat
from quantizer.formats.tflite.layers import Layers, reading
from quantizer.formats.tflite.passes import editor
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.prepare import arguments, gelu, pairs, variables
from quantizer.graph.rescaling import RECORD
from quantizer.numerics import Array
from tflite_schema.graph import Model, Tensor

if TYPE_CHECKING:
    from quantizer.core.flow import Flow

_OWN_PASSES = {each.NAME: each.apply for each in (variables, arguments, gelu, pairs)}


class TfliteView(Layers):
    implied_passes = ()

    def __init__(
        self,
        graph: Model,
        name: str,
        declared: Mapping[str, CustomOperator],
        as_model: "Callable[[TfliteView], object]",
    ) -> None:
        """View a graph. `as_model` makes a view into a model that a runtime can load, for computing constants."""
        super().__init__(graph, name, declared)
        self._as_model = as_model

    def of(self, graph: Model, name: str) -> "TfliteView":
        """Return the view of a graph that was made from this one."""
        return TfliteView(graph, name, self.declared, self._as_model)

    @property
    def rescaling_record(self) -> bytes:
        data = dict(self.graph.metadata).get(RECORD)
        return b"" if data is None else data.tobytes()

    def reading(self) -> AbstractContextManager[None]:
        return reading(self.name)

    def foldable(self, layer: Layer) -> Foldable | None:
        return affine.foldable(self.places[layer], self.constants)

    def computed_operands(self) -> Iterable[tuple[Layer, Tensor]]:
        return computed_weights.computed_operands(self)

    def compute(self, tensors: Iterable[Tensor], evaluate: Evaluate) -> Iterable[tuple[Tensor, Array]]:
        return computed_weights.compute(self, tensors, lambda part: evaluate(self._as_model(self.of(part, self.name))))

    def qat_codes(self, layer: Layer) -> Iterable[QatCodes]:
        return qat.qat_codes(layer.node, self)

    def range_rule(self, layer: Layer) -> RangeRule | None:
        return qat.range_rule(layer.node, self.constants)

    def flow(self) -> "Flow":
        from quantizer.formats.tflite.flow import describe_flow

        return describe_flow(self)

    def edited(self, edits: Edits) -> Edited:
        return self._finished(editor.apply(self, edits))

    def run_own_pass(self, name: str, preparing: Preparing) -> Change:
        change = _OWN_PASSES[name](self, preparing) if name in _OWN_PASSES else None
        return (self._finished(change[0]), change[1]) if change else None

    def _finished(self, draft: Draft) -> Edited:
        view = self.of(draft.finish(), self.name)
        view.inherited_names = {draft.twin(layer.node): layer.name for layer in self.layers}
        return Edited(view, draft.warnings)

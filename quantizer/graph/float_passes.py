"""Float passes: changes to a graph that keep its float outputs. Each is one module in a format's `passes/float/`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from quantizer.core.layers import Layer
from quantizer.core.plan import Plan, Step


class FloatPass(Protocol):
    NAME: str

    def apply(self, draft: Any, where: Any, step: Step, /) -> None:
        """Carry out one step on the format's draft. `where` is the place of its layer, or else of every layer."""


class Schedule:
    """A plan's steps. A layer's own are applied as soon as it is quantized, so that what they add stays beside it."""

    def __init__(self, passes: Sequence[FloatPass], plan: Plan, draft: object, sites: Mapping[Layer, object]) -> None:
        self._passes, self._draft, self._sites = {each.NAME: each for each in passes}, draft, sites
        self._pending: dict[Layer | None, list[Step]] = {}
        for step in plan.passes:
            self._pending.setdefault(step.layer, []).append(step)

    def apply(self, layer: Layer | None) -> None:
        for step in self._pending.pop(layer, ()):
            self._passes[step.name].apply(self._draft, self._sites[layer] if layer else self._sites, step)

    def discard(self, layer: Layer) -> None:
        """Drop the steps of a layer that reads what another's steps gave."""
        self._pending.pop(layer, None)

    def apply_rest(self) -> None:
        for layer in list(self._pending):
            self.apply(layer)


#: These name the two passes in every format, and in a .tflite file the constants that they add.
SMOOTHING, ROTATION = "smoothing", "rotation"


def basis_steps(plan: Plan) -> Iterable[Step]:
    """Yield, for each layer whose weights were encoded in another basis, the steps that put its activations in it."""
    for layer, encoding in plan.changed():
        if layer.weights and not encoding.is_full_integer:
            basis = plan.weights[layer.weights[0]].basis
            if basis.factors is not None:
                yield Step(SMOOTHING, layer, basis.factors)
            if basis.group:
                yield Step(ROTATION, layer, basis.group)

"""The size that some options would give, from their plan alone. No weight is encoded and nothing is run."""

from collections.abc import Iterator
from functools import cached_property

from quantizer.core.encoding import UNCHANGED, Choice
from quantizer.core.layers import Layer
from quantizer.core.model import Prepared
from quantizer.formats.opening import target_for
from quantizer.pipeline import planning
from quantizer.pipeline.qat import trained_requests
from quantizer.recipe.rules import Recipe

#: What an integer activation's scale and zero point add, with their tables: about the median of the benchmark models.
_ACTIVATION_BYTES = 110
#: Beyond twice this many groups of layers, the largest so many are planned, and about as many stand for the rest.
_PLANNED_GROUPS = 1000


class Sizes:
    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self._model = prepared, prepared.model
        target = target_for(self._model, {})
        self._requests = planning.requests(self._model, Recipe(), target)
        #: The plan without options.
        self.default = planning.plan(self._model, {x: each.choice for x, each in self._requests.items()}, target)

    def expected(self, recipe: Recipe) -> int:
        """For a recipe without rules."""
        target, encoding = target_for(self._model, recipe.targeting), recipe.settings.encoding()

        def wanted(layer: Layer) -> Choice:
            request = self._requests.get(layer)
            if encoding.is_full_integer or (request and request.is_open):
                asked = planning.Request(planning.open_choice(layer, encoding, target), "auto", True)
                return trained_requests(self._prepared, {layer: asked}, target)[layer].choice
            return request.choice if request else Choice(UNCHANGED)

        size = self._model.size
        for group, count in self._groups:
            for layer, choice in planning.settle(self._model, {x: wanted(x) for x in group}, target).items():
                if layer.weights and choice.encoding != UNCHANGED:
                    size += count * (target.size(layer, choice.encoding) - target.size(layer, UNCHANGED))
                size += count * _ACTIVATION_BYTES * len(layer.outputs) * choice.encoding.is_full_integer
        return size

    @cached_property
    def _groups(self) -> list[tuple[list[Layer], int]]:
        groups = planning.sharing_groups(self._model.layers)
        return list(_sampled(sorted(groups, key=lambda group: (-group[0].elements, group[0].operator))))


def _sampled(groups: list[list[Layer]]) -> Iterator[tuple[list[Layer], int]]:
    """Each with how many of its neighbours in size it stands for."""
    yield from ((group, 1) for group in groups[:_PLANNED_GROUPS])
    step = max(len(groups) // _PLANNED_GROUPS, 2) - 1
    for start in range(_PLANNED_GROUPS, len(groups), step):
        alike = groups[start : start + step]
        yield alike[len(alike) // 2], len(alike)

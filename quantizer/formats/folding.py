"""What both formats need to fold constants: per-channel arithmetic after a layer, and weights that a graph computes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantizer.core.layers import REPORTED_ELEMENTS
from quantizer.core.model import Factors
from quantizer.numerics import Array
from tflite_schema.pages import release

#: Computed weights may have this many times the elements that they are computed from. It is under 2, so that a
#: scaled copy of a table that has to stay is not stored beside it.
MAX_GROWTH = 1.5
#: The operators behind one weight. Weight normalization takes under 10, and spectral normalization about 30.
MAX_OPERATORS = 256


@dataclass(frozen=True, slots=True)
class Affine:
    """`x * scale + shift` in float64. Each is a scalar, or has a value for each channel."""

    scale: Array = field(default_factory=lambda: np.ones(()))
    shift: Array = field(default_factory=lambda: np.zeros(()))

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    def then(self, other: "Affine") -> "Affine":
        return Affine(self.scale * other.scale, self.shift * other.scale + other.shift)

    def may_fold(self, factors: Factors) -> bool:
        if not all((np.abs(part) <= np.finfo(np.float32).max).all() for part in (self.scale, self.shift)):
            return False
        return not self.scales or factors == "any" or (factors == "varying" and self.scale.size > 1)

    def weights(self, values: Array, shape: Sequence[int]) -> Array:
        """`shape` spreads the channels' factors over `values`."""
        scaled: Array = values * (self.scale.reshape(shape) if self.scale.ndim else self.scale).astype(np.float32)
        release(values)
        return scaled

    def bias(self, values: Array | None, channels: int) -> Array:
        shifted = (0 if values is None else values) * self.scale + self.shift + np.zeros(channels)
        return np.asarray(shifted, np.float32)


def arithmetic(operator: str, constant: Array, is_left: bool, channels: int, later_axes: int) -> Affine | None:
    """What "add", "sub", "mul" or "div" does to a tensor that has `later_axes` axes after its channels.

    None unless it treats all of a channel alike. `is_left` says that the constant is the first operand.
    """
    if constant.size != 1 and (constant.size != channels or constant.shape[::-1][later_axes:][:1] != (channels,)):
        return None
    values = constant.astype(np.float64).reshape(-1 if constant.size > 1 else ())
    if operator == "div":
        return None if is_left or not values.all() else Affine(scale=np.asarray(1 / values))
    if operator == "sub":
        return Affine(np.array(-1.0), values) if is_left else Affine(shift=np.asarray(-values))
    return Affine(scale=values) if operator == "mul" else Affine(shift=values)


@dataclass(slots=True)
class Computation:
    """Tensors that come from the same large constants. They are folded together, or the constants would stay."""

    results: list[Any]
    operators: list[Any]  # in an order that runs
    sources: list[Any]
    most_elements: float  # of any tensor on the way
    room: float  # the elements that the results may have together


def computations(
    wanted: Iterable[Any],
    stored_elements: Callable[[Any], float | None],
    can_run: Callable[[Any], bool],
    outputs: Collection[Any],
) -> Iterator[Computation]:
    """How to compute those of the wanted tensors that depend on stored ones alone.

    Tensors have a `producer` and `consumers`, and operators have `inputs`, in either format. `stored_elements` is
    None for a tensor that is not stored.
    """
    found = {x: way for x in wanted if (way := _upstream(x, stored_elements, can_run))}
    sizes = {source: stored_elements(source) or 0 for _, sources in found.values() for source in sources}
    sharers = defaultdict(list)
    for result, (_, sources) in found.items():
        for source in (each for each in sources if sizes[each] >= REPORTED_ELEMENTS):
            sharers[source].append(result)
    seen = set()
    for first in (result for result in found if result not in seen):
        seen.add(first)
        results = [first]
        for result in results:  # the loop appends to this list
            others = dict.fromkeys(x for source in found[result][1] for x in sharers.pop(source, ()) if x not in seen)
            seen.update(others)
            results += others
        operators = dict.fromkeys(operator for result in results for operator in found[result][0])
        sources = list(dict.fromkeys(source for result in results for source in found[result][1]))
        large = {source for source in sources if sizes[source] >= REPORTED_ELEMENTS}
        for operator in operators:
            large.update(() if large.isdisjoint(operator.inputs) else operator.outputs)
        stays = any(x in outputs or not operators.keys() >= set(x.consumers) for x in large.difference(results))
        total = sum(sizes[source] for source in sources)
        most = MAX_GROWTH * total + REPORTED_ELEMENTS
        yield Computation(results, list(operators), sources, most, most - total * stays)


def _upstream(
    result: Any, stored_elements: Callable[[Any], float | None], can_run: Callable[[Any], bool]
) -> tuple[list[Any], list[Any]] | None:
    """The operators and stored tensors behind a tensor."""
    operators, sources, entered = dict[Any, None](), dict[Any, None](), set[Any]()

    def visit(tensor: Any) -> bool:
        maker = tensor.producer
        if stored_elements(tensor) is not None:
            sources[tensor] = None
        elif maker not in operators:
            if maker is None or maker in entered or len(entered) >= MAX_OPERATORS or not can_run(maker):
                return False
            entered.add(maker)
            for each in maker.inputs:
                if each is not None and not visit(each):
                    return False
            operators[maker] = None
        return True

    return (list(operators), list(sources)) if visit(result) and operators else None

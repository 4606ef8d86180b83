"""Stores the weights and biases that a graph computes from other constants, so that they can be quantized."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from quantizer.core.graph import Change, Edits, GraphView, Preparing
from quantizer.core.layers import REPORTED_ELEMENTS
from quantizer.numerics import Array

#: Computed weights may have this many times the elements that they are computed from. It is under 2, so that a
#: scaled copy of a table that has to stay is not stored beside it.
MAX_GROWTH = 1.5
#: The operators behind one weight. Weight normalization takes under 10, and spectral normalization about 30.
MAX_OPERATORS = 256


def store_computed_weights(view: GraphView, preparing: Preparing) -> Change:
    readers, stored = defaultdict(list), []
    for layer, tensor in view.computed_operands():
        readers[tensor].append(layer.name)
    if not readers:
        return None

    def arrays() -> Iterator[Array]:
        for tensor, values in view.compute(readers, preparing.evaluate):
            stored.append(tensor)
            yield values

    if not (results := preparing.set_aside(arrays())):
        return None
    edits = Edits(constants=dict(zip(stored, results, strict=True)))
    return view.edited(edits), [name for tensor in stored for name in readers[tensor]]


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
    """Yield the ways to compute those of the wanted tensors that depend on stored ones alone.

    `stored_elements` gives None for a tensor that is not stored.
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
    """Return the operators and stored tensors behind a tensor."""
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

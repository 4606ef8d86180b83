"""Activation functions of the form `x * gate(x)`, however they are spelt: hard swish, SiLU, Mish and their like.

A factor on a channel passes through `x`, provided that the gate reads a copy without it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer.core.flow import Flow, Operation
from quantizer.numerics import Array, curves

#: Half a step of an int8 tensor that spans the function's swing.
_UNSEEN = 1 / 512
#: The same for a gated value, which spans a few times its swing. SiLU is then flat below -6.3, as its int8 gate is.
_UNSEEN_GATED = 1 / 256


@dataclass(frozen=True, slots=True)
class Gate:
    first: Operation  # the one that reads `x` on the gate's side
    product: Operation  # the same, for a hard swish
    value: str  # the product's input that is `x`, or a multiple of it
    floor: float  # below this, `x` makes no difference

    @property
    def source(self) -> str:
        return self.first.inputs[0]


class FlowReaders:
    def __init__(self, flow: Flow) -> None:
        self.flow, self._readers = flow, defaultdict[str, list[Operation]](list)
        self.producers = {operation.output: operation for operation in flow.operations}
        for operation in flow.operations:
            for label in operation.inputs:
                self._readers[label].append(operation)

    def __getitem__(self, label: str) -> Sequence[Operation]:
        return self._readers.get(label, ())

    def only(self, label: str) -> Operation | None:
        return self[label][0] if len(self[label]) == 1 and label not in self.flow.pinned else None

    def chain(self, first: Operation | None) -> list[Operation]:
        """Return an operation and the functions of one element after it, while nothing else reads in between."""
        found = []
        while first and first.function:
            found.append(first)
            first = self.only(first.output)
        return found


def _composed(chain: Sequence[Operation]) -> curves.Curve:
    def curve(x: Array) -> Array:
        for operation in chain:
            assert operation.function
            x = np.clip(operation.function(x), *operation.clamp)
        return x

    return curve


def _is_multiple(operation: Operation) -> bool:
    return operation.kind == "scales" and operation.function is not None and not np.isfinite(operation.clamp).any()


def find_gates(readers: FlowReaders) -> Iterator[Gate]:
    for first in readers.flow.operations:
        if first.kind == "hard swish":
            yield Gate(first, first, first.inputs[0], -3.0 if readers.only(first.inputs[0]) else -np.inf)
        elif first.function and len(readers[first.inputs[0]]) > 1 and (gate := _gate(readers, first)):
            yield gate


def _gate(readers: FlowReaders, first: Operation) -> Gate | None:
    source, chain = first.inputs[0], readers.chain(first)
    product = readers.only(chain[-1].output)
    if product is None or product.kind != "multiplies" or all(map(_is_multiple, chain)):
        return None
    (value,) = (label for label in product.inputs if label != chain[-1].output)
    between = readers.producers.get(value)
    if value != source and not (between and _is_multiple(between) and between.inputs == (source,)):
        return None
    is_alone = len(readers[source]) == 2 and source not in readers.flow.pinned
    is_alone &= value == source or readers.only(value) is product
    curve = _composed(chain)
    return Gate(
        first, product, value, curves.flat_beyond(lambda x: x * curve(x), _UNSEEN_GATED)[0] if is_alone else -np.inf
    )


def saturating_inputs(flow: Flow) -> dict[str, tuple[float, float]]:
    """Return the tensors that only a function such as a hard sigmoid reads, with the values that it tells apart."""
    readers, found = FlowReaders(flow), {}
    for label in flow.shapes:
        chain = readers.chain(readers.only(label))
        if any(operation.kind == "curve" for operation in chain):
            found[label] = curves.flat_beyond(_composed(chain), _UNSEEN)
    return {label: ends for label, ends in found.items() if np.isfinite(ends).any()}

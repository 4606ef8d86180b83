"""Which channels have to share a factor, and which tensors can take an offset.

A layer with weights absorbs any factor on its input and gives any on its output. Most other operators hand a factor
on, and a sum ties those of its terms.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from quantizer.core.flow import UNBOUNDED, Flow, Operation
from quantizer.graph.rescaling.gates import FlowReaders, Gate, find_gates
from quantizer.numerics import Array


def without(flow: Flow, names: Collection[str]) -> Flow:
    """Return the flow with the named layers kept as they are, and so their inputs and outputs too."""
    kept = [operation for operation in flow.operations if operation.layer.name not in names]
    read = {label for each in flow.operations if each.layer.name in names for label in each.inputs}
    return replace(flow, operations=kept, pinned={*flow.pinned, *read})


class Ties:
    """Numbers the factors: `factors[label]` has the number of each of that tensor's channels."""

    def __init__(self, flow: Flow, opens_gates: bool = True) -> None:
        self.flow, self.readers = flow, FlowReaders(flow)
        #: By the operation that reads a copy without the factors.
        self.gates: dict[Operation, Gate] = {g.first: g for g in find_gates(self.readers)} if opens_gates else {}
        self._values = {gate.product: gate.value for gate in self.gates.values()}
        self.factors: dict[str, Array] = {}
        self._count, self._pairs, self._held = 0, list[tuple[Array, Array]](), list[Array]()
        for operation in flow.operations:
            self.factors[operation.output] = self._through(operation)
        self._held += [self.factors[label] for label in flow.pinned if label in self.factors]
        roots = _roots(self._count, self._pairs)
        _, numbers = np.unique(roots, return_inverse=True)
        self.factors = {label: numbers[each] for label, each in self.factors.items()}
        #: For each factor, whether it has to be 1.
        self.is_pinned = np.zeros(numbers.max(initial=-1) + 1, bool)
        for each in self._held:
            self.is_pinned[numbers[each]] = True
        #: For each factor, a number that it shares with those that meet it in some tensor.
        self.groups = _roots(len(self.is_pinned), [(x, np.full_like(x, x[0])) for x in self.factors.values()])

    def value_of(self, product: Operation) -> str:
        """Return the input of a product whose factors its result takes.

        The other one, such as an excitation, has none.
        """
        if product in self._values:
            return self._values[product]
        flow, width = self.flow, self.flow.channels(product.output)
        return max(
            product.inputs, key=lambda x: (flow.channels(x) == width, not self._is_bounded(x), flow.positions(x))
        )

    def _is_bounded(self, label: str) -> bool:
        maker = self.readers.producers.get(label)
        while maker and maker.kind in ("moves", "scales") and maker.clamp[1] == np.inf:
            maker = self.readers.producers.get(maker.inputs[0])
        return maker is not None and (maker.kind == "curve" or maker.clamp[1] < np.inf)

    def _fresh(self, label: str, is_pinned: bool = False) -> Array:
        numbers = self._count + np.arange(self.flow.channels(label))
        self._count += len(numbers)
        self._held += [numbers] * is_pinned
        return numbers

    def _through(self, operation: Operation) -> Array:
        for label in operation.inputs:
            if label not in self.factors:
                self.factors[label] = self._fresh(label, is_pinned=True)
        sources, result = [self.factors[label] for label in operation.inputs], operation.output
        fits = [len(each) == self.flow.channels(result) for each in sources]
        match operation.kind:
            case "hard swish" if operation in self.gates:
                return sources[0]
            case _ if operation in self.gates:
                return self._fresh(result, is_pinned=True)
            case "linear":
                return self._fresh(result)
            case "moves" | "scales" if all(fits):
                return sources[0]
            case "adds" if all(fits):
                self._pairs.append((sources[0], sources[1]))
                return sources[0]
            case "joins":
                numbers = self._fresh(result)
                self._pairs += [(x, numbers[at : at + len(x)]) for x, at in zip(sources, operation.starts, strict=True)]
                return numbers
            case "slices":
                return sources[0][operation.starts[0] :][: self.flow.channels(result)]
            case "multiplies" if operation.inputs[0] != operation.inputs[1]:
                position = operation.inputs.index(self.value_of(operation))
                if fits[position]:
                    self._held.append(sources[1 - position])
                    return sources[position]
        self._held += sources
        return self._fresh(result, is_pinned=True)

    def shiftable(self) -> set[str]:
        """Return the tensors whose readers all pass an offset on, until a bias takes it out again."""
        found = set[str]()

        def accepts(reader: Operation) -> bool:
            if reader.linear:
                return reader.linear.bias is not None and not reader.linear.pads
            is_aligned = len({*map(self.flow.channels, (*reader.inputs, reader.output))}) == 1
            passes = reader.kind in ("joins", "slices") or (reader.kind in ("moves", "adds") and is_aligned)
            return passes and reader.output in found

        for operation in reversed(self.flow.operations):
            label = operation.output
            if (
                operation.clamp == UNBOUNDED
                and label not in self.flow.pinned
                and all(map(accepts, self.readers[label]))
            ):
                found.add(label)
        return found

    def centres(self, given: Mapping[str, Array]) -> dict[str, Array]:
        """Return what is taken off every tensor, given that for some shiftable outputs of layers with weights."""
        found = {label: np.zeros(len(numbers)) for label, numbers in self.factors.items()}
        for operation in self.flow.operations:
            result, sources = found[operation.output], [found[label] for label in operation.inputs]
            if operation.linear:
                result += given.get(operation.output, 0)
            elif not any(each.any() for each in sources):
                continue
            elif operation.kind == "joins":
                for source, start in zip(sources, operation.starts, strict=True):
                    result[start : start + len(source)] = source
            elif operation.kind == "slices":
                result += sources[0][operation.starts[0] :][: len(result)]
            else:
                result += sum(sign * source for sign, source in zip(operation.signs, sources, strict=False))
        return found

    def excitation_of(self, product: Operation) -> str | None:
        """Return what a squeeze-and-excite block multiplies by, if only layers with weights read the product.

        It has one value for each channel, so factors on it cost next to no time, and they give the product's channels a
        balance of their own.
        """
        flow, result = self.flow, product.output
        if product.kind != "multiplies" or product in self._values or product.clamp != UNBOUNDED:
            return None
        others = [label for label in product.inputs if label != self.value_of(product)]
        is_excitation = len(others) == 1 and flow.positions(others[0]) == 1 < flow.positions(result)
        is_read_by_weights = result not in flow.pinned and all(reader.linear for reader in self.readers[result])
        fits = len({*map(flow.channels, (*product.inputs, result))}) == 1
        return others[0] if is_excitation and is_read_by_weights and fits else None


def _roots(count: int, pairs: list[tuple[Array, Array]]) -> Array:
    """Return, for each number up to `count`, the least that a chain of pairs connects it with."""
    roots = np.arange(count)
    left, right = (np.concatenate(side) for side in zip(*pairs, strict=True)) if pairs else (roots, roots)
    while not np.array_equal(roots[left], roots[right]):
        np.minimum.at(roots, np.maximum(roots[left], roots[right]), np.minimum(roots[left], roots[right]))
        while not np.array_equal(roots, roots[roots]):
            roots = roots[roots]
    return roots

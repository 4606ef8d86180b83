"""About what rounding each channel of a tensor, or each column of a layer's weights, costs at the model's outputs.

Errors are taken to be independent, so that their squares are carried back through the squares of the weights. That
ranks the channels of neighbouring tensors well enough, but says little of the outputs' real error.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from quantizer.core.flow import Operation
from quantizer.graph.rescaling.edits import grouped
from quantizer.graph.rescaling.ties import Ties
from quantizer.numerics import Array
from quantizer.numerics.channels import Channels, Rounded

Seen = Mapping[str, Channels]
#: How far a row's largest weight lies above what its columns' typical sizes give. Of 1, 2 and 4, this measured best on
#: MobileNetV3-Small.
_ROW_PEAK = 2.0
_TINY = 1e-30


class RoundingNoise:
    def __init__(self, ties: Ties, seen: Seen, shifts: Mapping[str, Array]) -> None:
        self._ties, self._flow, self._seen, self._centres = ties, ties.flow, seen, ties.centres(shifts)
        self._floors = {gate.source: gate.floor for gate in ties.gates.values()}
        self._costs = {label: np.zeros(len(numbers)) for label, numbers in ties.factors.items()}
        for label in self._costs.keys() & self._flow.pinned:  # nothing is known of what follows, so each counts alike
            self._costs[label] += 1 / max(seen[label].power.sum(), _TINY)
        gated = {gate.product: gate.value for gate in ties.gates.values()}
        for operation in reversed(self._flow.operations):
            after = self._costs[operation.output] * seen[operation.output].active
            for position, label in enumerate(operation.inputs):
                if label == gated.get(operation, label):
                    self._costs[label] += self._carried(operation, position, after, operation in gated)

    def of_tensor(self, label: str) -> Rounded:
        seen = self._seen[label]
        low, high = seen.low - self._centres[label], seen.high - self._centres[label]
        below, above = -low.clip(self._floors.get(label, -np.inf), 0), high.clip(0)
        return Rounded(self._ties.factors[label], below, above, self._costs[label] * seen.active)

    def of_weights(self, readers: Iterable[Operation]) -> Iterator[Rounded]:
        """All of a layer's rows as one. A depthwise layer has a scale for each channel, so factors cost it nothing."""
        for reader in readers:
            if reader.linear and reader.linear.groups == 1:
                label, squares = reader.inputs[0], np.square(grouped(reader.linear)[0], dtype=float)
                columns = _ROW_PEAK * np.sqrt(self.of_tensor(reader.output).costs @ squares.max(1))
                costs = self._seen[label].variance * squares.shape[1]
                yield Rounded(self._ties.factors[label], columns, columns, costs, is_divided=True)

    def _carried(self, operation: Operation, position: int, after: Array, is_gated: bool) -> Array:
        flow, seen, label = self._flow, self._seen, operation.inputs[position]
        channels = flow.channels(label)
        if operation.linear:
            squares = np.square(grouped(operation.linear), dtype=float).sum(2)
            return np.asarray(np.einsum("goi,go->gi", squares, after.reshape(len(squares), -1)).reshape(-1))
        if operation.kind == "joins":
            return after[operation.starts[position] :][:channels]
        if operation.kind == "slices":
            return np.pad(after, (operation.starts[0], channels - operation.starts[0] - len(after)))
        if len(after) != channels:
            return np.full(channels, after.sum() / channels)
        if is_gated or operation.kind in ("curve", "hard swish", "scales"):
            return np.asarray(after * seen[operation.output].variance / seen[label].variance.clip(_TINY))
        if operation.kind == "multiplies":
            return np.asarray(after * seen[operation.inputs[1 - position]].power)
        # Pooling averages errors away, though less than independent ones, since those of flat regions are alike.
        return after * float(np.sqrt(min(flow.positions(operation.output) / flow.positions(label), 1)))

"""A tensor's error as the layers that read it see it.

A full-integer tensor is clipped on purpose to what its only reader tells apart, such as the positive values before a
RELU. That looks like a large error, and is none.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from quantizer.core.layers import Layer, readers_by_label
from quantizer.core.runner import Runner
from quantizer.numerics import Array
from quantizer.numerics.snr import energies

DEPTH = 3  # the reader that clips may come after a reshape and a pad


class Readers:
    def __init__(self, reference: Runner, layers: Sequence[Layer], outputs: Collection[str]) -> None:
        self._reference = reference
        self._next = {
            label: reader.outputs[0]
            for label, (reader, *others) in readers_by_label(layers).items()
            if not (others or reader.weights or label in outputs) and len(reader.inputs) == len(reader.outputs) == 1
        }

    def energies(self, label: str, value: Array, known: Mapping[str, Array]) -> Iterator[tuple[float, float]]:
        """Signal and noise after each of the float model's lone, weightless readers that follow a tensor."""
        for _ in range(DEPTH):
            after = self._next.get(label)
            if after is None or after not in known or value.size != known[label].size:
                return
            result = self._reference.compute(after, {label: value.reshape(known[label].shape)})
            if result is None:
                return
            label, value = after, result
            yield energies(known[label], value)

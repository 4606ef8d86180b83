"""All the samples taken through a model together, a layer at a time, in float and quantized side by side."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantizer.calibration.hessians import thinned
from quantizer.core.layers import Layer, Operand
from quantizer.core.model import EntryPoint
from quantizer.core.runner import Runner
from quantizer.data.samples import Samples
from quantizer.data.spool import Spool
from quantizer.numerics import Array
from quantizer.numerics.snr import energies

#: Of temporary files, for the activations of all samples twice over.
#: Fewer samples are taken to keep within it, down to `_FEWEST`.
MAX_BYTES = 3 << 29
_FEWEST = 64
_IN_MEMORY_BYTES = 1 << 20  # of each tensor
_FLOAT, _QUANTIZED = 0, 1


class Walk:
    """Holds each sample's live tensors on disk. Step through every layer, in order."""

    def __init__(self, reference: Runner, entry: EntryPoint, layers: Sequence[Layer], samples: Samples) -> None:
        self._reference, self.signature = reference, entry.signature
        self._last_reader = {label: layer for layer in layers for label in layer.inputs}
        # A whole run of one sample gives the sizes, and shows where a layer run alone would differ, as with state.
        self._first: dict[str, Array] = {}
        reference.reset()
        first = next(iter(samples)).feeds
        reference.run(first, self._last_reader.keys(), self._first.__setitem__)
        self._first.update({port.label: first[port.name] for port in entry.inputs})
        count = min(len(samples), MAX_BYTES // (2 * self._peak_bytes(entry, layers) + 1))
        chosen = np.linspace(0, len(samples) - 1, count if count >= min(len(samples), _FEWEST) else 0).astype(int)
        self._count = len(chosen)
        #: By label: every sample's values in the float model, and in the quantized one.
        self._live = {port.label: (spool := Spool(_IN_MEMORY_BYTES), spool) for port in entry.inputs}
        for sample in samples.select(chosen.tolist()):
            for port in entry.inputs:
                self._live[port.label][0].append({port.label: sample.feeds[port.name]})

    def _peak_bytes(self, entry: EntryPoint, layers: Sequence[Layer]) -> int:
        sizes = {label: value.nbytes for label, value in self._first.items()}
        peak = live = sum(sizes[port.label] for port in entry.inputs)
        for layer in layers:
            live += sum(sizes.get(label, 0) for label in layer.outputs)
            peak = max(peak, live)
            live -= sum(sizes.get(label, 0) for label in set(layer.inputs) if self._last_reader[label] is layer)
        return peak

    def reaches(self, layer: Layer) -> bool:
        return bool(self._count) and all(label in self._live for label in layer.inputs)

    def unfolded(self, operand: Operand) -> Iterator[tuple[Array, Array]]:
        generator = np.random.default_rng(0)
        for index in range(self._count):
            exact, noisy = (side[index][operand.label] for side in self._live[operand.label])
            if exact.size and exact.shape == noisy.shape:
                rows = operand.unfold(exact)
                kept = thinned(rows, self._count, generator)
                yield rows[:, kept], operand.unfold(noisy)[:, kept]

    def step(self, layer: Layer, quantized: Runner | None = None) -> None:
        """Run the layer on every sample: as it was, and as `quantized` has it, if it is quantized."""
        for label in layer.outputs if self.reaches(layer) else ():
            if label in self._first and self._is_faithful(layer, label):
                self._live[label] = (
                    self._computed(self._reference, layer, label, _FLOAT),
                    self._computed(quantized or self._reference, layer, label, _QUANTIZED),
                )
        for label in layer.inputs:
            if self._last_reader[label] is layer:
                self._live.pop(label, None)

    def _given(self, layer: Layer, side: int, index: int) -> dict[str, Array]:
        return {label: self._live[label][side][index][label] for label in layer.inputs}

    def _is_faithful(self, layer: Layer, label: str) -> bool:
        value = self._reference.compute(label, self._given(layer, _FLOAT, 0))
        signal, noise = (0.0, np.inf) if value is None else energies(self._first[label], value)
        return noise <= 1e-6 * signal

    def _computed(self, runner: Runner, layer: Layer, label: str, side: int) -> Spool:
        values = Spool(_IN_MEMORY_BYTES)
        for index in range(self._count):
            value = runner.compute(label, self._given(layer, side, index))
            assert value is not None  # the float model's gave one, and a rewrite keeps a layer's inputs and outputs
            values.append({label: value})
        return values

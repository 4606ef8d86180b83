"""All the samples taken through a model together, a layer at a time, in float and quantized side by side."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantizer.calibration.hessians import thinned
from quantizer.core.layers import Layer, Operand
from quantizer.core.model import EntryPoint
from quantizer.core.runner import Runner
from quantizer.data.samples import Samples
from quantizer.numerics import Array
from quantizer.numerics.snr import energies

#: For the activations of all samples, twice over. Fewer samples are taken to keep within it, down to `_FEWEST`.
MAX_BYTES = 3 << 29
_FEWEST = 64


class Walk:
    """Holds each sample's live tensors. Step through every layer, in order."""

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
        self._exact = [{p.label: each.feeds[p.name] for p in entry.inputs} for each in samples.select(chosen.tolist())]
        self._noisy = [dict(known) for known in self._exact]

    def _peak_bytes(self, entry: EntryPoint, layers: Sequence[Layer]) -> int:
        sizes = {label: value.nbytes for label, value in self._first.items()}
        peak = live = sum(sizes[port.label] for port in entry.inputs)
        for layer in layers:
            live += sum(sizes.get(label, 0) for label in layer.outputs)
            peak = max(peak, live)
            live -= sum(sizes.get(label, 0) for label in set(layer.inputs) if self._last_reader[label] is layer)
        return peak

    def reaches(self, layer: Layer) -> bool:
        return bool(self._exact) and all(label in self._exact[0] for label in layer.inputs)

    def unfolded(self, operand: Operand) -> Iterator[tuple[Array, Array]]:
        generator = np.random.default_rng(0)
        for exact, noisy in zip(self._exact, self._noisy, strict=True):
            if exact[operand.label].size and exact[operand.label].shape == noisy[operand.label].shape:
                rows = operand.unfold(exact[operand.label])
                kept = thinned(rows, len(self._exact), generator)
                yield rows[:, kept], operand.unfold(noisy[operand.label])[:, kept]

    def step(self, layer: Layer, quantized: Runner | None = None) -> None:
        """Run the layer on every sample: as it was, and as `quantized` has it, if it is quantized."""
        for label in layer.outputs if self.reaches(layer) else ():
            if label in self._first and self._is_faithful(layer, label):
                for runner, side in ((self._reference, self._exact), (quantized or self._reference, self._noisy)):
                    for known in side:
                        known[label] = _computed(runner, label, layer, known)
        for label in layer.inputs:
            if self._last_reader[label] is layer:
                for known in (*self._exact, *self._noisy):
                    known.pop(label, None)

    def _is_faithful(self, layer: Layer, label: str) -> bool:
        value = self._reference.compute(label, {name: self._exact[0][name] for name in layer.inputs})
        signal, noise = (0.0, np.inf) if value is None else energies(self._first[label], value)
        return noise <= 1e-6 * signal


def _computed(runner: Runner, label: str, layer: Layer, known: dict[str, Array]) -> Array:
    value = runner.compute(label, {name: known[name] for name in layer.inputs})
    assert value is not None  # the float model's gave one, and a rewrite keeps a layer's inputs and outputs
    return value

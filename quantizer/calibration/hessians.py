"""The statistics of each layer's inputs in the float model, for calibrated rounding."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer.core.layers import Layer, Operand, Weight
from quantizer.core.progress import Progress
from quantizer.core.runner import Runner
from quantizer.data.samples import Samples
from quantizer.evaluation.measure import run_samples
from quantizer.numerics import Array
from quantizer.numerics.hessian import Hessian, HessianAccumulator, bytes_needed

#: Statistics held at one time. A model that needs more is run over the samples again for the rest.
MAX_BYTES = 1 << 30
#: A convolution has many positions in each sample, and more than this many in all add little but time.
_ROWS_PER_COLUMN = 16
_FEWEST_ROWS = 1 << 14


def operands_by_weight(layers: Sequence[Layer]) -> dict[Weight, list[Operand]]:
    """The weights that can be calibrated: every layer that reads one multiplies it in the same way."""
    found: dict[Weight, list[Operand | None]] = defaultdict(list)
    for layer in layers:
        for weight in layer.weights:
            found[weight].append(layer.operand)
    return {
        weight: [operand for operand in operands if operand]
        for weight, operands in found.items()
        if all(operands) and len({operand and operand.groups for operand in operands}) == 1
    }


def thinned(rows: Array, samples: int, generator: np.random.Generator) -> Array | slice:
    """Which positions of one sample's unfolded input to keep."""
    wanted = math.ceil(max(_ROWS_PER_COLUMN * rows.shape[2], _FEWEST_ROWS) / samples)
    return np.sort(generator.choice(rows.shape[1], wanted, replace=False)) if rows.shape[1] > wanted else slice(None)


@dataclass(frozen=True)
class InputStatistics:
    runner: Runner
    samples: Samples
    operands: dict[Weight, list[Operand]]
    progress: Progress

    def __call__(self, weights: Sequence[Weight]) -> Iterator[tuple[Weight, Hessian | None, bool]]:
        """Each weight with its inputs' moments, and whether its bias can be corrected."""
        for batch in self._batches(weights):
            accumulators = self._gather(batch)
            for weight in batch:
                operands = self.operands[weight]
                yield weight, accumulators.pop(weight).finish(), len(operands) == 1 and operands[0].corrects_bias

    def _batches(self, weights: Sequence[Weight]) -> Iterator[list[Weight]]:
        batch: list[Weight] = []
        held = 0
        for weight in weights:
            needed = bytes_needed(self.operands[weight][0].groups, weight.size // weight.channels)
            if batch and held + needed > MAX_BYTES:
                yield batch
                batch, held = [], 0
            batch.append(weight)
            held += needed
        yield batch

    def _gather(self, weights: list[Weight]) -> dict[Weight, HessianAccumulator]:
        accumulators = {weight: HessianAccumulator() for weight in weights}
        readers: dict[str, list[tuple[Weight, Operand, np.random.Generator]]] = defaultdict(list)
        for weight in weights:
            for operand in self.operands[weight]:
                readers[operand.label].append((weight, operand, np.random.default_rng(0)))

        def on_tap(label: str, value: Array) -> None:
            for weight, operand, generator in readers[label] if value.size else ():
                rows = operand.unfold(value)
                accumulators[weight].add(rows[:, thinned(rows, len(self.samples), generator)])

        with np.errstate(all="ignore"):  # statistics that are not finite are dropped afterwards
            for _ in run_samples(self.runner, self.samples, self.progress, "Calibrating", readers.keys(), on_tap):
                pass
        return accumulators

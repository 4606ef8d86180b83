"""Each layer's Hessian in the float model, for GPTQ."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from quantizer.core.layers import Layer, Operand, Weight
from quantizer.core.progress import Progress
from quantizer.data.running import run_samples
from quantizer.data.samples import Samples
from quantizer.numerics import Array
from quantizer.numerics.hessian import Hessian, HessianAccumulator, bytes_needed
from quantizer.runtimes.engines import Executor

#: Bytes of Hessians held at one time. A model that needs more is run over the samples again for the rest.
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


def thinned(rows: Array, samples: int, generator: "np.random.Generator") -> Array | slice:
    """Which positions of one sample's unfolded input to keep."""
    wanted = math.ceil(max(_ROWS_PER_COLUMN * rows.shape[2], _FEWEST_ROWS) / samples)
    return np.sort(generator.choice(rows.shape[1], wanted, replace=False)) if rows.shape[1] > wanted else slice(None)


def gather_hessians(
    executor: Executor, samples: Samples, operands: Mapping[Weight, list[Operand]], progress: Progress
) -> Iterator[tuple[Weight, Hessian | None, bool]]:
    """Each weight with its layers' Hessian, and whether its bias can be corrected."""
    for batch in _batches(operands):
        accumulators = _accumulate(executor, samples, batch, progress)
        for weight, readers in batch.items():
            with np.errstate(all="ignore"):
                hessian = accumulators.pop(weight).finish()
            yield weight, hessian, len(readers) == 1 and readers[0].corrects_bias


def _batches(operands: Mapping[Weight, list[Operand]]) -> Iterator[dict[Weight, list[Operand]]]:
    batch: dict[Weight, list[Operand]] = {}
    held = 0
    for weight, readers in operands.items():
        needed = bytes_needed(readers[0].groups, weight.size // weight.channels)
        if batch and held + needed > MAX_BYTES:
            yield batch
            batch, held = {}, 0
        batch[weight] = readers
        held += needed
    yield batch


def _accumulate(
    executor: Executor, samples: Samples, operands: Mapping[Weight, list[Operand]], progress: Progress
) -> dict[Weight, HessianAccumulator]:
    accumulators = {weight: HessianAccumulator() for weight in operands}
    readers: dict[str, list[tuple[Weight, Operand, np.random.Generator]]] = defaultdict(list)
    for weight in operands:
        for operand in operands[weight]:
            readers[operand.label].append((weight, operand, np.random.default_rng(0)))

    unreached = set(readers)

    def on_tap(label: str, value: Array) -> None:
        unreached.discard(label)
        for weight, operand, generator in readers[label] if value.size else ():
            rows = operand.unfold(value)
            accumulators[weight].add(rows[:, thinned(rows, len(samples), generator)])

    with np.errstate(all="ignore"):  # a Hessian that is not finite is dropped afterwards
        for _ in run_samples(executor, samples, progress, "Calibrating", readers.keys(), on_tap):
            pass
    # Rounding fitted to some of a weight's readers would put its error where the others may feel it most.
    return accumulators | {weight: HessianAccumulator() for label in unreached for weight, _, _ in readers[label]}

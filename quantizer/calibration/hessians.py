"""Each layer's Hessian in the float model, for GPTQ."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import numpy as np

from quantizer.calibration.inputs import InputAccumulator, Unfold
from quantizer.core.layers import Layer, Operand, Weight
from quantizer.core.progress import Progress
from quantizer.core.runner import Executor
from quantizer.core.statistics import InputStatistics, Need
from quantizer.data.samples import Samples
from quantizer.numerics import Array
from quantizer.numerics.hessian import Hessian, bytes_needed
from quantizer.numerics.lanes import side_by_side

#: Bytes of Hessians held at one time. A model that needs more is run over the samples again for the rest.
MAX_BYTES = 1 << 30
#: Of tapped values, which wait so that the runtime and BLAS take turns at the cores less often.
_WAITING_BYTES = 32 << 20
#: A tied table's rows are also looked up, and there every direction counts alike. This share of the head's mean power
#: stands for that. It measured 3% better than none on SmolLM2.
_LOOKUP_SHARE = 0.1

#: All that a weight is multiplied by: each tensor's label, and how it is unfolded.
_Input = tuple[tuple[str, Unfold], ...]


def operands_by_weight(layers: Sequence[Layer]) -> dict[Weight, list[Operand]]:
    """The weights that can be calibrated: every layer that reads one multiplies it in the same way, or looks it up."""
    found: dict[Weight, list[Operand | None]] = defaultdict(list)
    for layer in layers:
        for weight in () if layer.looks_up_rows else layer.weights:
            found[weight].append(layer.operand)
    return {
        weight: [operand for operand in operands if operand]
        for weight, operands in found.items()
        if all(operands) and len({operand and operand.groups for operand in operands}) == 1
    }


def for_tables(hessian: Hessian | None, weights: Iterable[Weight], tables: Container[Weight]) -> Hessian | None:
    return hessian.with_floor(_LOOKUP_SHARE) if hessian and any(weight in tables for weight in weights) else hessian


def gather_hessians(
    executor: Executor,
    samples: Samples,
    needs: Mapping[Weight, Need],
    operands: Mapping[Weight, list[Operand]],
    tables: Container[Weight],
    progress: Progress,
) -> Iterator[InputStatistics]:
    """Yield the statistics of these weights' inputs, each once for all the weights that share it."""
    sharing: dict[_Input, dict[Weight, bool]] = defaultdict(dict)
    for weight, own in operands.items():
        sharing[_input_of(own)][weight] = len(own) == 1 and own[0].corrects_bias
    wanted, sizes = dict[_Input, Need](), dict[_Input, int]()
    for weight, need in needs.items():
        if wanted.get(shared := _input_of(operands[weight])) != "covariance":
            wanted[shared] = need
            sizes[shared] = bytes_needed(operands[weight][0].groups, weight.columns, need == "variance")
    for batch in _batches(sizes):
        accumulators = _accumulate(executor, samples, {shared: wanted[shared] for shared in batch}, progress)
        for shared in batch:
            with np.errstate(all="ignore"):
                hessian = accumulators.pop(shared).finish()
            yield InputStatistics(sharing[shared], for_tables(hessian, sharing[shared], tables))
            del hessian


def _input_of(operands: Sequence[Operand]) -> _Input:
    return tuple((operand.label, operand.unfold) for operand in operands)


def _batches(needs: Mapping[_Input, int]) -> Iterator[list[_Input]]:
    batch, held = list[_Input](), 0
    for shared, needed in needs.items():
        if batch and held + needed > MAX_BYTES:
            yield batch
            batch, held = [], 0
        batch.append(shared)
        held += needed
    if batch:
        yield batch


def _accumulate(
    executor: Executor, samples: Samples, inputs: Mapping[_Input, Need], progress: Progress
) -> dict[_Input, InputAccumulator]:
    def fresh(shared: _Input) -> InputAccumulator:
        return InputAccumulator([unfold for _, unfold in shared], len(samples), inputs[shared])

    accumulators = {shared: fresh(shared) for shared in inputs}
    readers: dict[str, list[tuple[_Input, int]]] = defaultdict(list)
    for shared in inputs:
        for which, (label, _) in enumerate(shared):
            readers[label].append((shared, which))

    unreached, waiting, held = set(readers), defaultdict[_Input, list[tuple[int, Array]]](list), 0

    def add(shared: _Input) -> None:
        for which, value in waiting.pop(shared):
            accumulators[shared].add(which, value)

    def on_tap(label: str, value: Array) -> None:
        nonlocal held
        unreached.discard(label)
        for shared, which in readers[label] if value.size else ():
            waiting[shared].append((which, value))
        if (held := held + value.nbytes) > _WAITING_BYTES:
            side_by_side(add, list(waiting))
            held = 0

    with np.errstate(all="ignore"):  # a Hessian that is not finite is dropped afterwards
        for _ in samples.run(executor, progress, "Calibrating", readers.keys(), on_tap):
            pass
        side_by_side(add, list(waiting))
    # Rounding fitted to some of a weight's readers would put its error where the others may feel it most. But a
    # decoder's signatures only repeat each other.
    partial = () if samples.workload.signatures else (shared for label in unreached for shared, _ in readers[label])
    return accumulators | {shared: fresh(shared) for shared in partial}

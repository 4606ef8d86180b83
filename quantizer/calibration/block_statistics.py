"""The statistics of a block's input, from the activations that stand before it."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from operator import call

import numpy as np

from quantizer.calibration.hessians import for_tables
from quantizer.calibration.inputs import InputAccumulator, Positions
from quantizer.core.blocks import Activations, Block, Blocks
from quantizer.core.layers import Layer, Operand, Weight, readers_by_label
from quantizer.core.statistics import InputStatistics, Need
from quantizer.numerics import Array
from quantizer.numerics.hessian import BATCH_ROWS, MAX_COLUMNS, Hessian
from quantizer.numerics.lanes import side_by_side
from quantizer.numerics.refit import GapAccumulator

#: Refitting holds several float copies of a weight. Only the heads of large vocabularies are over this.
_MOST_REFITTED = 1 << 26
_ADDS, _RESHAPES = ("ADD", "Add"), ("RESHAPE", "Reshape")
#: Unfolded inputs in the float model and in the quantized one, and each layer's shortfall.
_Batch = tuple[Array, Array, list[Array | None]]
#: Each sample in the float model and in the quantized one.
_Pairs = Sequence[tuple[Activations, Activations]]


class BlockStatistics:
    def __init__(self, blocks: Blocks, operands: Mapping[Weight, list[Operand]], tables: Container[Weight]) -> None:
        self._operands, self._tables, self._filled = operands, tables, blocks.filled
        #: The layers whose weights a sweep can calibrate.
        self.layers = {layer for layer in blocks.sole_readers() if layer.weights[0] in operands}
        self._readers = readers_by_label(blocks.layers())

    def groups(self, block: Block) -> list[list[Layer]]:
        """Its readers, by how they unfold the input."""
        groups: dict[object, list[Layer]] = defaultdict(list)
        for layer in block.readers:
            if layer in self.layers and layer.operand:
                groups[layer.operand.unfold].append(layer)
        return list(groups.values())

    def of(
        self,
        group: Sequence[Layer],
        exact: Sequence[Activations],
        noisy: Sequence[Activations] = (),
        need: Need = "covariance",
    ) -> InputStatistics:
        """With `noisy`, of the input as the quantized model has it, and with the gaps to refit the weights to."""
        weights, operand = [layer.weights[0] for layer in group], group[0].operand
        assert operand
        refitted = [layer for layer in group if noisy and self._can_refit(layer.weights[0])]
        gaps = GapAccumulator([layer.weights[0].matrix() for layer in refitted], operand.groups) if refitted else None
        pairs = list(zip(exact, noisy or exact, strict=True))
        tasks: list[Callable[[], Hessian | None]] = [partial(self._hessian, operand, pairs, bool(gaps), need)]
        if gaps:
            tasks.append(partial(self._add_gaps, gaps, operand, refitted, pairs))
        with np.errstate(all="ignore"):  # what is not finite is dropped afterwards
            hessian = for_tables(side_by_side(call, tasks)[0], weights, self._tables)
            found = zip(refitted, gaps.finish(), strict=True) if gaps and hessian else ()
        corrects_bias = {w: len(self._operands[w]) == 1 and self._operands[w][0].corrects_bias for w in weights}
        return InputStatistics(corrects_bias, hessian, {layer.weights[0]: gap for layer, gap in found if gap})

    def _hessian(self, operand: Operand, pairs: _Pairs, has_gaps: bool, need: Need) -> Hessian | None:
        """Of the same rows as the gaps, which are regressed on them."""
        accumulator = InputAccumulator([operand.unfold], len(pairs), need)
        for ours, _, (_, given) in _comparable(operand, pairs if has_gaps else [(x, x) for _, x in pairs]):
            accumulator.add(0, given, self._filled(operand.label, ours.sample))
        return accumulator.finish()

    def _can_refit(self, weight: Weight) -> bool:
        """A table's rows have to stay what they are for the lookup."""
        return weight not in self._tables and weight.columns <= MAX_COLUMNS and weight.size <= _MOST_REFITTED

    def _add_gaps(self, gaps: GapAccumulator, operand: Operand, refitted: Sequence[Layer], pairs: _Pairs) -> None:
        for batch in _joined(self._unfolded(operand, refitted, pairs)):
            gaps.add(*batch)

    def _unfolded(self, operand: Operand, refitted: Sequence[Layer], pairs: _Pairs) -> Iterator[_Batch]:
        positions, residuals = Positions(operand.unfold, len(pairs)), [self._residual(layer) for layer in refitted]
        for ours, theirs, values in _comparable(operand, pairs):
            (wanted, given), count, kept = positions.take(values, self._filled(operand.label, ours.sample))
            shortfalls: list[Array | None] = []
            for layer, label in zip(refitted, residuals, strict=True):
                shape = 1, count, layer.weights[0].channels
                lack = ours.live[label]() - theirs.live[label]() if label in ours.live else None
                shortfalls.append(
                    lack.reshape(shape)[:, kept] if lack is not None and lack.size == np.prod(shape) else None
                )
            yield wanted, given, shortfalls

    def _residual(self, layer: Layer) -> str:
        """The label of what the layer's output is added to, if anything. Its weights can make up for the error in that
        too, which on SmolLM2 is most of what refitting gains."""
        label = layer.outputs[0]
        while layer.operand and layer.operand.is_linear and len(readers := self._readers[label]) == 1:
            others = [each for each in readers[0].inputs if each != label]
            if readers[0].operator in _ADDS and others:
                return others[0]
            if readers[0].operator not in (*_ADDS, *_RESHAPES):
                break
            label = readers[0].outputs[0]
        return ""


def _comparable(operand: Operand, pairs: _Pairs) -> Iterator[tuple[Activations, Activations, tuple[Array, Array]]]:
    for ours, theirs in pairs:
        given = theirs.live[operand.label]()
        wanted = given if ours is theirs else ours.live[operand.label]()
        if given.size and given.shape == wanted.shape:
            yield ours, theirs, (wanted, given)


def _joined(batches: Iterator[_Batch]) -> Iterator[_Batch]:
    """BLAS is slow on thin batches."""
    pending, rows = list[_Batch](), 0
    for batch in batches:
        pending.append(batch)
        if (rows := rows + batch[0].shape[1]) >= BATCH_ROWS:
            yield _join(pending)
            pending, rows = [], 0
    if pending:
        yield _join(pending)


def _join(batches: Sequence[_Batch]) -> _Batch:
    def joined(parts: Sequence[Array | None]) -> Array | None:
        whole = [part for part in parts if part is not None]
        return np.concatenate(whole, axis=1, dtype=np.float32) if len(whole) == len(parts) else None

    wanted, given, shortfalls = zip(*batches, strict=True)
    sides = (np.concatenate(side, axis=1, dtype=np.float32) for side in (wanted, given))
    return next(sides), next(sides), [joined(parts) for parts in zip(*shortfalls, strict=True)]

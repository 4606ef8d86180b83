"""What a set of calibration samples shows of the float model. Each statistic is gathered when first needed."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property

from quantizer.calibration.block_statistics import BlockStatistics
from quantizer.calibration.hessians import gather_hessians, operands_by_weight
from quantizer.calibration.ranges import collect_distributions, without_outliers
from quantizer.calibration.sweep import Sweep, sweeping
from quantizer.calibration.widening import widened
from quantizer.core.blocks import Blocks
from quantizer.core.layers import Layer, Operand, Weight
from quantizer.core.model import Model
from quantizer.core.progress import Progress
from quantizer.core.runner import Executor
from quantizer.core.statistics import InputStatistics, Need
from quantizer.data.samples import Samples
from quantizer.formats.opening import entry_point, member_for
from quantizer.numerics.ranges import Distribution
from quantizer.runtimes.engines import Runtime


@dataclass(frozen=True, eq=False)
class Calibrator:
    """In a bundle, it serves only the models that its samples run."""

    model: Model
    executor: Executor
    samples: Samples
    progress: Progress
    runtime: Runtime
    #: Whether weights are rounded to suit the samples. If not, those only set activations' ranges and factors.
    fits_weights: bool = True
    #: By tensor, the values beyond which the model's outputs hardly change.
    limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @cached_property
    def layers(self) -> list[Layer]:
        members = (member_for(self.model, entry_point(self.model, each)) for each in self.samples.signatures)
        return [layer for member in dict.fromkeys(members) for layer in member.layers]

    @cached_property
    def operands(self) -> dict[Weight, list[Operand]]:
        return operands_by_weight(self.layers)

    @cached_property
    def typical_samples(self) -> Samples:
        return without_outliers(self.samples)

    @cached_property
    def distributions(self) -> Mapping[str, Distribution]:
        found = collect_distributions(self.executor, self.samples, self.model.activations(), self.progress)
        return widened(found, self.layers, len(self.samples)) if self.samples.is_generated else found

    @cached_property
    def blocks(self) -> Blocks | None:
        return self.samples.workload.blocks(self.model, self.executor, self.typical_samples)

    def sweeping(self, blocks: Blocks) -> AbstractContextManager[Sweep]:
        return sweeping(self.model, self.runtime, blocks, self.executor)

    def block_statistics(self, blocks: Blocks) -> BlockStatistics:
        return BlockStatistics(blocks, self.operands, self._tables)

    @cached_property
    def _tables(self) -> set[Weight]:
        return {layer.weights[0] for layer in self.layers if layer.looks_up_rows}

    def statistics(self, needs: Mapping[Weight, Need]) -> Iterator[InputStatistics]:
        """Yield those of the weights' inputs in the float model.

        A decoder goes block by block, since its samples run whole would be slow and hold every block at once.
        """
        left = {weight: need for weight, need in needs.items() if weight in self.operands}
        if left and self.samples.workload.logits and self.blocks:
            yield from self._by_block(self.blocks, left)
        yield from gather_hessians(
            self.executor, self.typical_samples, left, self.operands, self._tables, self.progress
        )

    def _by_block(self, blocks: Blocks, left: dict[Weight, Need]) -> Iterator[InputStatistics]:
        """It takes each weight out of `left` as it comes to it."""
        statistics = self.block_statistics(blocks)
        within_reach = {layer.weights[0] for layer in statistics.layers}
        with self.sweeping(blocks) as sweep:
            for block in sweep.blocks(self.progress, "Calibrating block by block"):
                for group in statistics.groups(block):
                    if needs := {left[layer.weights[0]] for layer in group if layer.weights[0] in left}:
                        yield statistics.of(group, sweep.exact.before, need=min(needs))  # "covariance" sorts first
                        for layer in group:
                            left.pop(layer.weights[0], None)
                if within_reach.isdisjoint(left):
                    return

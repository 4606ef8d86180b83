"""What the calibration samples show of the float model. Each statistic is gathered when first needed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from quantizer.calibration.headroom import with_headroom
from quantizer.calibration.hessians import gather_hessians, operands_by_weight
from quantizer.calibration.ranges import collect_distributions, without_outliers
from quantizer.core.layers import Operand, Weight
from quantizer.core.model import Model
from quantizer.core.progress import Progress
from quantizer.data.samples import Samples
from quantizer.numerics.hessian import Hessian
from quantizer.numerics.ranges import Distribution
from quantizer.runtimes.engines import Executor


@dataclass(frozen=True)
class Calibrator:
    model: Model
    executor: Executor
    samples: Samples
    progress: Progress

    @cached_property
    def operands(self) -> dict[Weight, list[Operand]]:
        return operands_by_weight(self.model.layers)

    @cached_property
    def typical_samples(self) -> Samples:
        return without_outliers(self.samples)

    @cached_property
    def distributions(self) -> Mapping[str, Distribution]:
        found = collect_distributions(self.executor, self.samples, self.model.activations(), self.progress)
        return with_headroom(found, self.model.layers, len(self.samples)) if self.samples.is_random else found

    def within(self, ranges: Mapping[str, tuple[float, float]]) -> Mapping[str, Distribution]:
        """The distributions, with those that have a range clipped to it."""
        seen = self.distributions
        return {**seen, **{label: seen[label].clamped(*ends) for label, ends in ranges.items() if label in seen}}

    def hessians(self, weights: Sequence[Weight]) -> Iterator[tuple[Weight, Hessian | None, bool]]:
        operands = {weight: self.operands[weight] for weight in weights}
        return gather_hessians(self.executor, self.typical_samples, operands, self.progress)

"""What the calibration samples show of the float model. Each statistic is gathered when first needed."""

import gc
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from quantizer.calibration.decoder_route import decoder_route
from quantizer.calibration.headroom import with_headroom
from quantizer.calibration.hessians import gather_hessians, operands_by_weight
from quantizer.calibration.ranges import collect_distributions, without_outliers
from quantizer.calibration.routes import Route, plain_route
from quantizer.calibration.stage_statistics import StageStatistics
from quantizer.calibration.walk import CannotWalk, advance, excerpt_for
from quantizer.core.layers import Operand, Weight
from quantizer.core.model import Model
from quantizer.core.progress import Progress
from quantizer.core.statistics import InputStatistics
from quantizer.data.samples import Samples
from quantizer.formats.opening import entry_point, member_for
from quantizer.numerics.ranges import Distribution
from quantizer.runtimes.engines import Executor, Runtime

#: A decoder is calibrated on as many tokens as these multiply-adds allow: about a minute's for each pass.
_WORK, _FEWEST_TOKENS, _MOST_TOKENS = 2.2e12, 1 << 12, 1 << 14


@dataclass(frozen=True)
class Calibrator:
    model: Model
    executor: Executor
    samples: Samples
    progress: Progress
    runtime: Runtime
    #: By tensor, the values beyond which the model's outputs hardly change.
    limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @cached_property
    def operands(self) -> dict[Weight, list[Operand]]:
        return operands_by_weight(self.model.layers)

    @cached_property
    def typical_samples(self) -> Samples:
        return self.samples if self.samples.decoder else without_outliers(self.samples)

    @cached_property
    def distributions(self) -> Mapping[str, Distribution]:
        found = collect_distributions(self.executor, self.samples, self.model.activations(), self.progress)
        for signature, own in self.samples.by_signature().items() if self.samples.is_random else ():
            # In a bundle, each model has its own first and last layers.
            found = with_headroom(found, member_for(self.model, entry_point(self.model, signature)).layers, len(own))
        return found

    def within(self, ranges: Mapping[str, tuple[float, float]]) -> Mapping[str, Distribution]:
        """The distributions, with those that have a range clipped to it."""
        seen, ranges = self.distributions, {**self.limits, **ranges}
        return {**seen, **{label: seen[label].clamped(*ends) for label, ends in ranges.items() if label in seen}}

    @cached_property
    def route(self) -> Route | None:
        """For a walk with all the samples that are worth taking."""
        samples = self.typical_samples
        if not samples.decoder:
            return plain_route(self.model, self.executor, samples)
        tokens = int(np.clip(_WORK / samples.decoder.weights, _FEWEST_TOKENS, _MOST_TOKENS))
        return decoder_route(self.model, self.executor, samples, tokens, _FEWEST_TOKENS)

    def walking(self) -> AbstractContextManager[Runtime]:
        """What runs the stages of a walk. The processes that held the whole model make room for it."""
        self.executor.close()
        self.runtime.end_idle_processes()
        gc.collect()  # graphs are cyclic, so the models that a search has tried are still held
        return self.runtime.for_results(self.model, bool(self.samples.decoder)).pooled()

    def stage_statistics(self, route: Route) -> StageStatistics:
        return StageStatistics(route, self.operands, self._tables)

    @cached_property
    def _tables(self) -> set[Weight]:
        return {layer.weights[0] for layer in self.model.layers if layer.looks_up_rows}

    def statistics(self, weights: Sequence[Weight]) -> Iterator[InputStatistics]:
        """In the float model. A decoder is walked, since its samples run whole would be slow and hold every block."""
        left = dict.fromkeys(weights)
        for found in self._walked(self.route, left) if self.samples.decoder and self.route else ():
            yield found
            for weight in found.corrects_bias:
                left.pop(weight, None)
        yield from gather_hessians(
            self.executor, self.typical_samples, left, self.operands, self._tables, self.progress
        )

    def _walked(self, route: Route, wanted: Collection[Weight]) -> Iterator[InputStatistics]:
        statistics, walkers = self.stage_statistics(route), route.start(self.executor)
        last = max(
            (at for at, stage in enumerate(route.stages) for x in stage.readers if x.weights[0] in wanted), default=0
        )
        with self.walking() as runtime, suppress(CannotWalk):
            for done, stage in enumerate(route.stages[: last + 1]):
                self.progress("Calibrating block by block", done, last + 1)
                walkers = stage.entered(walkers)
                for group in statistics.groups(stage):
                    if any(layer.weights[0] in wanted for layer in group):
                        yield statistics.of(group, walkers)
                if done < last:
                    walkers = advance(runtime, excerpt_for(self.model, stage, walkers[0]), stage, walkers)

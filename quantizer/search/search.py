"""The smallest model within a budget: allocate by each layer's measured effect, verify the whole, and repeat."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

from quantizer.core.errors import OptionError
from quantizer.evaluation.measure import Baseline, Measurement, measure, record_baseline
from quantizer.numerics.snr import decibels
from quantizer.pipeline import sequential
from quantizer.pipeline.job import Built, Job
from quantizer.pipeline.planning import Choices
from quantizer.report.model import Curve, CurvePoint
from quantizer.search.allocation import Allocator, Picks
from quantizer.search.budget import Budget, assured_snr, top1_drop
from quantizer.search.candidates import find_candidates

_TRIALS = 8
#: A model that passes by less than this is not worth another try.
_CLOSE_DB = 0.25
#: Where to start, and the first stride, when the budget is not in decibels.
_START_DB, _STRIDE_DB = 24.0, 6.0
_WORTH_A_TRY = 0.98  # of the size
_LEAST_NARROW = 0.25  # the share of weights in 4 bits that makes sequential calibration worth its time
_SMALL_ELEMENTS = 1 << 22
_CURVE_POINTS = 40
_FEW_SAMPLES, _ENOUGH_SAMPLES = 16, 256


@dataclass(frozen=True)
class Found:
    built: Built
    measurement: Measurement | None
    curve: Curve | None
    warnings: list[str]
    miss: str  # how the budget is missed, if it is


@dataclass(frozen=True)
class _Trial:
    picks: Picks
    built: Built
    measurement: Measurement | None
    spare_db: float | None  # beyond --min-snr
    shortfall: str  # in accuracy

    @property
    def size(self) -> int:
        return self.built.model.size


def search(job: Job, budget: Budget, baseline: Baseline | None) -> Found:
    if budget.max_drop is not None and baseline:
        top1_drop(measure(replace(baseline, samples=baseline.samples.select([0])), job.runner))  # refuses early
    searcher = _Search(job, budget, baseline)
    trial = searcher.smallest_accurate() if budget.judges_accuracy else None
    miss = (
        f"the budget cannot be met: the best that the options allow has {trial.shortfall}"
        if trial and trial.shortfall
        else ""
    )
    if budget.max_size is not None and not miss and (trial is None or trial.size > budget.max_size):
        accurate, trial = trial, searcher.best_within(budget.max_size)
        if trial.size > budget.max_size:
            miss = f"--max-size {budget.max_size:,} cannot be met: the smallest model has {_described(trial)}"
        elif accurate and trial.shortfall:
            miss = (
                f"the budget cannot be met: within {budget.max_size:,} bytes the best model has {trial.shortfall}, "
                f"and the accuracy asked for needs {accurate.size:,} bytes"
            )
    assert trial is not None
    if not miss:
        trial = searcher.improved(trial)
    return Found(trial.built, trial.measurement, searcher.curve(trial), list(searcher.warnings()), miss)


def _described(trial: _Trial) -> str:
    return f"{trial.size:,} bytes" + (f", at {trial.measurement.snr_db:.1f} dB" if trial.measurement else "")


class _Search:
    def __init__(self, job: Job, budget: Budget, baseline: Baseline | None) -> None:
        self._job, self._budget, self._baseline = job, budget, baseline
        self._candidates = find_candidates(job, baseline)
        self._allocator = Allocator(self._candidates.options)
        self._trials: dict[Picks, _Trial] = {}
        self._sequential: list[_Trial] = []
        self._margin = 0.0  # in dB, as last measured

    def _choices(self, picks: Picks) -> Choices:
        groups = zip(self._candidates.choices, picks, strict=True)
        chosen = {layer: choice for options, pick in groups for layer, choice in options[pick].items()}
        return {layer: chosen[layer] for layer in self._job.requests}

    def _build(self, picks: Picks) -> Built:
        return self._job.build(self._choices(picks))

    def _try(self, picks: Picks) -> _Trial:
        if picks not in self._trials:
            self._trials[picks] = self._verify(picks, self._build(picks))
        return self._trials[picks]

    def _verify(self, picks: Picks, built: Built) -> _Trial:
        measurement, spare, least = None, None, self._budget.min_snr
        if self._baseline:
            with closing(self._job.open_runner(built.model)) as runner:
                task = f"Verifying candidate {len(self._trials) + len(self._sequential) + 1}"
                measurement = measure(self._baseline, runner, self._job.progress, task)
                if least is not None and measurement.snr_db >= least:  # otherwise it fails whatever the margin
                    more = measure(self._calibrating, runner, self._job.progress, task) if self._calibrating else None
                    self._margin = measurement.snr_db - assured_snr(measurement, more)
            spare = None if least is None else measurement.snr_db - self._margin - least
        return _Trial(picks, built, measurement, spare, next(self._shortfalls(built, measurement, spare), ""))

    @cached_property
    def _calibrating(self) -> Baseline | None:
        """Samples that calibrated, to show the scatter where few were held out."""
        job, held_out = self._job, self._baseline
        if not held_out or not job.calibration or len(held_out.samples) >= _ENOUGH_SAMPLES // 2:
            return None
        samples = job.calibration.spread(_ENOUGH_SAMPLES - len(held_out.samples))
        return record_baseline(job.runner, samples, held_out.outputs, job.progress)

    def _try_sequentially(self, picks: Picks) -> _Trial | None:
        choices = self._choices(picks)
        narrow = sum(layer.elements for layer, choice in choices.items() if choice.encoding.bits == 4)
        is_worthwhile = narrow >= _LEAST_NARROW * sum(layer.elements for layer in choices)
        if not self._baseline or not is_worthwhile or not sequential.applies(self._job, choices):
            return None
        self._sequential.append(self._verify(picks, sequential.build_sequentially(self._job, choices)))
        return self._sequential[-1]

    def _holds(self, trial: _Trial) -> bool:
        return not trial.shortfall and trial.size <= (self._budget.max_size or math.inf)

    def improved(self, best: _Trial) -> _Trial:
        """Sequential calibration is too slow for every candidate. Try it on the winner, and spend what it gains."""
        trial = self._try_sequentially(best.picks)
        if not (trial and self._holds(trial) and trial.measurement and best.measurement):
            return best
        best = trial if trial.measurement.snr_db > best.measurement.snr_db else best
        is_small = sum(layer.elements for layer in self._job.requests) < _SMALL_ELEMENTS
        for _ in range(2 if is_small else 1):
            if trial is None or trial.spare_db is None:
                break
            picks = self._at(self._predicted(trial.picks) - trial.spare_db + _CLOSE_DB)
            if self._allocator.cost(picks) > _WORTH_A_TRY * self._allocator.cost(best.picks):
                break
            trial = self._try_sequentially(picks)
            best = trial if trial and self._holds(trial) else best
        return best

    def _shortfalls(self, built: Built, measurement: Measurement | None, spare: float | None) -> Iterator[str]:
        budget = self._budget
        if measurement and spare is not None and spare < 0:
            assured = measurement.snr_db - self._margin
            yield f"{measurement.snr_db:.1f} dB" + (
                f" ({assured:.1f} with the margin for so few samples)" if assured < measurement.snr_db - 0.05 else ""
            )
        if measurement and budget.max_drop is not None:
            drop, margin = top1_drop(measurement)
            if drop + margin > budget.max_drop:
                yield f"a top-1 drop of {drop:.1f} points, give or take {margin:.1f}"
        if budget.metric and budget.min_metric is not None:
            score = budget.metric(built.model.to_bytes())
            if not hasattr(score, "__float__"):
                raise OptionError(f"metric= must return a number, not {type(score).__name__}")
            if not float(score) >= budget.min_metric:
                yield f"a metric of {float(score):g}"

    def _at(self, snr_db: float) -> Picks:
        return self._allocator.within_noise(10 ** (-max(snr_db, -300) / 10))

    def _predicted(self, picks: Picks) -> float:
        return decibels(self._allocator.noise(picks))

    def smallest_accurate(self) -> _Trial:
        """Home in on the lowest predicted SNR at which the real model passes."""
        failing, passing = -math.inf, math.inf
        aim = _START_DB if self._budget.min_snr is None else self._budget.min_snr
        smallest, quietest = self._allocator.within_noise(math.inf), self._allocator.within_noise(0)
        stride, failures = _STRIDE_DB, 0
        while len(self._trials) < _TRIALS or passing == math.inf:
            trial = self._try(self._at(aim))
            predicted = self._predicted(trial.picks)
            if trial.shortfall:
                failing, failures = max(aim, predicted), failures + 1
            else:
                passing = min(aim, predicted)
            is_close = not trial.shortfall and trial.spare_db is not None and trial.spare_db < _CLOSE_DB
            if trial.picks == (quietest if trial.shortfall else smallest) or is_close or passing - failing < _CLOSE_DB:
                break
            if trial.spare_db is not None and (trial.spare_db < 0) == bool(trial.shortfall):
                # Move by as much as the prediction was off, and ever further while nothing passes.
                push = _CLOSE_DB / 2 * (2**failures if passing == math.inf else 1)
                aim = predicted - max(trial.spare_db, -30) + push
            else:
                aim, stride = failing + stride if trial.shortfall else passing - stride, stride * 1.5
            if not failing + _CLOSE_DB / 2 < aim < passing - _CLOSE_DB / 2:
                is_bracketed = math.isfinite(failing + passing)
                aim = (failing + passing) / 2 if is_bracketed else failing + 1 if trial.shortfall else passing - 1
        passed = [trial for trial in self._trials.values() if not trial.shortfall]
        return min(passed, key=self._preference) if passed else self._try(quietest)

    def _preference(self, trial: _Trial) -> float:
        return self._allocator.cost(trial.picks)

    def best_within(self, size: int) -> _Trial:
        """Costs are estimates, so the limit on them is corrected by what each model really comes to."""
        allocator = self._allocator
        picks = fitting = allocator.within_noise(math.inf)
        seen = {picks: self._build(picks).model.size}
        for _ in range(_TRIALS if seen[picks] <= size else 0):
            over = [allocator.cost(each) - 1 for each, real in seen.items() if real > size]
            picks = allocator.within_cost(min([allocator.cost(picks) + size - seen[picks], *over]))
            if picks in seen:
                break
            seen[picks] = self._build(picks).model.size
            if seen[picks] <= size:
                fitting = min(fitting, picks, key=allocator.noise)
        return self._try(fitting)

    def curve(self, chosen: _Trial) -> Curve | None:
        if not chosen.measurement:
            return None
        allocator = self._allocator
        trials = [*self._trials.values(), *self._sequential]
        measured = [CurvePoint(t.size, t.measurement.snr_db, True) for t in trials if t.measurement]
        offset = chosen.size - allocator.cost(chosen.picks)
        estimated = (
            CurvePoint(round(allocator.cost(picks) + offset), self._predicted(picks))
            for picks in allocator.frontier(_CURVE_POINTS)
            if picks not in self._trials
        )
        points = tuple(sorted((*estimated, *measured), key=lambda point: point.bytes))
        return Curve(
            "SNR (dB)",
            points,
            CurvePoint(chosen.size, chosen.measurement.snr_db, True),
            self._budget.min_snr,
            self._budget.max_size,
        )

    def warnings(self) -> Iterator[str]:
        count = len(self._baseline.samples) if self._baseline else 0
        drop = self._budget.max_drop
        if self._candidates.unseen:
            yield f"the samples do not reach {self._candidates.unseen} layer(s), so the budget does not cover them"
        if not count and not self._budget.metric:
            yield "without --data, layers were ranked by their weights' error alone, and nothing was measured"
        if drop and count * drop < 100:
            yield f"{count} samples cannot show a drop of {drop:g} points; measure on {math.ceil(100 / drop)} or more"
        elif self._budget.needs_samples and count < _FEW_SAMPLES:
            yield f"the budget was verified on only {count} sample(s); give {_FEW_SAMPLES} or more to measure on"

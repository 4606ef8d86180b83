"""The smallest model within a budget: allocate by each layer's sensitivity, verify the whole, and repeat."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from quantizer.data.samples import Samples
from quantizer.evaluation.measure import Baseline, measure, record_baseline
from quantizer.numerics.snr import decibels
from quantizer.pipeline import sequential
from quantizer.pipeline.job import Job
from quantizer.pipeline.stages import build, default_choices
from quantizer.search.allocation import Allocator, Picks
from quantizer.search.bracket import CLOSE_DB, Bracket
from quantizer.search.budget import Budget, top1_drop
from quantizer.search.candidates import find_candidates
from quantizer.search.curve import Curve, CurvePoint
from quantizer.search.found import Found
from quantizer.search.trials import Trial, Trials

_TRIALS = 8
_START_DB = 24.0  # the first aim when the budget is not in decibels: between what int4 and int8 usually give
_WORTH_A_TRY = 0.98  # of the size
_SMALL_ELEMENTS = 1 << 22
_CURVE_POINTS = 40
_FEW_SAMPLES = 16


def find_model(job: Job, budget: Budget, held_out: Samples | None, outputs: Sequence[str]) -> Found:
    """The best model within the budget or, without one, the one that the options describe."""
    baseline = record_baseline(job.reference, held_out, outputs, job.progress) if held_out else None
    if budget.is_given:
        if budget.max_drop is not None and baseline:  # refuse a model that has no classes before the long work
            top1_drop(measure(replace(baseline, samples=baseline.samples.select([0])), job.reference))
        return _Search(job, budget, baseline).run()
    choices = default_choices(job)
    built = sequential.build_sequentially(job, choices) if sequential.applies(job, choices) else build(job, choices)
    with job.runtime.load(built.model) as quantized:
        return Found(built, measure(baseline, quantized, job.progress) if baseline else None)


class _Search:
    def __init__(self, job: Job, budget: Budget, baseline: Baseline | None) -> None:
        self._job, self._budget, self._baseline = job, budget, baseline
        self._candidates = find_candidates(job, baseline)
        self._allocator = Allocator(self._candidates.options)
        self._trials = Trials(job, budget, baseline, self._candidates)

    def run(self) -> Found:
        trial, miss = self._best()
        if not miss:
            trial = self._improved(trial)
        return Found(trial.built, trial.measurement, self._curve(trial), tuple(self._warnings()), miss)

    def _best(self) -> tuple[Trial, str]:
        """And how it misses the budget, if it does."""
        limit = self._budget.max_size
        accurate = self._smallest_accurate() if self._budget.judges_accuracy else None
        if accurate and (shortfall := accurate.verdict.shortfall):
            return accurate, f"the budget cannot be met: the best that the options allow has {shortfall}"
        if accurate and accurate.size <= (limit or math.inf):
            return accurate, ""
        assert limit is not None
        trial = self._best_within(limit)
        if trial.size > limit:
            accuracy = f", at {trial.measurement.snr_db:.1f} dB" if trial.measurement else ""
            return trial, f"--max-size {limit:,} cannot be met: the smallest model has {trial.size:,} bytes{accuracy}"
        if accurate and trial.verdict.shortfall:
            return trial, (
                f"the budget cannot be met: within {limit:,} bytes the best model has {trial.verdict.shortfall}, "
                f"and the accuracy asked for needs {accurate.size:,} bytes"
            )
        return trial, ""

    def _at(self, snr_db: float) -> Picks:
        return self._allocator.within_noise(10 ** (-max(snr_db, -300) / 10))

    def _predicted(self, picks: Picks) -> float:
        return decibels(self._allocator.noise(picks))

    def _smallest_accurate(self) -> Trial:
        trials, bracket = self._trials, Bracket()
        smallest, quietest = self._allocator.within_noise(math.inf), self._allocator.within_noise(0)
        aim = _START_DB if self._budget.min_snr is None else self._budget.min_snr
        while len(trials.plain) < _TRIALS or bracket.passing == math.inf:
            trial = trials.run(self._at(aim))
            bracket.record(aim, self._predicted(trial.picks), trial.verdict)
            if trial.picks == (quietest if trial.verdict.shortfall else smallest) or bracket.is_settled(trial.verdict):
                break
            aim = bracket.next_aim(self._predicted(trial.picks), trial.verdict)
        passed = [picks for picks, trial in trials.plain.items() if not trial.verdict.shortfall]
        return trials.run(min(passed, key=self._allocator.cost, default=quietest))

    def _best_within(self, size: int) -> Trial:
        """Costs are estimates, so the limit on them is corrected by what each model really comes to."""
        allocator = self._allocator
        picks = fitting = allocator.within_noise(math.inf)
        seen = {picks: self._trials.build(picks).model.size}
        for _ in range(_TRIALS if seen[picks] <= size else 0):
            over = [allocator.cost(each) - 1 for each, real in seen.items() if real > size]
            picks = allocator.within_cost(min([allocator.cost(picks) + size - seen[picks], *over]))
            if picks in seen:
                break
            seen[picks] = self._trials.build(picks).model.size
            if seen[picks] <= size:
                fitting = min(fitting, picks, key=allocator.noise)
        return self._trials.run(fitting)

    def _holds(self, trial: Trial) -> bool:
        return not trial.verdict.shortfall and trial.size <= (self._budget.max_size or math.inf)

    def _improved(self, best: Trial) -> Trial:
        """Sequential calibration is too slow for every candidate. Try it on the winner, and spend what it gains."""
        trial = self._trials.run_sequentially(best.picks)
        if not (trial and self._holds(trial) and trial.measurement and best.measurement):
            return best
        best = trial if trial.measurement.snr_db > best.measurement.snr_db else best
        is_small = sum(layer.elements for layer in self._job.requests) < _SMALL_ELEMENTS
        for _ in range(2 if is_small else 1):
            if trial is None or trial.verdict.spare_db is None:
                break
            picks = self._at(self._predicted(trial.picks) - trial.verdict.spare_db + CLOSE_DB)
            if self._allocator.cost(picks) > _WORTH_A_TRY * self._allocator.cost(best.picks):
                break
            trial = self._trials.run_sequentially(picks)
            best = trial if trial and self._holds(trial) else best
        return best

    def _curve(self, chosen: Trial) -> Curve | None:
        if not chosen.measurement:
            return None
        allocator, budget = self._allocator, self._budget
        trials = [*self._trials.plain.values(), *self._trials.sequential]
        measured = [CurvePoint(t.size, t.measurement.snr_db, True) for t in trials if t.measurement]
        offset = chosen.size - allocator.cost(chosen.picks)
        estimated = (
            CurvePoint(round(allocator.cost(picks) + offset), self._predicted(picks))
            for picks in allocator.frontier(_CURVE_POINTS)
            if picks not in self._trials.plain
        )
        points = tuple(sorted((*estimated, *measured), key=lambda point: point.bytes))
        marked = CurvePoint(chosen.size, chosen.measurement.snr_db, True)
        return Curve("SNR (dB)", points, marked, budget.min_snr, budget.max_size)

    def _warnings(self) -> Iterator[str]:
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

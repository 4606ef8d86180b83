"""The smallest model within a budget: allocate by each layer's sensitivity, verify the whole, and repeat."""

import math
from collections.abc import Iterator

from quantizer.evaluation.measure import Baseline, Measurement
from quantizer.evaluation.metrics.base import Share
from quantizer.evaluation.outputs import Criterion
from quantizer.numerics.snr import decibels
from quantizer.pipeline.job import Job
from quantizer.search.allocation import Allocator, Picks
from quantizer.search.bracket import CLOSE_DB, Bracket
from quantizer.search.budget import Budget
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


def search(job: Job, budget: Budget, baseline: Baseline | None, spares_unjudged: bool = True) -> Found:
    """With `spares_unjudged`, a layer that has no effect on what is judged does not go below its default."""
    return _Search(job, budget, baseline, spares_unjudged).run()


class _Search:
    def __init__(self, job: Job, budget: Budget, baseline: Baseline | None, spares_unjudged: bool) -> None:
        self._job, self._budget, self._baseline = job, budget, baseline
        self._candidates = find_candidates(job, _criteria(budget, baseline), spares_unjudged)
        self._allocator = Allocator(self._candidates.options)
        self._trials = Trials(job, budget, baseline, self._candidates)

    def run(self) -> Found:
        trial, miss = self._best()
        if not miss:
            trial = self._improved(trial)
        return Found(trial.built, trial.measurement, self._curve(trial), tuple(self._warnings(trial.measurement)), miss)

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
        best = trial if self._value(trial.measurement) > self._value(best.measurement) else best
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

    def _value(self, measurement: Measurement) -> float:
        return measurement.value(self._budget.task or "snr")

    def _curve(self, chosen: Trial) -> Curve | None:
        if not chosen.measurement:
            return None
        allocator, budget = self._allocator, self._budget
        trials = [*self._trials.plain.values(), *self._trials.sequential]
        points = [CurvePoint(t.size, self._value(t.measurement), True) for t in trials if t.measurement]
        if not budget.task:  # only SNR can be predicted
            offset = chosen.size - allocator.cost(chosen.picks)
            untried = (picks for picks in allocator.frontier(_CURVE_POINTS) if picks not in self._trials.plain)
            points[:0] = [CurvePoint(round(allocator.cost(each) + offset), self._predicted(each)) for each in untried]
        points.sort(key=lambda point: point.bytes)
        marked = CurvePoint(chosen.size, self._value(chosen.measurement), True)
        least = budget.floors.get(budget.task or "snr")
        return Curve(budget.task or "SNR (dB)", tuple(points), marked, least, budget.max_size)

    def _warnings(self, measurement: Measurement | None) -> Iterator[str]:
        budget, unseen = self._budget, self._candidates.unseen
        if unseen:
            advice = "; give each signature its own, with --data SIGNATURE=PATH" * (
                len(self._job.model.entry_points) > 1
            )
            yield f"the samples do not reach {unseen} layer(s), so the budget does not cover them{advice}"
        if not measurement:
            if not budget.own:
                ranking = (
                    ""
                    if self._job.calibrator
                    else "without --data, layers were ranked by their weights' error alone, and "
                )
                yield f"{ranking}nothing was measured"
            return
        assert self._baseline
        count = len(self._baseline.samples)
        if not self._baseline.samples.stateful:
            count = min(len(output.whole.independent_terms) for output in measurement.outputs)
        drop, least = budget.max_drop, budget.floors.get(budget.task or "", 1)
        scores = measurement.scores(budget.task or "")
        counted = [s for s in scores if isinstance(s.criterion.metric, Share) and s.criterion.metric.fewest_misses]
        cases = min((score.independent_terms[:, 1].sum() for score in counted), default=math.inf)
        if drop and count * drop < 100:
            yield f"{count} samples cannot show a drop of {drop:g} points; measure on {math.ceil(100 / drop)} or more"
        elif least < 1 and cases * (1 - least) < 0.999:
            yield f"the samples hold too few cases to show {budget.task} of {least:g}; measure on more"
        elif budget.needs_samples and count < _FEW_SAMPLES:
            yield f"the budget was verified on only {count} sample(s) that differ; measure on {_FEW_SAMPLES} or more"


def _criteria(budget: Budget, baseline: Baseline | None) -> list[Criterion]:
    """What layers are ranked by: the task's metric if that is the only measure of accuracy, and else SNR as well."""
    outputs = baseline.outputs if baseline else ()
    tasks = [each for output in outputs for each in output.tasks if each.metric.name == budget.task]
    is_only_task = tasks and budget.min_snr is None and budget.max_drop is None
    return tasks if is_only_task else [*(each for output in outputs for each in output.snrs), *tasks]

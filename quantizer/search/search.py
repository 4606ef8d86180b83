"""The smallest model within a budget: allocate by each layer's sensitivity, verify the whole, and repeat."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

from quantizer.core.progress import Stage, announce
from quantizer.evaluation.measure import Baseline, Measurement
from quantizer.evaluation.metrics.base import Share
from quantizer.evaluation.metrics.kl import Kl
from quantizer.evaluation.outputs import Criterion
from quantizer.numerics.snr import decibels
from quantizer.pipeline.job import Job
from quantizer.search.allocation import Picks
from quantizer.search.bracket import CLOSE_DB, Bracket
from quantizer.search.budget import Budget
from quantizer.search.candidates import Candidates, find_candidates
from quantizer.search.curve import Curve, CurvePoint
from quantizer.search.found import Found
from quantizer.search.limits import Limits
from quantizer.search.stopwatch import Stopwatch
from quantizer.search.trials import Trial, Trials
from quantizer.search.two_bits import with_two_bits

_TRIALS = 8
_START_DB = 24.0  # the first aim when the budget is not in decibels: between what int4 and int8 usually give
_SEQUENTIAL_GAIN_DB = 0.5  # a little under what SmolLM2 gains
_WORTH_A_TRY = 0.98  # of the size
_SMALL_ELEMENTS = 1 << 22
_CURVE_POINTS = 40
_INTERRUPTED = "The search was interrupted, so a better model may meet the budget too."
_FEW_SAMPLES, _FEW_TOKENS = 16, 128
#: The measures that layers' noises add up to, with their titles.
_PREDICTED = {"snr": "SNR (dB)", Kl.name: "-10 log10 KL (dB)"}


def search(job: Job, budget: Budget, baseline: Baseline | None, spares_unjudged: bool = True) -> Found:
    """With `spares_unjudged`, a layer that has no effect on what is judged does not go below its default."""
    budget.check(job.target)
    announce(job.progress, Stage("ranking layers"))
    with ExitStack() as stack:
        stopwatch = None
        if budget.max_latency is not None:
            samples = job.calibrator.samples if job.calibrator else baseline.samples if baseline else None
            stopwatch = stack.enter_context(Stopwatch(job, samples))
        criteria = _criteria(budget, baseline)
        widened = with_two_bits(job, budget.max_size, baseline is not None)
        candidates = find_candidates(widened, criteria, spares_unjudged, budget.trades_accuracy)
        return _Search(job, budget, baseline, candidates, Limits(job, budget, candidates, stopwatch)).run()


class _Search:
    def __init__(
        self, job: Job, budget: Budget, baseline: Baseline | None, candidates: Candidates, limits: Limits
    ) -> None:
        self._job, self._budget, self._baseline = job, budget, baseline
        self._candidates, self._limits, self._allocator = candidates, limits, limits.allocator()
        self._trials = Trials(job, budget, baseline, candidates, self._announce)
        self._refinements = 2 if sum(layer.elements for layer in job.requests) < _SMALL_ELEMENTS else 1
        #: What the curve shows, and what the better of two models has more of.
        self._measure = Kl.name if baseline and baseline.samples.decoder else budget.task or "snr"
        self._aim = budget.floors.get(Kl.name if self._measure == Kl.name else "snr", _START_DB)

    def run(self) -> Found:
        try:
            return self._finished()
        except KeyboardInterrupt:
            if not (best := self._best_so_far()):
                raise
            return replace(self._found(best), is_interrupted=True).with_note(_INTERRUPTED)

    def _finished(self) -> Found:
        trial, miss = self._within_limits()
        if not miss:
            trial = self._improved(trial)
        elif trial.verdict.shortfall and trial.size <= (self._budget.max_size or 0):
            better = self._trials.run_sequentially(trial.picks)
            trial, miss = (better, "") if better and self._holds(better) else (trial, miss)
        return self._found(trial, miss)

    def _found(self, trial: Trial, miss: str = "") -> Found:
        warnings, ratio = tuple(self._warnings(trial.measurement)), self._limits.ratio(trial.built)
        return Found(trial.built, trial.measurement, self._curve(trial), warnings, miss, timed_ratio=ratio)

    def _best_so_far(self) -> Trial | None:
        """Of those known to meet the whole budget. It runs nothing, so one that has not been timed does not count."""
        budget, trials = self._budget, [*self._trials.plain.values(), *self._trials.sequential]
        holding = [x for x in trials if (budget.max_latency is None or self._limits.timed(x.built)) and self._holds(x)]

        def rank(trial: Trial) -> tuple[float, float]:
            loss = -self._value(trial.measurement) if trial.measurement else 0.0
            return (trial.size, loss) if budget.judges_accuracy else (loss, trial.size)

        return min(holding, key=rank, default=None)

    def _announce(self, is_sequential: bool) -> None:
        budget, trials, best = self._budget, self._trials, self._best_so_far()
        if is_sequential:
            stage = Stage("refining the best", len(trials.sequential), 1 + self._refinements, is_last=True)
        else:
            # A limit on time or memory starts the search again, as often as it takes.
            is_bounded = budget.max_latency is None and budget.max_arena is None
            most = _TRIALS * budget.judges_accuracy + (budget.max_size is not None) if is_bounded else None
            stage = Stage("trying candidates", len(trials.plain), most, is_last=not self._may_refine)
        announce(self._job.progress, replace(stage, best_bytes=best.size if best else None))

    @cached_property
    def _may_refine(self) -> bool:
        return self._trials.gains_sequentially(self._allocator.within_noise(math.inf))

    def _within_limits(self) -> tuple[Trial, str]:
        """The best model at the present prices, which rise until it keeps to the limits on time and memory."""
        trial, miss = self._best()
        while not miss and (excess := self._limits.excess(trial.built)):
            if not self._limits.tighten(trial.picks, trial.built, self._noise(trial)):
                subject = (
                    "the best model that meets the rest of it" if self._budget.trades_accuracy else "the best model"
                )
                return trial, f"the budget cannot be met: {subject} has {excess}"
            trial, miss = self._best_at_new_prices(trial)
            miss = miss and f"{miss}; the model that meets the rest of the budget has {excess}"
        if not miss and self._limits.relax(trial.picks, trial.built, self._noise(trial)):
            other, _ = self._best_at_new_prices(trial)
            is_better = other.size < trial.size and (self._budget.judges_accuracy or not self._budget.max_size)
            trial = other if is_better and self._holds(other) else trial
        return trial, miss

    def _noise(self, trial: Trial) -> float:
        """What a model like it may have."""
        return self._allocator.noise(trial.picks) if self._budget.trades_accuracy else math.inf

    def _best_at_new_prices(self, last: Trial) -> tuple[Trial, str]:
        self._allocator, self._aim = self._limits.allocator(), self._predicted(last.picks)
        return self._best()

    def _best(self) -> tuple[Trial, str]:
        """And how it misses the budget, if it does."""
        limit = self._budget.max_size
        if not self._budget.trades_accuracy:
            return self._trials.run(self._allocator.within_noise(math.inf)), ""
        accurate = self._smallest_accurate() if self._budget.judges_accuracy else None
        if accurate and (shortfall := accurate.verdict.shortfall):
            miss = f"the budget cannot be met: the best that the options allow has {shortfall}"
            return accurate, "; ".join([miss, *self._job.target.ways_to_accuracy])
        if accurate and accurate.size <= (limit or math.inf):
            return accurate, ""
        assert limit is not None
        trial = self._best_within(limit)
        if trial.size > limit:
            accuracy = f", at {_accuracy(trial.measurement)}" if trial.measurement else ""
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
        aim, most = self._aim, len(trials.plain) + _TRIALS
        while len(trials.plain) < most or bracket.passing == math.inf:
            trial = trials.run(self._at(aim))
            bracket.record(aim, self._predicted(trial.picks), trial.verdict)
            if trial.picks == (quietest if trial.verdict.shortfall else smallest) or bracket.is_settled(trial.verdict):
                break
            aim = bracket.next_aim(self._predicted(trial.picks), trial.verdict)
        passed = [picks for picks, trial in trials.plain.items() if not trial.verdict.shortfall]
        return trials.run(min(filter(self._limits.allows, passed), key=self._allocator.cost, default=quietest))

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
        fits = trial.size <= (self._budget.max_size or math.inf)
        return fits and not trial.verdict.shortfall and not self._limits.excess(trial.built)

    def _improved(self, best: Trial) -> Trial:
        """Sequential calibration is too slow for every candidate. Try it on the winner, and spend what it gains."""
        trial = self._trials.run_sequentially(self._hoped_for(best))
        if trial and trial.picks != best.picks:
            best = trial if self._holds(trial) else best
        elif trial and self._holds(trial) and trial.measurement and best.measurement:
            best = trial if self._value(trial.measurement) > self._value(best.measurement) else best
        else:
            return best
        for _ in range(self._refinements):
            if trial is None or trial.verdict.spare_db is None:
                break
            picks = self._at(self._predicted(trial.picks) - trial.verdict.spare_db + CLOSE_DB)
            if self._limits.size(picks) > _WORTH_A_TRY * self._limits.size(best.picks):
                break
            trial = self._trials.run_sequentially(picks)
            best = trial if trial and self._holds(trial) else best
        return best

    def _hoped_for(self, best: Trial) -> Picks:
        """A decoder takes minutes each time, so its first try already spends the gain that is usual."""
        if self._measure != Kl.name or best.verdict.spare_db is None:
            return best.picks
        picks = self._at(self._predicted(best.picks) - best.verdict.spare_db - _SEQUENTIAL_GAIN_DB)
        return min(best.picks, picks, key=self._limits.size)

    def _value(self, measurement: Measurement) -> float:
        return measurement.value(self._measure)

    def _curve(self, chosen: Trial) -> Curve | None:
        if not chosen.measurement:
            return None
        budget, limits = self._budget, self._limits

        def measured(trial: Trial, measurement: Measurement) -> CurvePoint:
            timed = limits.timed(trial.built)
            return CurvePoint(
                trial.size, self._value(measurement), True, timed or limits.time(trial.picks), bool(timed)
            )

        trials = [*self._trials.plain.values(), *self._trials.sequential]
        points = [measured(trial, trial.measurement) for trial in trials if trial.measurement]
        offset = chosen.size - limits.size(chosen.picks)
        for picks in self._allocator.frontier(_CURVE_POINTS) if self._measure in _PREDICTED else ():
            if picks not in self._trials.plain:
                points.append(
                    CurvePoint(round(limits.size(picks) + offset), self._predicted(picks), False, limits.time(picks))
                )
        points.sort(key=lambda point: point.bytes)
        least, marked = budget.floors.get(self._measure), measured(chosen, chosen.measurement)
        title = _PREDICTED.get(self._measure, self._measure)
        return Curve(title, tuple(points), marked, least, budget.max_size, budget.max_latency)

    def _warnings(self, measurement: Measurement | None) -> Iterator[str]:
        budget, unseen = self._budget, self._candidates.unseen
        if unseen:
            advice = "; give each signature its own, with --data SIGNATURE=PATH" * (
                len(self._job.model.entry_points) > 1
            )
            yield f"the samples do not reach {unseen} layer(s), so the budget does not cover them{advice}"
        if not measurement:
            if budget.max_size is not None and not budget.own:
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
        elif measurement.predictions:
            if budget.needs_samples and (tokens := measurement.predictions.count) < _FEW_TOKENS:
                yield f"the budget was verified on only {tokens} token(s); give more text"
        elif budget.needs_samples and count < _FEW_SAMPLES:
            yield f"the budget was verified on only {count} sample(s) that differ; measure on {_FEW_SAMPLES} or more"


def _accuracy(measurement: Measurement) -> str:
    return f"{measurement.snr_db:.1f} dB" if measurement.kl is None else f"a KL divergence of {measurement.kl:.3g}"


def _criteria(budget: Budget, baseline: Baseline | None) -> list[Criterion]:
    """What layers are ranked by: the task's metric if that is the only measure of accuracy, and else SNR as well.

    A decoder's are always ranked by KL.
    """
    outputs = baseline.outputs if baseline else ()
    if divergence := [each for output in outputs for each in output.tasks if isinstance(each.metric, Kl)]:
        return divergence
    tasks = [each for output in outputs for each in output.tasks if each.metric.name == budget.task]
    is_only_task = tasks and budget.min_snr is None and budget.max_drop is None
    return tasks if is_only_task else [*(each for output in outputs for each in output.snrs), *tasks]

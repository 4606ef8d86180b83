"""The one search. It serves every budget, the default, and the default's repair."""

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from quantizer.core.curve import Curve
from quantizer.core.progress import Deadline, OutOfTime
from quantizer.evaluation.subjects import FAILURES
from quantizer.pipeline.equalizing import may_equalize
from quantizer.pipeline.generated import record_of
from quantizer.recipe.rules import Generated
from quantizer.search.alternatives import lowers_any, uniform_plans
from quantizer.search.candidate import Candidate, Workshop
from quantizer.search.curve import curve_of
from quantizer.search.goal import FLOOR_DB, Clause, Goal
from quantizer.search.mixing import Mixing
from quantizer.search.stopwatch import Stopwatch
from quantizer.search.trials import Trial, Trials

#: Transforms are not worth calibrating a second time for a model that is this accurate.
_ENOUGH_DB = 30.0
#: Generated samples misjudge which channels are narrow, so they equalize only a model that is otherwise ruined.
_RUINED_DB = 10.0
#: The plain model is searched as well as the equalized one, unless the best of that is at most this much larger.
_NEARLY = 1.05
#: With more weights than these, work beyond the floor takes too long for something that nobody asked for.
_MOST_FITTED = 600_000_000


class Searched(NamedTuple):
    """The best trial of a search, and how the search went."""

    best: Trial
    miss: str | None = None  # how it misses the budget
    curve: Curve | None = None
    unseen: int = 0  # the layers that no sample reached
    stopped_by: BaseException | None = None


def search(workshop: Workshop, goal: Goal, seed: Candidate, deadline: Deadline) -> Searched:
    """Return the best model that was verified by the time that the search ended, was interrupted or ran out of time."""
    job, budget, mixes, stopped_by = workshop.job, goal.budget, list[Mixing](), None
    budget.check(job.target)
    with Stopwatch(job) if budget.max_latency is not None else nullcontext() as stopwatch:
        trials = Trials(workshop, goal, stopwatch, deadline)
        try:
            # Sequential calibration is too slow for every candidate, so a budget's search keeps it for the last.
            for at, base in enumerate(_bases(trials, replace(seed, is_sequential=not budget.is_given))):
                if at and trials.meets_budget(trials.best) and trials.best.size < _NEARLY * base.size:
                    break
                if _has_more_to_gain(trials, base):
                    _climb(trials, base.candidate)
                    mixes.append(Mixing(trials, base.candidate))
                    mixes[-1].run()
            _fit(trials, next(iter(trials.values())))
        except (KeyboardInterrupt, OutOfTime, *FAILURES) as stop:
            if not _can_end(trials, stop):
                raise
            stopped_by = stop
        finally:
            deadline.is_armed = False
    best, mixing = trials.best, mixes[-1] if mixes else None
    curve = curve_of(trials, mixing) if budget.is_given else None
    return Searched(best, _miss(trials, stopped_by), curve, mixing.alternatives.unseen if mixing else 0, stopped_by)


def _bases(trials: Trials, seed: Candidate) -> list[Trial]:
    """Try the seed and, where it needs them, the transforms that change no encoding. Return those to go on from."""
    workshop, goal, job = trials.workshop, trials.goal, trials.workshop.job
    if job.recipe.equalize and may_equalize(job) and workshop.equalized:
        return [trials.evaluate(replace(seed, is_equalized=True))]
    best = plain = trials.evaluate(seed)
    if goal.clauses and may_equalize(job):
        enough_db = _RUINED_DB if job.calibrators[0].samples.is_generated else _ENOUGH_DB
        if _snr_db(trials, plain) < enough_db and workshop.equalized:
            best = min(best, trials.evaluate(replace(seed, is_equalized=True)), key=lambda trial: trial.noise)
    is_hybrid = any(each.scheme == "hybrid" and each.bits == 8 for each in seed.encodings)
    if is_hybrid and (smoothed := _records(trials, best, fits_weights=False)):
        candidate = replace(best.candidate, generated=smoothed, needs_smoothing=True)
        best = min(best, trials.evaluate(candidate), key=lambda trial: trial.noise)
    # Equalization adds some bytes and operators, which a budget may have no room for.
    return [best, plain] if best.candidate.is_equalized else [best]


def _has_more_to_gain(trials: Trials, base: Trial) -> bool:
    """The default stops at a plain result that reaches its floor, but takes one that needed repair further."""
    goal = trials.goal
    if goal.budget.trades_accuracy or trials.excess(base):
        return True
    is_repaired = bool(base.candidate.generated) and _is_near_floor(base)
    return bool(goal.promotions and (_to_improve(trials, base) or is_repaired))


def _climb(trials: Trials, base: Candidate) -> None:
    """Try ever more precise uniform plans until one is accurate enough, to have a model to fall back on soon."""
    job, trial = trials.workshop.job_for(base), trials[base]
    for plan in uniform_plans(job, trials.goal, base.choices(job)):
        if (trial.shortfall or trial.below_floor) and not lowers_any(plan, base.choices(job)):
            trial = trials.evaluate(base.with_choices(job, plan))


def _fit(trials: Trials, plain: Trial) -> None:
    """Fit the weights of a model that was below the floor to generated samples, unless it is now well above it."""
    best = trials.best
    is_wanted = trials.workshop.job.elements <= _MOST_FITTED and (best.below_floor or _is_near_floor(best))
    if is_wanted and (fitted := _records(trials, plain, fits_weights=True)):
        generated = tuple((dict(best.candidate.generated) | dict(fitted)).items())
        trials.evaluate(replace(best.candidate, generated=generated, is_sequential=True))


def _to_improve(trials: Trials, trial: Trial) -> list[Clause]:
    return trial.improvable if trials.workshop.job.elements <= _MOST_FITTED else trial.below_floor


def _is_near_floor(trial: Trial) -> bool:
    return bool(trial.noise > 10 ** ((FLOOR_DB - _ENOUGH_DB) / 10))


def _records(trials: Trials, trial: Trial, fits_weights: bool) -> tuple[tuple[str, Generated], ...]:
    """Return the generated samples that could calibrate the models in which the trial is below the floor."""
    clauses = trial.below_floor if fits_weights else _to_improve(trials, trial)
    poor = {clause.subject.member for clause in clauses if clause.subject}
    return tuple(
        (member, record_of(sources, False, fits_weights))
        for member, sources in trials.goal.sources.items()
        if member in poor and (not fits_weights or all(source.is_sure for source in sources))
    )


def _snr_db(trials: Trials, trial: Trial) -> float:
    measured = (trials.workshop.measure(trial.candidate, x.baseline) for x in trials.goal.clauses if x.baseline)
    return min((each.snr_db for each in measured), default=math.inf)


def _can_end(trials: Trials, stop: BaseException) -> bool:
    """Tell whether the best model so far can be given, now that this has stopped the search."""
    budget = trials.goal.budget
    if not trials or isinstance(stop, OutOfTime):
        return bool(trials)
    if isinstance(stop, KeyboardInterrupt):
        return budget.is_given and trials.meets_budget(trials.best)
    # A repair that nobody asked for must not fail the run.
    return not budget.is_given and all(x.subject and x.subject.source for x in trials.goal.clauses)


def _miss(trials: Trials, stopped_by: BaseException | None) -> str | None:
    best, budget = trials.best, trials.goal.budget
    if trials.meets_budget(best):
        return None
    has = best.shortfall or f"{best.size:,} bytes"
    if best.size <= trials.max_size and not best.shortfall:
        is_arena = (best.built.arena_bytes or 0) > (budget.max_arena or math.inf)
        has = (
            f"an arena of {best.built.arena_bytes:,} bytes"
            if is_arena
            else f"{best.timed_ratio:.2f} times the float model's time"
        )
    if stopped_by:
        return f"--time-limit ended the search before any model met the budget: the closest has {has}"
    if best.size > trials.max_size:
        smallest = f"the smallest model has {best.size:,} bytes{_at(trials, best)}"
        return f"--max-size {budget.max_size:,} cannot be met: {smallest}"
    if not best.shortfall:
        subject = "the best model that meets the rest of it" if budget.trades_accuracy else "the best model"
        return f"the budget cannot be met: {subject} has {has}"
    if sizes := [trial.size for trial in trials.values() if not trial.shortfall]:
        return (
            f"the budget cannot be met: within {budget.max_size:,} bytes the best model has {has}, "
            f"and the accuracy asked for needs {min(sizes):,} bytes"
        )
    miss = f"the budget cannot be met: the best that the options allow has {has}"
    return "; ".join([miss, *trials.workshop.job.target.ways_to_accuracy])


def _at(trials: Trials, trial: Trial) -> str:
    if not (baseline := next((x.baseline for x in trials.goal.clauses if x.budget and x.baseline), None)):
        return ""
    measured = trials.workshop.measure(trial.candidate, baseline)
    return f", at {measured.snr_db:.1f} dB" if measured.kl is None else f", at a KL divergence of {measured.kl:.3g}"

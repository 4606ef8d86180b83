"""Holding candidates to a goal, and the one rule by which the better of two is chosen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from quantizer.core.progress import Deadline, Stage, announce
from quantizer.graph.float_passes import SMOOTHING
from quantizer.pipeline.rewriting import Built
from quantizer.search.candidate import Candidate, Workshop
from quantizer.search.cost import Costs
from quantizer.search.goal import NOISE_PRICE, Clause, Goal
from quantizer.search.judge import Reading, own_shortfall
from quantizer.search.stopwatch import Stopwatch

#: Equalization and smoothing add operators, so they have to gain half a decibel.
_TRANSFORM_HANDICAP = 10 ** (0.5 / 10)


@dataclass(frozen=True, eq=False)
class Trial:
    candidate: Candidate
    built: Built
    readings: Mapping[Clause, Reading]
    noise: float  # over that at the floors
    timed_ratio: float | None = None  # its time over the float model's, if there is a budget for that

    @property
    def size(self) -> int:
        return self.built.model.size

    @property
    def shortfall(self) -> str | None:
        """What it has instead of the accuracy that the user asked for."""
        return next((x.shortfall for clause, x in self.readings.items() if clause.budget and x.shortfall), None)

    @property
    def spare_db(self) -> float | None:
        """About how much more noise the user's budget would allow it."""
        spares = (x.spare_db for clause, x in self.readings.items() if clause.budget and x.spare_db is not None)
        return min(spares, default=None)

    @property
    def below_floor(self) -> list[Clause]:
        return [clause for clause, each in self.readings.items() if clause.budget is None and each.shortfall]

    @property
    def improvable(self) -> list[Clause]:
        """Those below the floor, and those above it that are worth some work."""
        return [clause for clause, each in self.readings.items() if each.is_improvable]


class Trials(dict[Candidate, Trial]):
    """Those made so far, in order."""

    def __init__(self, workshop: Workshop, goal: Goal, stopwatch: Stopwatch | None, deadline: Deadline) -> None:
        super().__init__()
        self.workshop, self.goal, self.stopwatch, self._deadline = workshop, goal, stopwatch, deadline
        self._stage = Stage("preparing")
        self._ranks: dict[Trial, tuple[float, ...]] = {}

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.workshop.job)

    @property
    def best(self) -> Trial:
        return min(self.values(), key=self.rank)

    @property
    def max_size(self) -> float:
        return self.goal.budget.max_size or math.inf

    def evaluate(self, candidate: Candidate) -> Trial:
        """Build and measure a candidate, unless that has been done. What is slow to tell is asked last, if at all."""
        if candidate not in self:
            self.announce(self._stage)
            built, measure = self.workshop.build(candidate), partial(self.workshop.measure, candidate)
            is_smoothed = candidate.needs_smoothing and any(each.name == SMOOTHING for each in built.passes)
            readings = {clause: clause.read(measure, is_smoothed) for clause in self.goal.clauses}
            # Where the user trades accuracy, the noise of what the budget does not cover is not for sale.
            noises = [x.noise(measure) for x in readings if x.budget or not self.goal.budget.trades_accuracy]
            handicap = _TRANSFORM_HANDICAP if candidate.is_equalized or candidate.generated else 1
            trial = Trial(candidate, built, readings, handicap * max(noises, default=0))
            if not trial.shortfall and (own := own_shortfall(self.goal.budget, built.model)):
                readings |= {clause: Reading(own) for clause in readings if clause.budget}
            if self.stopwatch and not trial.shortfall:
                trial = replace(trial, timed_ratio=self.stopwatch.ratio(built.model))
            self[candidate] = trial
            self._stage, self._deadline.is_armed = replace(self._stage, tried=self._stage.tried + 1), True
        return self[candidate]

    def announce(self, stage: Stage) -> None:
        """Tell the progress display where a budget's search is."""
        self._stage = stage
        if self.goal.budget.is_given:
            best = self.best if self and self.meets_budget(self.best) else None
            announce(self.workshop.job.progress, replace(stage, best_bytes=best.size if best else None))

    def excess(self, trial: Trial) -> float:
        """Return the share by which it passes the limits on time and working memory, or 0."""
        budget = self.goal.budget
        pairs = (trial.built.arena_bytes, budget.max_arena), (trial.timed_ratio, budget.max_latency)
        return max([0.0, *(value / limit - 1 for value, limit in pairs if value and limit)])

    def meets_budget(self, trial: Trial) -> bool:
        return trial.size <= self.max_size and not trial.shortfall and not self.excess(trial)

    def cost(self, candidate: Candidate) -> float:
        return self.costs.in_bytes(candidate.choices(self.workshop.job))

    def rank(self, trial: Trial) -> tuple[float, ...]:
        """Return what sorts the best first: by the budget's size, accuracy and other limits, the floor, and worth."""
        if len(self) == 1:
            return ()
        if trial not in self._ranks:
            misses = max(trial.size - self.max_size, 0), 1 + trial.noise if trial.shortfall else 0, self.excess(trial)
            is_plain = not self.workshop.is_fitted(trial.candidate)  # real samples gain from it, though no figure does
            self._ranks[trial] = *misses, len(trial.below_floor), is_plain, *self._worth(trial)
        return self._ranks[trial]

    def _worth(self, trial: Trial) -> tuple[float, ...]:
        budget, cost = self.goal.budget, self.cost(trial.candidate)
        if budget.judges_accuracy:
            return cost, trial.noise
        if budget.max_size is not None:  # with nothing to measure on, more bytes stand for less noise
            return trial.noise, -cost
        return (cost + NOISE_PRICE * self.costs.size * trial.noise,)

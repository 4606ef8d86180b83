"""What the allocator is told that each choice costs. Those that break `--max-latency` or `--max-arena` get dearer."""

from collections.abc import Callable, Mapping

import numpy as np

from quantizer.pipeline.job import Job
from quantizer.search.allocation import Allocator, Options, Picks
from quantizer.search.alternatives import Alternatives
from quantizer.search.cost import Cost, Costs
from quantizer.search.goal import Clause, Goal
from quantizer.search.trials import Trial

#: Timing the same two models again moves their ratio by about this much, so the search aims that far below the limit.
_TIMING_NOISE = 0.03
#: The dearest that time gets, in model sizes for the float model's time. Beyond it, bytes no longer count.
_HIGHEST_PRICE = 1e3
#: The default counts at least this share of the size for a promotion, so that it changes only layers that matter.
_LEAST_FOR_A_PROMOTION = 1e-3
_BISECTIONS = 12
_BANNED = 1e12


class Prices:
    def __init__(self, goal: Goal, alternatives: Alternatives, costs: Costs, job: Job, base: Job) -> None:
        """`job` has the alternatives' layers, and `base` those that `costs` knows. Equalization makes them differ."""
        self._goal, self._alternatives, self._size = goal, alternatives, costs.size
        twins = dict(zip(job.requests, base.requests, strict=True))
        groups = ([{twins[x]: y for x, y in each.items()} for each in own] for own in alternatives.choices)
        self._costs = [np.array(list(map(costs.of, own)), float) for own in groups]  # (choices, the fields of a Cost)
        self._of_time, self._highest = costs.price_of_time, _HIGHEST_PRICE * (1 + costs.size)
        self._widest = np.inf  # the largest arena that is allowed, for a group that can do with less
        self._predictions = {1.0: 1.0}  # by the ratio that was measured; the float model's is known
        self._too_low, self._misses = 0.0, 0

    def allocator(self, aims: Mapping[Clause, float], of_time: float | None = None, of_noise: float = 0) -> Allocator:
        """Return one whose noise is 1 where a clause is predicted to lie that many decibels above its floors."""
        alternatives, options = self._alternatives, []
        floors = [x.floors_db[: at.stop - at.start] for x, at in alternatives.columns.items()]
        ends = (np.clip(aims[x] + own, -300, 300) for x, own in zip(alternatives.columns, floors, strict=True))
        scales, at_floors = (10 ** (np.concatenate([[], *each]) / 10) for each in (ends, floors))
        for noises, start, (size, time, arena) in zip(
            alternatives.noises, alternatives.start, (each.T for each in self._costs), strict=True
        ):
            prices = size + (self._of_time if of_time is None else of_time) * time
            if not self._goal.budget.is_given:
                is_promotion = np.arange(len(prices)) != start
                prices = np.maximum(prices, prices[start] + _LEAST_FOR_A_PROMOTION * self._size * is_promotion)
            if of_noise and len(at_floors):
                prices = prices + of_noise * self._size * (noises * at_floors).mean(1)
            banned = _BANNED * (arena > max(self._widest, arena.min()))
            scaled = noises * scales if len(scales) else np.zeros((len(prices), 1))
            options.append(Options(prices + banned, scaled + banned[:, None]))
        return Allocator(options)

    def cost(self, picks: Picks) -> Cost:
        chosen = np.array([each[pick] for each, pick in zip(self._costs, picks, strict=True)]).reshape(-1, 3)
        return Cost(float(chosen[:, 0].sum()), float(chosen[:, 1].sum()), int(chosen[:, 2].max(initial=0)))

    def tighten(self, picks: Picks, trial: Trial, at_price: Callable[[float], Picks]) -> bool:
        """Change the prices so that a model like the trial should keep to the limits. Return False if they cannot.

        `at_price` gives the picks that would take its place at a price of time.
        """
        if (trial.built.arena_bytes or 0) > (self._goal.budget.max_arena or np.inf):
            arenas = ((each[pick, 2], each[:, 2].min()) for each, pick in zip(self._costs, picks, strict=True))
            widest, before = max((chosen for chosen, least in arenas if chosen > least), default=0), self._widest
            self._widest = min(widest - 1, before)
            return 0 < widest <= before
        if self._of_time >= self._highest:
            return False
        self._too_low, self._misses = self._of_time, self._misses + 1
        self._of_time = self._fitting_price(picks, trial, at_price)
        return True

    def relax(self, picks: Picks, trial: Trial, at_price: Callable[[float], Picks]) -> bool:
        """Lower the price again if a trial with time to spare shows that it rose too far. Return whether it did."""
        if not self._misses or trial.timed_ratio is None:
            return False
        self._of_time = self._fitting_price(picks, trial, at_price)
        return self.cost(at_price(self._of_time)).bytes < self.cost(picks).bytes

    def _fitting_price(self, picks: Picks, trial: Trial, at_price: Callable[[float], Picks]) -> float:
        """Return the lowest at which such a model should be quick enough, going by those timed so far."""
        ratio, limit = trial.timed_ratio, self._goal.budget.max_latency
        assert ratio is not None and limit is not None
        self._predictions[ratio] = 1 + self.cost(picks).time
        aim = limit * (1 - _TIMING_NOISE * self._misses**2)  # each further miss aims lower
        measured = sorted(self._predictions)
        wanted = aim + np.interp(aim, measured, [self._predictions[each] - each for each in measured])
        low, high = max(self._too_low, 1e-7 * self._highest), self._highest
        for _ in range(_BISECTIONS):
            middle = (low * high) ** 0.5
            low, high = (low, middle) if 1 + self.cost(at_price(middle)).time <= wanted else (middle, high)
        return float(high)

"""Holding a search to `--max-latency` and `--max-arena`, by making the choices that break them dearer."""

from collections.abc import Mapping

import numpy as np

from quantizer.core.encoding import UNCHANGED, Encoding
from quantizer.core.layers import Layer
from quantizer.numerics import Array
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.rewriting import Built
from quantizer.pipeline.stages import default_choices
from quantizer.search.allocation import Allocator, Options, Picks
from quantizer.search.budget import Budget
from quantizer.search.candidates import Candidates
from quantizer.search.stopwatch import Stopwatch

#: Without a budget for time, adding the float model's whole time has to save this share of the default's size. So a
#: slow form goes where it saves much, as in a late layer with many weights, and not where it saves little.
_SIZE_FOR_TIME = 0.05
#: Timing the same two models again moves their ratio by about this much, so the search aims that far below the limit.
_TIMING_NOISE = 0.03
#: The dearest that time gets, in model sizes for the float model's time. Beyond it, bytes no longer count.
_HIGHEST_PRICE = 1e3
_BISECTIONS = 12
_WORTH_A_TRY = 0.99  # of the size
_BANNED = 1e12
_ACTIVATION_BYTES = {"int8": 1, "int16x8": 2}


class Limits:
    """The prices of the candidates. They start as bytes with a small charge for time."""

    def __init__(self, job: Job, budget: Budget, candidates: Candidates, stopwatch: Stopwatch | None) -> None:
        self._budget, self._candidates, self._stopwatch = budget, candidates, stopwatch
        self._footprints = [np.array([_footprint(job, each) for each in options]) for options in candidates.choices]
        timed = stopwatch.layer_times(candidates.plans) if stopwatch else {}
        #: For each group and choice, the time that it adds, as a share of the float model's.
        self._times = _added_times(job, candidates, timed)
        self._price = _price_of_time(job)
        self._highest = _HIGHEST_PRICE * (1 + sum(each.costs.min() for each in candidates.options))
        self._widest = np.inf  # the largest footprint that is allowed, for a group that can do with less
        self._ratios: dict[Built, float] = {}
        self._predictions = {1.0: 1.0}  # by the ratio that was measured; the float model's is known
        self._too_low, self._misses = 0.0, 0

    def allocator(self, price: float | None = None) -> Allocator:
        options = []
        for group, times, footprints in zip(self._candidates.options, self._times, self._footprints, strict=True):
            banned = _BANNED * self._banned(footprints)
            prices = group.costs + (self._price if price is None else price) * times
            options.append(Options(prices + banned, group.noises + banned[:, None]))
        return Allocator(options)

    def allows(self, picks: Picks) -> bool:
        return not any(self._banned(each)[pick] for each, pick in zip(self._footprints, picks, strict=True))

    def _banned(self, footprints: Array) -> Array:
        return np.asarray(footprints > max(self._widest, footprints.min()))

    def size(self, picks: Picks) -> float:
        return float(sum(group.costs[pick] for group, pick in zip(self._candidates.options, picks, strict=True)))

    def time(self, picks: Picks) -> float:
        """Predicted, over the float model's."""
        return 1 + float(sum(times[pick] for times, pick in zip(self._times, picks, strict=True)))

    def ratio(self, built: Built) -> float | None:
        """Measured, if there is a budget for it."""
        if self._stopwatch and built not in self._ratios:
            self._ratios[built] = self._stopwatch.ratio(built.model)
        return self._ratios.get(built)

    def timed(self, built: Built) -> float | None:
        """`ratio`, if it has been measured already."""
        return self._ratios.get(built)

    def excess(self, built: Built) -> str:
        """What the model has beyond the limits; empty if it keeps to them."""
        if self._needs_too_much_memory(built):
            return f"an arena of {built.arena_bytes:,} bytes"
        ratio = self.ratio(built)
        return f"{ratio:.2f} times the float model's time" if ratio and ratio > (self._budget.max_latency or 0) else ""

    def tighten(self, picks: Picks, built: Built, noise: float) -> bool:
        """Change the prices so that a model within `noise` should keep to the limits. False if they cannot change."""
        if self._needs_too_much_memory(built):
            was_allowed, chosen = self.allows(picks), zip(self._footprints, picks, strict=True)
            raised = [each[pick] for each, pick in chosen if each[pick] > each.min()]
            self._widest = max(raised, default=0) - 1
            return was_allowed and bool(raised)
        if self._price >= self._highest:
            return False
        self._too_low, self._misses = self._price, self._misses + 1
        self._price = self._fitting_price(picks, built, noise)
        return True

    def relax(self, picks: Picks, built: Built, noise: float) -> bool:
        """Lower the price again if a model with time to spare shows that it rose too far. False if it did not."""
        if not self._misses:
            return False
        self._price = self._fitting_price(picks, built, noise)
        return self.size(self.allocator().within_noise(noise)) < _WORTH_A_TRY * self.size(picks)

    def _fitting_price(self, picks: Picks, built: Built, noise: float) -> float:
        """The lowest at which a model within `noise` should be quick enough, going by the models timed so far."""
        ratio, limit = self.ratio(built), self._budget.max_latency
        assert ratio is not None and limit is not None
        self._predictions[ratio] = self.time(picks)
        aim = limit * (1 - _TIMING_NOISE * self._misses**2)  # each further miss aims lower
        measured = sorted(self._predictions)
        wanted = aim + np.interp(aim, measured, [self._predictions[each] - each for each in measured])
        low, high = max(self._too_low, 1e-7 * self._highest), self._highest
        for _ in range(_BISECTIONS):
            middle = (low * high) ** 0.5
            fits = self.time(self.allocator(middle).within_noise(noise)) <= wanted
            low, high = (low, middle) if fits else (middle, high)
        return float(high)

    def _needs_too_much_memory(self, built: Built) -> bool:
        return self._budget.max_arena is not None and (built.arena_bytes or 0) > self._budget.max_arena


def _added_times(job: Job, candidates: Candidates, timed: Mapping[tuple[Layer, Encoding], float]) -> list[Array]:
    def time(layer: Layer, encoding: Encoding) -> float:
        return job.target.time(layer, layer.encoding if encoding == UNCHANGED else encoding, job.model.work(layer))

    whole = sum(time(layer, UNCHANGED) for layer in job.model.layers) or 1.0

    def added(layer: Layer, encoding: Encoding) -> float:
        estimate = (time(layer, encoding) - time(layer, UNCHANGED)) / whole
        # What runs the float kernel takes the float time. Timing it would only add noise.
        return timed.get((layer, encoding), estimate) if estimate else 0.0

    return [
        np.array([sum(added(layer, choice.encoding) for layer, choice in each.items()) for each in options])
        for options in candidates.choices
    ]


def _price_of_time(job: Job) -> float:
    """The bytes that the float model's whole time is worth."""
    if job.target.has_integer_ends and job.target.is_timed_here:
        return 0.0  # such a model is meant for an accelerator, whose rates are not the processor's
    return _SIZE_FOR_TIME * sum(
        job.target.size(x, each.encoding) for x, each in default_choices(job).items() if x.weights
    )


def _footprint(job: Job, choices: Choices) -> int:
    """The bytes that the largest of the layers needs while it runs. A microcontroller unpacks int4 weights first."""
    works = ((job.model.work(layer), choice.encoding) for layer, choice in choices.items())
    return max(w.elements * _ACTIVATION_BYTES.get(e.scheme, 4) + w.weights * e.is_packed for w, e in works)

"""Spending bytes where they remove the most noise. Noise from different layers is taken to add up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantizer.numerics import Array

#: For each group of layers, the position of its chosen option.
Picks = tuple[int, ...]
_TRIALS = 24
_REWEIGHTINGS = 4


@dataclass(frozen=True)
class Options:
    """The ways to encode one group of layers."""

    costs: Array  # (options,)
    noises: Array  # (options, outputs), each relative to that output's signal


class Allocator:
    """A multiple-choice knapsack, solved greedily along each group's convex hull and then tidied."""

    def __init__(self, groups: Sequence[Options]) -> None:
        widest = max((len(group.costs) for group in groups), default=1)
        outputs = groups[0].noises.shape[1] if groups else 1
        # Groups with fewer options repeat their last, so that all fit one array.
        columns = [np.minimum(np.arange(widest), len(group.costs) - 1) for group in groups]
        pairs = list(zip(groups, columns, strict=True))
        self._costs = np.array([group.costs[at] for group, at in pairs], float).reshape(-1, widest)
        self._noises = np.array([group.noises[at] for group, at in pairs], float).reshape(-1, widest, outputs)
        self._rows = np.arange(len(groups))

    def cost(self, picks: Picks) -> float:
        return float(self._costs[self._rows, list(picks)].sum())

    def noise(self, picks: Picks) -> float:
        """The worst output's."""
        return float(self._totals(np.array(picks, int)).max())

    def _totals(self, picks: Array) -> Array:
        totals: Array = self._noises[self._rows, picks].sum(0)
        return totals

    def within_noise(self, limit: float) -> Picks:
        """The cheapest picks found that keep every output within the limit, or else the quietest."""
        weights, found = np.ones(self._noises.shape[2]), []
        for _ in range(_REWEIGHTINGS if len(weights) > 1 else 1):
            path = self._path(weights)
            picks = path.after(int(np.argmax(path.worst <= max(limit, path.worst.min()))))
            # Outputs that are well within the limit should not attract bytes.
            totals = self._totals(picks)
            weights = weights * np.clip(totals / max(totals.max(), 1e-300), 0.05, 1)
            found.append(tuple(self._trimmed(picks, limit).tolist()))
        return min(found, key=lambda picks: (max(self.noise(picks), limit), self.cost(picks)))

    def within_cost(self, limit: float) -> Picks:
        """The quietest picks found within the limit, or else the cheapest."""
        best = self.within_noise(np.inf)
        if self.cost(quietest := self.within_noise(0)) <= limit:
            return quietest
        high = np.log(max(self.noise(best), 1e-30))
        low = np.log(max(self.noise(quietest), 1e-30))
        for _ in range(_TRIALS if self.cost(best) <= limit else 0):
            middle = (low + high) / 2
            picks = self.within_noise(np.exp(middle))
            if self.cost(picks) <= limit:
                best, high = min(best, picks, key=self.noise), middle
            else:
                low = middle
        return tuple(self._filled(np.array(best, int), limit).tolist())

    def frontier(self, points: int) -> list[Picks]:
        """Picks from the cheapest to the quietest, spread over that range."""
        path = self._path(np.ones(self._noises.shape[2]))
        steps = np.unique(np.linspace(0, len(path.moves), points).round().astype(int))
        return [tuple(path.after(int(step)).tolist()) for step in steps]

    def _path(self, weights: Array) -> "_Path":
        noise, rows = self._noises @ weights, self._rows
        start = np.where(self._costs == self._costs.min(1, keepdims=True), noise, np.inf).argmin(1)
        at, ceiling = start, np.full(len(rows), np.inf)
        steps = []
        for _ in range(noise.shape[1] - 1):
            removed, spent = noise[rows, at, None] - noise, self._costs - self._costs[rows, at, None]
            rate = np.where((removed > 0) & (spent > 0), removed / np.maximum(spent, 1e-9), 0)
            to = np.where(rate.max(1) > 0, rate.argmax(1), at)
            ceiling = np.minimum(ceiling, rate.max(1))  # so that rounding cannot put a group's steps out of order
            steps.append(np.column_stack([ceiling, rows, at, to])[to != at])
            at = to
        table = np.concatenate([np.empty((0, 4)), *steps])
        moves = table[np.argsort(-table[:, 0], kind="stable"), 1:].astype(int)
        group, source, to = moves.T
        # Summed from the quiet end, where a running difference would drown in the rounding of the loud end.
        removed = (self._noises[group, source] - self._noises[group, to])[::-1]
        totals = np.cumsum([self._totals(at), *removed], axis=0)[::-1]
        return _Path(start, moves, totals.max(1))

    def _filled(self, picks: Array, limit: float) -> Array:
        """Spend what is left of a limit on cost, the best bargains first."""
        noise, left = self._noises.sum(2), limit - self._costs[self._rows, picks].sum()
        spent, removed = self._costs - self._costs[self._rows, picks, None], noise[self._rows, picks, None] - noise
        # Bytes are not spent where they would make no difference that anyone could measure.
        groups, options = np.nonzero((spent > 0) & (spent <= left) & (removed > 1e-3 * self._totals(picks).sum()))
        for index in np.argsort(spent[groups, options] / removed[groups, options], kind="stable"):
            group, option = groups[index], options[index]
            extra = self._costs[group, option] - self._costs[group, picks[group]]
            if extra <= left and noise[group, option] < noise[group, picks[group]]:
                picks[group], left = option, left - extra
        return picks

    def _trimmed(self, picks: Array, limit: float) -> Array:
        """The last step can overshoot by much. Spend what it left over on savings, the best bargains first."""
        picks, totals = picks.copy(), self._totals(picks)
        saved = self._costs[self._rows, picks, None] - self._costs
        added = (self._noises - self._noises[self._rows, picks, None]).max(2)
        groups, options = np.nonzero((saved > 0) & (added <= limit - totals.min()))
        for index in np.argsort(added[groups, options] / saved[groups, options], kind="stable"):
            group, option = groups[index], options[index]
            after = totals + self._noises[group, option] - self._noises[group, picks[group]]
            if self._costs[group, option] < self._costs[group, picks[group]] and after.max() <= limit:
                picks[group], totals = option, after
        return picks


@dataclass(frozen=True)
class _Path:
    """Single changes that lead from the cheapest picks to the quietest, best value first."""

    start: Array
    moves: Array  # group, option before, option after
    worst: Array  # the worst output's noise before any move, and after each

    def after(self, count: int) -> Array:
        picks = self.start.copy()
        for group, _, option in self.moves[:count].tolist():
            picks[group] = option
        return picks

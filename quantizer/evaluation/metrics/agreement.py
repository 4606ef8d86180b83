"""The metrics of an output that holds ids, such as classes or tokens. One id is no nearer to the next than to any."""

import math
from collections.abc import Callable

import numpy as np

from quantizer.evaluation.metrics.base import Fit, Share
from quantizer.evaluation.metrics.snr import Snr
from quantizer.evaluation.metrics.top1 import Top1
from quantizer.evaluation.profile import Profile
from quantizer.numerics import Array
from quantizer.numerics.snr import SNR_LIMIT_DB

_NINE_IN_TEN = 1.28  # standard errors
#: Returns how many decisions two outputs hold, and how many of those differ.
Counting = Callable[[Array, Array], tuple[float, float]]


def elements(expected: Array, actual: Array) -> tuple[float, float]:
    """Count each id by itself or, in lists of different lengths, each row wherever it stands."""
    if expected.size != actual.size:
        return _rows_anywhere(expected, actual)
    return expected.size, int(np.count_nonzero(expected.reshape(-1) != actual.reshape(-1)))


def sequences(expected: Array, actual: Array) -> tuple[float, float]:
    """Count each row as one decision, since all that follows a changed token changes with it."""
    rows = max(math.prod(expected.shape[:-1]), 1)
    if expected.shape != actual.shape:
        return rows, rows
    return rows, int(np.count_nonzero((expected != actual).reshape(rows, -1).any(1)))


def sets(expected: Array, actual: Array) -> tuple[float, float]:
    """Count the ids that a row has lost, in any order, since a TopK's near ties change places at the least error."""
    if expected.shape != actual.shape or not expected.ndim:
        return elements(expected, actual)
    rows = zip(*(each.reshape(-1, max(each.shape[-1], 1)) for each in (expected, actual)), strict=True)
    return expected.size, sum(int(np.count_nonzero(~np.isin(first, second))) for first, second in rows)


def _rows_anywhere(expected: Array, actual: Array) -> tuple[float, float]:
    width = expected.shape[-1] if expected.ndim > 1 and expected.shape[-1:] == actual.shape[-1:] else 1
    first, second = (set(map(tuple, each.reshape(-1, max(width, 1)).tolist())) for each in (expected, actual))
    total = max(len(first), len(second), 1)
    return total, max(len(first - second), len(second - first), int(expected.size != actual.size))


def counting_for(operators: tuple[str, ...]) -> Counting:
    """Return what suits ids that these operators made."""
    if any(word in each for each in operators[:1] for word in ("SEARCH", "SAMPLING", "LOOP", "WHILE")):
        return sequences
    if any("SUPPRESSION" in each for each in operators[:1]):
        return _rows_anywhere
    return sets if any(each.startswith("TOPK") for each in operators[:1]) else elements


class Agreement(Snr):
    """It stands for the SNR. Decisions flip in proportion to the noise's amplitude, so a tenth of them is 20 dB."""

    def __init__(self, counting: Counting) -> None:
        self._counting = counting

    def aligned(self, expected: Array, actual: Array) -> tuple[Array, Array]:
        length = max(expected.size, actual.size)
        first, second = (np.pad(each.reshape(-1), (0, length - each.size)) for each in (expected, actual))
        return (expected, actual) if expected.size == actual.size else (first, second)

    def compare(self, expected: Array, actual: Array) -> tuple[float, float]:
        return self._counting(expected, actual)

    def estimate(self, terms: Array) -> float:
        return min(2 * super().estimate(terms), SNR_LIMIT_DB)

    def lower_bound(self, terms: Array) -> float:
        """The samples that changed are taken as a Poisson count, whose bound is Wilson and Hilferty's."""
        changed = terms[:, 1]
        if not changed.any():
            return SNR_LIMIT_DB
        count = float(changed.sum() ** 2 / np.square(changed).sum())
        most = (count + 1) * (1 - 1 / (9 * (count + 1)) + _NINE_IN_TEN / (3 * math.sqrt(count + 1))) ** 3
        return self.estimate(terms) - 20 * math.log10(most / count)

    def view(self, values: Array) -> Array:
        """Unlike ids get unrelated values, so that the squared error counts them."""
        return np.asarray(np.cos(values * np.float64(1 << 20)))


class SameIds(Share):
    """The share of decisions that are kept."""

    name, needs = Top1.name, Top1.needs

    def __init__(self, counting: Counting) -> None:
        self._agreement = Agreement(counting)

    @classmethod
    def fit(cls, profile: Profile) -> Fit:
        return Fit.NONE  # the graph shows where it applies

    def compare(self, expected: Array, actual: Array) -> tuple[float, float]:
        return self.count(expected, actual)

    def count(self, expected: Array, actual: Array) -> tuple[float, float]:
        total, changed = self._agreement.compare(expected, actual)
        return total - changed, total

    def view(self, values: Array) -> Array:
        return self._agreement.view(values)

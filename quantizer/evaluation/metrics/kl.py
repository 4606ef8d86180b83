"""The KL divergence of a decoder's next-token distribution from the float model's."""

import math

import numpy as np

from quantizer.evaluation.metrics.base import STANDARD_ERRORS, Metric
from quantizer.numerics import Array
from quantizer.numerics.divergence import divergences, log_softmax
from quantizer.numerics.snr import decibels

#: A window's divergence varies by about this share of the mean, on SmolLM2 and DistilGPT2. A few windows can agree far
#: better than that by chance, so it counts as much as this many of them.
_USUAL_SCATTER, _USUAL_WINDOWS = 0.4, 4


class Kl(Metric):
    """Its terms are a window's nats and tokens. Its value is -10 log10 of the mean, so that KL counts as noise does."""

    name = "kl"

    def compare(self, expected: Array, actual: Array) -> tuple[float, float]:
        return float(divergences(expected, actual).sum()), len(expected)

    def estimate(self, terms: Array) -> float:
        return decibels(mean_and_error(terms)[0])

    def lower_bound(self, terms: Array) -> float:
        mean, error = mean_and_error(terms)
        return decibels(mean + STANDARD_ERRORS * error)

    def spare_db(self, value: float, least: float) -> float | None:
        return value - least

    def view(self, values: Array) -> Array:
        """Between square roots of probabilities, a small squared error is half the divergence."""
        return np.exp(log_softmax(values) / 2)


def mean_and_error(terms: Array) -> tuple[float, float]:
    """Return the mean in nats a token, and its standard error, which takes only windows as independent."""
    (nats, tokens), count = terms.T, len(terms)
    mean = float(nats.sum() / tokens.sum())
    squares = float(np.square((nats - mean * tokens) / tokens.mean()).sum())
    expected = (squares + _USUAL_WINDOWS * (_USUAL_SCATTER * mean) ** 2) / (count - 1 + _USUAL_WINDOWS)
    return mean, math.sqrt(max(expected, squares / max(count - 1, 1)) / count)

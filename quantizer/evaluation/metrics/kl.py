"""The KL divergence of a decoder's next-token distribution from the float model's."""

import math

import numpy as np

from quantizer.evaluation.metrics.base import STANDARD_ERRORS, Metric
from quantizer.numerics import Array
from quantizer.numerics.divergence import divergences, log_softmax
from quantizer.numerics.snr import decibels

#: On fresh text a result may have a tenth more than its budget.
_TOLERATED_DB = 10 * math.log10(1.1)


class Kl(Metric):
    """Its terms are a window's nats and tokens. Its value is -10 log10 of the mean, so that KL counts as noise does."""

    name = "kl"

    def compare(self, expected: Array, actual: Array) -> tuple[float, float]:
        return float(divergences(expected, actual).sum()), len(expected)

    def estimate(self, terms: Array) -> float:
        return decibels(mean_and_error(terms)[0])

    def lower_bound(self, terms: Array) -> float:
        mean, error = mean_and_error(terms)
        return decibels(mean + STANDARD_ERRORS * (mean if error is None else error))

    def tolerated(self, value: float) -> float:
        return value + _TOLERATED_DB

    def spare_db(self, value: float, least: float) -> float | None:
        return value - least

    def view(self, values: Array) -> Array:
        """Between square roots of probabilities, a small squared error is half the divergence."""
        return np.exp(log_softmax(values) / 2)


def mean_and_error(terms: Array) -> tuple[float, float | None]:
    """In nats a token. The standard error takes only windows as independent, so a lone one has none."""
    (nats, tokens), count = terms.T, len(terms)
    mean = float(nats.sum() / tokens.sum())
    if count < 2:
        return mean, None
    return mean, float(np.linalg.norm(nats - mean * tokens) / tokens.sum() * math.sqrt(count / (count - 1)))

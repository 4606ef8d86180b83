"""What two decoders predict for each token of a text, kept as a few numbers for each."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from quantizer.data.samples import Samples
from quantizer.numerics import Array
from quantizer.numerics.divergence import BROKEN_NATS, log_softmax, of_logarithms


class Guesses(NamedTuple):
    """One model's, for each token that was predicted."""

    choices: Array  # its likeliest token
    chances: Array  # the probability that it gave that one
    surprises: Array  # -log of the probability that it gave the text's own


class PredictedWindow(NamedTuple):
    name: str
    tokens: Array  # the predicted ones come last
    nats: Array
    before: Guesses
    after: Guesses
    moved: float  # the probability that went to other tokens, summed over the predictions


@dataclass(frozen=True, slots=True, eq=False)
class Predictions:
    samples: Samples
    windows: list[PredictedWindow] = field(default_factory=list)

    def add(self, name: str, tokens: Array, expected: Array, actual: Array) -> None:
        first, second = log_softmax(expected), log_softmax(actual, like=expected)
        guesses = (_guesses(each, tokens[-len(expected) :]) for each in (first, second))
        moved = float(np.fmin(np.abs(np.exp(first) - np.exp(second)).sum(-1) / 2, 1).sum())
        self.windows.append(
            PredictedWindow(name, tokens, of_logarithms(first, second), next(guesses), next(guesses), moved)
        )

    @property
    def count(self) -> int:
        return sum(len(window.nats) for window in self.windows)

    @property
    def perplexities(self) -> tuple[float, float]:
        """The float model's, and the quantized one's."""
        sums = np.sum([(each.before.surprises.sum(), each.after.surprises.sum()) for each in self.windows], 0)
        return math.exp(sums[0] / self.count), math.exp(sums[1] / self.count)


def _guesses(logarithms: Array, truth: Array) -> Guesses:
    surprises = np.fmin(-logarithms[np.arange(len(truth)), truth], BROKEN_NATS)
    return Guesses(logarithms.argmax(-1), np.nan_to_num(np.exp(logarithms.max(-1))), surprises)

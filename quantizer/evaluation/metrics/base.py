"""What a metric has to provide."""

import math
from abc import ABC, abstractmethod
from enum import IntEnum
from typing import ClassVar

import numpy as np

from quantizer.evaluation.profile import Profile
from quantizer.numerics import Array
from quantizer.numerics.snr import comparable

#: A bound this far down would hold 97.5 times in 100 if errors had no heavy tails. As they have, it holds about 93.
STANDARD_ERRORS = 2.0


class Fit(IntEnum):
    """How well a metric suits an output."""

    NONE = 0
    POSSIBLE = 1  # measured only when asked for, and if nothing suits it better
    LIKELY = 2  # reported unasked
    SURE = 3  # and warned of when it is bad


class Metric(ABC):
    """Reduces each sample of one output to a few numbers, its terms, which add up over samples. Higher is better."""

    name: ClassVar[str]
    #: Whether the terms of a signature's outputs add up to one value. Otherwise the worst output's counts.
    pools_outputs: ClassVar[bool] = False

    @abstractmethod
    def compare(self, expected: Array, actual: Array) -> tuple[float, float]:
        """One sample's terms."""

    @abstractmethod
    def estimate(self, terms: Array) -> float:
        """From a row of terms for each sample."""

    @abstractmethod
    def lower_bound(self, terms: Array) -> float:
        """The bottom of the estimate's confidence interval, taking the rows as independent."""

    @abstractmethod
    def spare_db(self, value: float, least: float) -> float | None:
        """About how much more noise would bring `value` down to `least`; None if that cannot be told."""

    def aligned(self, expected: Array, actual: Array) -> tuple[Array, Array]:
        """Return both outputs in a form in which their elements correspond. Of unlike sizes, the second is broken."""
        return expected, actual

    def view(self, values: Array) -> Array:
        """The output in a form whose squared error predicts this metric, for ranking layers."""
        return values


class Share(Metric):
    """A task's own measure, from 0 to 1. Its terms are what was kept of the float model's result, and out of what."""

    #: What it needs, for the message when no output has that.
    needs: ClassVar[str]
    #: Below this the model is warned of. A tenth of the decisions changed is far more than int8 usually costs.
    poor: ClassVar[float] = 0.9
    #: So many decisions have to change before that is more than chance. 0 for a metric that counts none.
    fewest_misses: ClassVar[int] = 3
    #: Decisions flip in proportion to the noise's amplitude, so a tenth as many are 20 dB quieter.
    _DB_PER_DECADE: ClassVar[float] = 20
    _LONGEST_GUESS_DB = 12.0

    #: The logit at which its decision lies, if the output holds logits.
    decision: float | None = None

    def __init__(self, profile: Profile, threshold: float) -> None:
        """`threshold` is `--score-threshold`."""

    @classmethod
    @abstractmethod
    def fit(cls, profile: Profile) -> Fit: ...

    @abstractmethod
    def count(self, expected: Array, actual: Array) -> tuple[float, float]:
        """The terms, for two arrays of one shape."""

    def compare(self, expected: Array, actual: Array) -> tuple[float, float]:
        if comparable(expected, actual)[1] is None:  # a broken sample keeps nothing
            return 0.0, max(self.count(expected, expected)[1], 1.0)
        return self.count(expected, actual.reshape(expected.shape))

    def estimate(self, terms: Array) -> float:
        kept, total = terms.sum(0)
        return float(kept / total) if total else 1.0

    def lower_bound(self, terms: Array) -> float:
        """The standard error of a ratio of sums. A sample's decisions go together, so only samples are independent."""
        value, telling = self.estimate(terms), np.count_nonzero(terms[:, 1])
        if value == 1 or telling < 2:
            return float(value == 1)
        error = np.linalg.norm(terms[:, 0] - value * terms[:, 1]) / terms[:, 1].sum()
        # A handful of samples understates its own scatter.
        return max(value - STANDARD_ERRORS * float(error) * math.sqrt(1 + 8 / telling), 0.0)

    def spare_db(self, value: float, least: float) -> float | None:
        if max(value, least) >= 1:
            return None
        spare = self._DB_PER_DECADE * math.log10((1 - least) / (1 - value))
        return max(-self._LONGEST_GUESS_DB, min(spare, self._LONGEST_GUESS_DB))


class Thresholded(Share):
    """For scores that are compared with a threshold, after a sigmoid if they are logits."""

    def __init__(self, profile: Profile, threshold: float) -> None:
        # Logits that happen to lie within 0 and 1 on the few examples are taken for probabilities.
        self.decision = None if profile.is_probability else math.log(threshold / (1 - threshold))
        self.threshold = threshold if self.decision is None else self.decision

    def view(self, values: Array) -> Array:
        """A sigmoid of half the usual slope, so that scores near the threshold count on samples where few pass it."""
        return values if self.decision is None else np.asarray(1 + np.tanh((values - self.decision) / 4))

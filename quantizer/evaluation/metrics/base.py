"""What a metric has to provide."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from quantizer.numerics import Array


class Metric(ABC):
    """Accumulates one output over the samples, as a few numbers for each. Higher values are better."""

    name: ClassVar[str]
    #: How far below a budget fresh samples may measure.
    tolerance: ClassVar[float] = 0.0

    def __init__(self) -> None:
        self._terms: list[tuple[float, ...]] = []

    def add(self, expected: Array, actual: Array) -> None:
        self._terms.append(self.compare(expected, actual))

    @property
    def terms(self) -> Array:
        """A row for each sample."""
        return np.array(self._terms, np.float64)

    @property
    def value(self) -> float:
        return self.estimate(self.terms)

    @abstractmethod
    def compare(self, expected: Array, actual: Array) -> tuple[float, ...]:
        """One sample's terms. The terms of several samples add up."""

    @abstractmethod
    def estimate(self, terms: Array) -> float: ...

    @abstractmethod
    def lower_bound(self, terms: Array) -> float:
        """The bottom of the value's confidence interval, taking the rows as independent."""

"""What float16 can hold, for devices that compute in it."""

import math
from dataclasses import dataclass

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.rotation import Basis

LARGEST, SMALLEST = 65504.0, 2.0**-14  # GPUs may take anything under the smallest normal number for zero
#: What is rescaled stays this far within the range, since other samples reach further.
ROOMY = LARGEST / 8
_MASKED = -1e4  # a value this low stands for minus infinity, if others are ordinary
_LOST_SHARE = 0.01  # of a tensor's energy, which leaves it 20 dB


@dataclass(slots=True)
class Reach:
    """How large and how small one tensor's values were, over some samples."""

    peaks: Array  # the largest magnitude in each place of the last axis
    energy: float = 0.0
    lost: float = 0.0  # the energy of the values that are too small

    @classmethod
    def of(cls, values: Array) -> "Reach":
        rows = np.nan_to_num(values, posinf=0, neginf=0).reshape(-1, values.shape[-1] if values.ndim else 1)
        lowest = float(rows.min())
        if lowest <= _MASKED and not ((rows < lowest / 1e3) & (rows > 0.99 * lowest)).any():
            rows = np.where(rows <= _MASKED, 0, rows)
        sizes = np.abs(rows)
        squares = np.square(sizes, dtype=np.float64)
        return cls(sizes.max(0), float(squares.sum()), float(squares[sizes < SMALLEST].sum()))

    def join(self, other: "Reach") -> "Reach":
        is_alike = self.peaks.shape == other.peaks.shape
        peaks = np.maximum(self.peaks, other.peaks) if is_alike else np.array([max(self.peak, other.peak)])
        return Reach(peaks, self.energy + other.energy, self.lost + other.lost)

    @property
    def peak(self) -> float:
        return float(self.peaks.max())

    @property
    def overflows(self) -> bool:
        return self.peak > LARGEST

    @property
    def vanishes(self) -> bool:
        return self.lost > _LOST_SHARE * self.energy


def shrinkage(basis: Basis, peaks: Array) -> float:
    """Return the power of two that keeps an input with these peaks within the range, once it is in that basis.

    An input that has little room to begin with gets as much as it had.
    """
    scaled = peaks * (1 if basis.factors is None else basis.factors)
    most = float(scaled.max())
    if basis.group:  # all of a group's peaks could add up
        most = max(most, float(scaled.reshape(-1, basis.group).sum(1).max()) / math.sqrt(basis.group))
    room = max(ROOMY, float(peaks.max()))
    return float(2.0 ** -math.ceil(math.log2(most / room))) if most > room else 1.0

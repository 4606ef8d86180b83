"""Quantization as a training framework simulates it."""

from dataclasses import dataclass

import numpy as np

from quantizer.numerics import Array


def round_half_away(values: Array) -> Array:
    """C's `round`. Adding exactly 0.5 would wrongly round up the last float below 0.5."""
    nearly_half = np.nextafter(0.5, 0, dtype=values.dtype)
    rounded: Array = np.trunc(values + np.copysign(nearly_half, values))
    return rounded


@dataclass(frozen=True, slots=True)
class FakeQuant:
    """TensorFlow's: unsigned codes from `lowest` to `highest`, over a range that is nudged until it holds zero."""

    scale: np.float32
    zero_point: int
    lowest: int
    highest: int

    @classmethod
    def spanning(cls, low: float, high: float, bits: int, is_narrow: bool) -> "FakeQuant":
        lowest, highest = int(is_narrow), 2**bits - 1
        scale = (np.float32(high) - np.float32(low)) / np.float32(highest - lowest)
        zero_point = round_half_away(np.asarray(lowest - np.float32(low) / scale)).clip(lowest, highest)
        return cls(scale, int(zero_point), lowest, highest)

    def real(self, codes: Array | int) -> Array:
        return np.asarray((codes - self.zero_point) * self.scale, np.float32)

    def codes(self, values: Array) -> Array:
        """As floats."""
        low = self.real(self.lowest)
        return round_half_away((values.clip(low, self.real(self.highest)) - low) * (1 / self.scale)) + self.lowest

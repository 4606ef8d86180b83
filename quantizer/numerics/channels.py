"""Statistics of each channel of a tensor, and the factors on channels that leave the least noise under one scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantizer.numerics import Array

_ROW = 512  # NumPy reduces over rows slowly when they are shorter than about this
_ROUNDS = 60


@dataclass(frozen=True, slots=True)
class Channels:
    low: Array
    high: Array
    mean: Array
    variance: Array
    active: Array  # the share of values that are not zero

    @property
    def power(self) -> Array:
        return np.asarray(self.variance + self.mean**2)


class ChannelObserver:
    def __init__(self) -> None:
        self._count = 0

    def add(self, values: Array, axis: int) -> None:
        channels = values.shape[axis]
        if axis % values.ndim == values.ndim - 1:
            rows = values.reshape(
                -1, channels * math.gcd(values.size // channels, 1 << (_ROW // channels).bit_length())
            )
        else:
            rows = np.moveaxis(values, axis, 0).reshape(channels, -1).T
        low, high = (end(end(rows, 0).reshape(-1, channels), 0) for end in (np.min, np.max))
        totals = rows.sum(0), np.einsum("ij,ij->j", rows, rows), (rows != 0).sum(0, np.int32)
        sums = np.array([total.reshape(-1, channels).sum(0, np.float64) for total in totals])
        if self._count:
            low, high, sums = np.minimum(low, self._low), np.maximum(high, self._high), sums + self._sums
        self._low: Array = low
        self._high: Array = high
        self._sums: Array = sums
        self._count += values.size // channels

    def finish(self) -> Channels:
        mean, power, active = self._sums / self._count
        return Channels(self._low.astype(float), self._high.astype(float), mean, (power - mean**2).clip(0), active)


@dataclass(frozen=True, slots=True)
class Rounded:
    """A tensor that gets one scale. For each channel: its factor's number, how far it reaches below and above zero,
    and what the square of an error in it costs. The columns of weights are divided by their factors."""

    numbers: Array
    below: Array
    above: Array
    costs: Array
    is_divided: bool = False

    def times(self, factors: Array) -> "Rounded":
        own = 1 / factors[self.numbers] if self.is_divided else factors[self.numbers]
        return replace(self, below=self.below * own, above=self.above * own, costs=self.costs / own**2)

    @property
    def noise(self) -> float:
        """In proportion to what rounding it costs."""
        return float((self.below.max() + self.above.max()) ** 2 * self.costs.sum())


def best_factors(tensors: Sequence[Rounded], limits: Array, sharpness: float) -> Array:
    """The factors, from 1 to `limits`, that minimize the tensors' total noise.

    A tensor's range is taken as the p-norm of its channels' reaches, with p = `sharpness`, in place of their maximum.
    That is convex in the factors' logarithms, and leaves the narrower channels some room for fresh samples. Each round
    moves a factor towards the point where what it spares its own channels equals what it costs the others.
    """
    factors = np.ones(len(limits))
    if not tensors:
        return factors
    numbers = np.concatenate([tensor.numbers for tensor in tensors])
    owners = np.repeat(np.arange(len(tensors)), [len(tensor.numbers) for tensor in tensors])
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    sides = np.array([np.concatenate([t.below for t in tensors]), np.concatenate([t.above for t in tensors])])
    costs = np.concatenate([tensor.costs for tensor in tensors])
    is_divided = np.array([tensor.is_divided for tensor in tensors])[owners]
    tiny = np.finfo(float).tiny
    for _ in range(_ROUNDS):
        own = np.where(is_divided, 1 / factors[numbers], factors[numbers])
        reaches, errors = sides * own, costs / own**2
        peaks = np.maximum.reduceat(reaches, starts, 1).clip(tiny)
        powers = (reaches / peaks[:, owners]) ** sharpness
        totals = np.add.reduceat(powers, starts, 1).clip(1)
        norms = peaks * totals ** (1 / sharpness)
        spans = norms.sum(0)
        spared = spans[owners] ** 2 * errors
        widened = (spans * np.add.reduceat(errors, starts))[owners] * (powers * (norms / totals)[:, owners]).sum(0)
        gain, loss = (
            np.bincount(numbers, each, len(factors))
            for each in np.where(is_divided, (widened, spared), (spared, widened))
        )
        ratios = np.divide(gain, loss.clip(gain * 1e-12), out=np.ones_like(gain), where=gain > tiny * 1e12)
        factors = (factors * ratios ** (1 / (sharpness + 2 + sharpness * is_divided.any()))).clip(1, limits)
    return factors

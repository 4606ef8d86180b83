"""Whether two values of one input are near-copies, for each kind of input.

Near is relative, in two ways at once. The difference must be small beside the variation within the two values, or all
dark pictures would be alike. It must also be small beside the usual difference between two samples of the set, or all
values that share a mean or a background would be.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from quantizer.data.layouts import as_picture
from quantizer.numerics import Array

SKETCH_SIZE = 64
# The largest difference between near-copies, as a share of the usual one. It takes in noise of a tenth of the signal.
NEAR = 0.15
# Pictures are compared smoothed. Those in colour are seldom alike by chance (no two of 1,128 from CIFAR-10 are within
# 0.3), which leaves room for JPEG and motion. Small grey ones often are: 0.1 joined two of 1,128 MNIST digits.
NEAR_IN_COLOUR, NEAR_IN_SMALL_GREY = 0.25, 0.09
# A set of one scene has no usual difference to go by. Pictures and sounds within this share of their own variation
# (a few grey levels, or 30 dB) are near in any set.
_ALWAYS_NEAR = 0.03
_LARGEST_SHIFT = 1 / 8  # of the length of an axis
_LARGEST_SIDE = 64  # larger pictures are scaled down, which also hides noise and shifts by parts of a pixel
_SHORTEST_WAVEFORM = 2048  # shorter vectors are more often features than sound
_MOST_VALUES = 1 << 18  # a larger input is folded to this size
_LARGEST_VALUE = 1e15  # masks hold -inf and -3e38, whose squares would overflow


class Likeness(Protocol):
    """Compares the reduced values of one input, which all have one shape."""

    def sketch(self, values: Array) -> Array:
        """SKETCH_SIZE numbers that are close for near-copies."""

    def is_near(self, first: Array, second: Array) -> bool: ...


def reduced(values: Array) -> Array:
    """What is kept of an input to compare it by: a picture, a row of integers, or a row of floats."""
    if values.dtype.kind in "bi" and values.dtype.itemsize != 2 and as_picture(values) is None:
        return values.reshape(-1)[:_MOST_VALUES]
    values = np.clip(values, -_LARGEST_VALUE, _LARGEST_VALUE) if values.dtype in (np.float32, np.float64) else values
    values = np.nan_to_num(values.real.astype(np.float32), posinf=_LARGEST_VALUE, neginf=-_LARGEST_VALUE)
    if (picture := as_picture(values)) is not None:
        is_grey = (picture[..., :3] == picture[..., :1]).all()
        return _resized(picture[..., :1] if is_grey else picture, _LARGEST_SIDE)
    if values.size > _MOST_VALUES:
        return _folded(values.reshape(-1), _MOST_VALUES).astype(np.float32)[None]
    is_waveform = values.size >= _SHORTEST_WAVEFORM and values.size in values.shape
    return values.reshape(-1) if is_waveform else values.reshape(1, -1)


def likeness_for(pairs: Sequence[tuple[Array, Array]], count: int) -> Likeness:
    """`pairs` are reduced values drawn at random from a set of `count`."""
    example = pairs[0][0]
    if example.dtype.kind != "f":
        return _Tokens(pairs)
    return _Features(pairs, count) if example.ndim == 2 else _Signal(pairs)


class _Signal:
    """A picture or a waveform, whose copies may be shifted."""

    def __init__(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        self._usual = float(np.mean([_mean_square(first - second) for first, second in pairs]))
        match pairs[0][0].shape:
            case (height, width, 1) if max(height, width) < _LARGEST_SIDE:
                self._radius = NEAR_IN_SMALL_GREY
            case (_, _, 3 | 4):
                self._radius = NEAR_IN_COLOUR
            case _:
                self._radius = NEAR

    def sketch(self, values: Array) -> Array:
        if values.ndim == 3:
            return _folded(_resized(values, math.isqrt(SKETCH_SIZE)).mean(axis=2).reshape(-1), SKETCH_SIZE)
        # Loudness over time and over frequency, since a waveform's own values change with the least shift.
        rows = values.astype(np.float64) ** 2, np.abs(np.fft.rfft(values.astype(np.float64), norm="ortho")) ** 2
        return np.sqrt([band.mean() for row in rows for band in np.array_split(row, SKETCH_SIZE // 2)])

    def is_near(self, first: Array, second: Array) -> bool:
        if np.array_equal(first, second) or self._is_close(first, second):
            return True
        grey = (first.mean(axis=2), second.mean(axis=2)) if first.ndim == 3 else (first, second)
        first, second = _overlap(first, second, _shift(*grey))
        # A picture's outermost pixels were smoothed from one side only, unlike the same pixels of a shifted copy.
        inner = (slice(1, -1),) * 2 if first.ndim == 3 else ()
        return self._is_close(first[inner], second[inner])

    def _is_close(self, first: Array, second: Array) -> bool:
        # Along the axis that varies less, which leaves out borders, gradients and a spectrogram's fixed profile.
        axes = (0, 1) if first.ndim == 3 else (0,)
        own = min(sum(_mean_square(each - each.mean(axis, keepdims=True)) for each in (first, second)) for axis in axes)
        return _mean_square(first - second) < max(self._radius**2 * min(own, self._usual), _ALWAYS_NEAR**2 * own)


class _Features:
    """Numbers whose positions have fixed meanings."""

    def __init__(self, pairs: Sequence[tuple[Array, Array]], count: int) -> None:
        usual = sum(np.square(first[0] - second[0], dtype=np.float64) for first, second in pairs) / len(pairs)
        varying = np.extract(usual > 0, usual)
        # The widest quarter is scaled down, so that one feature in large units does not decide alone.
        self._weights = 1 / np.maximum(usual, np.quantile(varying, 0.75, method="lower") if varying.size else 1)
        shares = self._weights * usual
        # With few features, distinct samples fall close by chance: a pair is within r with a chance of about r to
        # the power of their number. The radius is kept to where one set in a hundred has such a pair.
        dimensions = shares.sum() ** 2 / np.square(shares).sum() if varying.size else 1
        self._radius = min(NEAR, (0.01 / count**2) ** (1 / dimensions))
        self._usual = float(shares.mean())

    def sketch(self, values: Array) -> Array:
        return _folded(values[0] * np.sqrt(self._weights), SKETCH_SIZE)

    def is_near(self, first: Array, second: Array) -> bool:
        squares = np.square(first[0] - second[0], dtype=np.float64)
        if np.mean(squares * self._weights) > self._radius**2 * self._usual:
            return False
        return bool(squares.mean() <= NEAR**2 * (first.var(dtype=np.float64) + second.var(dtype=np.float64)))


class _Tokens:
    """Integers that are names, not amounts: two are equal or they are not."""

    def __init__(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        self._usual = float(np.mean([np.mean(first != second) for first, second in pairs]))

    def sketch(self, values: Array) -> Array:
        """Counts of its distinct pairs of neighbours, hashed. Padding counts once, and a shift changes little."""
        codes = values.astype(np.uint64)
        hashes = np.unique(codes * np.uint64(1_000_003) + np.roll(codes, 1)) * np.uint64(0x9E3779B97F4A7C15)
        slots = (hashes >> np.uint64(40)).astype(np.int64)
        return np.bincount(slots // 2 % SKETCH_SIZE, slots % 2 * 2 - 1, SKETCH_SIZE)

    def is_near(self, first: Array, second: Array) -> bool:
        if np.array_equal(first, second) or self._is_close(first, second):
            return True
        # Any fixed random number for each token will do to line the two up.
        first_noise, second_noise = (np.sin(each.astype(np.float64) * 12.9898) for each in (first, second))
        return self._is_close(*_overlap(first, second, _shift(first_noise, second_noise)))

    def _is_close(self, first: Array, second: Array) -> bool:
        own = 1 - np.square(np.unique(first, return_counts=True)[1] / first.size).sum()  # that two of its tokens differ
        return bool(np.mean(first != second) < NEAR * min(own, self._usual))


def _mean_square(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).mean())


def _shift(first: Array, second: Array) -> list[int]:
    """How far `first` lies ahead of `second` on each axis: the shift with the least mean square difference."""
    reach = [int(size * _LARGEST_SHIFT) for size in first.shape]
    padded, axes = [size + by for size, by in zip(first.shape, reach, strict=True)], tuple(range(-first.ndim, 0))
    x, y = np.stack([first, second]).astype(np.float64) - first.mean()
    xs, ys, xx, yy, ones = np.fft.rfftn([x, y, x * x, y * y, np.ones_like(x)], padded, axes)
    # Each term of (x - y)² summed over the overlap is a correlation, which the FFT gives for every shift at once.
    sums = np.fft.irfftn(xx * ones.conj() + ones * yy.conj() - 2 * xs * ys.conj(), padded, axes)
    shifts = np.ix_(*(np.arange(-by, by + 1) for by in reach))
    means = sums[shifts] / math.prod(size - np.abs(by) for size, by in zip(first.shape, shifts, strict=True))
    return [int(at) - by for at, by in zip(np.unravel_index(means.argmin(), means.shape), reach, strict=True)]


def _overlap(first: Array, second: Array, shift: Sequence[int]) -> tuple[Array, Array]:
    def window(sign: int) -> tuple[slice, ...]:
        return tuple(slice(max(sign * by, 0), min(sign * by, 0) or None) for by in shift)

    return first[window(1)], second[window(-1)]


def _resized(picture: Array, side: int) -> Array:
    """Smoothed, and no larger than `side` by `side`."""
    for axis, size in enumerate(picture.shape[:2]):
        picture = np.moveaxis(np.tensordot(_filter(size, min(size, side)), picture, (1, axis)), 0, axis)
    return picture


@lru_cache(16)
def _filter(size: int, side: int) -> Array:
    """Triangles twice as wide as in plain resizing, so that a shift by half of a new pixel changes little."""
    distances = (np.arange(size) + 0.5) * side / size - (np.arange(side)[:, None] + 0.5)
    weights = np.maximum(2 - np.abs(distances), 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _folded(row: Array, size: int) -> Array:
    """A count sketch: sums with fixed random signs, which keep distances about as they were."""
    signs = np.random.default_rng(0).integers(0, 2, row.size, np.int8) * 2 - 1
    return np.bincount(np.arange(row.size) % size, row * signs, size)

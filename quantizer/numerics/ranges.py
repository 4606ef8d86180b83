"""The values that an activation takes, and the quantization parameters that hold them with the least error."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from quantizer.numerics import Array

# A value's bin is the top of its float32 pattern: sign, exponent and five more bits. So bins are 3% wide at any
# magnitude, and need no first pass to find the range.
_DROPPED_BITS = 18
_BINS = 1 << 32 - _DROPPED_BITS
_PIECE = 1 << 18  # values counted at a time, to stay in the processor's cache
_SHARES = np.geomspace(1, 1 / 64, 85)  # of each end of the range that the clipping search tries, 5% apart
_WORTHWHILE = 0.9  # clip only if that saves a tenth of the error, since fresh samples may reach further
_HEADROOM = 1.5  # costs 16-bit activations under a bit, and leaves room for samples that reach further
_SCALES = (1e-18, 1e30)  # the product of two scales has to be a normal float32
#: Attention and max-pooling leave a value out by making it -10000 or less. Half of that tells such masks from data.
MASK_LEVEL = -5000.0


@dataclass(frozen=True, slots=True)
class QParams:
    """`real = (code - zero_point) * scale`, with signed codes. For unsigned ones add half their number to both."""

    scale: float
    zero_point: int
    bits: int = 8

    @classmethod
    def spanning(cls, low: float, high: float, bits: int = 8, symmetric: bool = False) -> "QParams":
        """The smallest scale that holds zero exactly, and both ends to within half a step."""
        low, high, half = min(low, 0.0), max(high, 0.0), 1 << bits - 1
        if low == high:
            low, high = -1.0, 1.0
        scale = max(-low, high) / (half - 1) if symmetric else (high - low) / (2 * half - 1)
        scale = float(np.float32(min(max(scale, _SCALES[0]), _SCALES[1])))
        return cls(scale, 0 if symmetric else min(round(-low / scale) - half, half - 1), bits)

    @property
    def low(self) -> float:
        return (-(1 << self.bits - 1) - self.zero_point) * self.scale

    @property
    def high(self) -> float:
        return ((1 << self.bits - 1) - 1 - self.zero_point) * self.scale

    def encode(self, values: Array) -> Array:
        """Codes. Infinities saturate, and NaN becomes zero."""
        half = 1 << self.bits - 1
        steps = np.rint(np.nan_to_num(np.asarray(values, np.float64)).clip(self.low, self.high) / self.scale)
        return np.asarray((steps + self.zero_point).clip(-half, half - 1), np.int8 if self.bits <= 8 else np.int16)


@dataclass(frozen=True, slots=True, eq=False)
class Distribution:
    """A histogram of a tensor's finite values over the samples, and their exact extremes."""

    values: Array  # the middle of each bin that is not empty, ascending
    counts: Array  # for the average sample
    low: float = 0.0
    high: float = 0.0
    is_whole: bool = False  # whether every value is an integer
    has_infinity: bool = False
    has_nan: bool = False
    ignored: tuple[str, ...] = ()  # the names of outlier samples, which are not counted
    _params: dict[tuple[int, bool, float], QParams] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, values: Array) -> "Distribution":
        observer = HistogramObserver()
        observer.add(values)
        return observer.distribution()

    @classmethod
    def merge(cls, parts: Iterable["Distribution"]) -> "Distribution":
        """For tensors that share a scale."""
        parts = list(parts)
        if len(parts) == 1:
            return parts[0]
        values, bins = np.unique(np.concatenate([part.values for part in parts]), return_inverse=True)
        return cls(
            values,
            np.bincount(bins, np.concatenate([part.counts for part in parts]), len(values)),
            min(part.low for part in parts),
            max(part.high for part in parts),
            all(part.is_whole for part in parts),
            any(part.has_infinity for part in parts),
            any(part.has_nan for part in parts),
            parts[0].ignored,
        )

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def energy(self) -> float:
        """The sum of squares of the average sample."""
        return float((self.counts * self.values**2).sum())

    @property
    def is_masked(self) -> bool:
        """Whether it mixes ordinary values with a mask such as -1e9 or -inf."""
        if self.has_infinity or not self.low <= MASK_LEVEL < self.high:
            return self.has_infinity
        return not ((self.values > MASK_LEVEL) & (self.values < MASK_LEVEL / 5)).any()

    def clamped(self, low: float = -math.inf, high: float = math.inf) -> "Distribution":
        """As seen by an operator to which all values beyond a bound are alike, such as RELU."""
        if low <= self.low and self.high <= high:
            return self
        ends = [min(max(end, low), high) for end in (self.low, self.high)]
        return replace(self, values=self.values.clip(low, high), low=ends[0], high=ends[1], is_whole=False)

    def whole_range(self) -> "Distribution":
        """For an operator that must see the extremes, such as ARG_MAX: no search clips it."""
        ends = np.array([self.low, self.high])
        return replace(self, values=ends, counts=np.full(2, max(self.counts.sum(), 1) / 2), is_whole=False)

    def qparams(self, bits: int = 8, symmetric: bool = False, clip_cost: float = 1.0) -> QParams:
        """Those with the least squared error of rounding and clipping together, the latter times `clip_cost`."""
        key = bits, symmetric, clip_cost
        if key not in self._params:
            self._params[key] = self._search(*key)
        return self._params[key]

    def error(self, qparams: QParams) -> float:
        """About the sum of squared errors that these parameters leave in the average sample."""
        return float(self._errors(np.array([qparams.low]), np.array([qparams.high]), np.array([[qparams.scale]]))[0, 0])

    def _search(self, bits: int, symmetric: bool, clip_cost: float) -> QParams:
        low, high = min(self.low, 0.0), max(self.high, 0.0)
        if bits > 8:
            return QParams.spanning(low * _HEADROOM, high * _HEADROOM, bits, symmetric)
        full = QParams.spanning(low, high, bits, symmetric)
        if self.is_whole and 0.5 < full.scale <= 1:
            return QParams(1.0, 0 if symmetric else round(-low) - (1 << bits - 1), bits)
        if symmetric:
            low, high = -self.peak, self.peak
        lows, highs = low * _SHARES[: None if low else 1], high * _SHARES[: None if high else 1]
        errors = self._errors(lows, highs, (highs - lows[:, None]) / ((1 << bits) - 1), clip_cost)
        if symmetric:
            errors[~np.eye(len(lows), dtype=bool)] = np.inf
        row, column = np.unravel_index(errors.argmin(), errors.shape)
        if errors[row, column] >= _WORTHWHILE * errors[0, 0]:
            return full
        return QParams.spanning(float(lows[row]), float(highs[column]), bits, symmetric)

    def _errors(self, lows: Array, highs: Array, steps: Array, clip_cost: float = 1.0) -> Array:
        """The error for each low with each high. Rounding costs step**2 / 12, or less for values next to zero."""
        below = clip_cost * _clipping(self.values, self.counts, lows)
        above = clip_cost * _clipping(-self.values[::-1], self.counts[::-1], -highs)
        order = np.argsort(np.abs(self.values), kind="stable")
        squares, counts = self.values[order] ** 2, self.counts[order]
        small_count, small_energy = (np.append(0, np.cumsum(each)) for each in (counts, counts * squares))
        noise = steps**2 / 12
        small = np.searchsorted(squares, noise)
        errors: Array = below[:, None] + above + small_energy[small] + (small_count[-1] - small_count[small]) * noise
        return errors


def _clipping(values: Array, counts: Array, bounds: Array) -> Array:
    """For each bound, the sum of squared distances to it from the ascending values that lie below."""
    under = np.searchsorted(values, bounds)
    count, total, squares = (np.append(0, np.cumsum(counts * values**power))[under] for power in range(3))
    return np.asarray(np.maximum(squares - 2 * bounds * total + bounds**2 * count, 0))


class HistogramObserver:
    """Counts the values of one tensor, in memory that does not grow with their number."""

    def __init__(self) -> None:
        self._bins: Array = np.zeros(0, np.uint16)
        self._counts: Array = np.zeros(0, np.int64)
        self._pending = bytearray()  # small arrays wait, since a count costs the same for a few values as for many
        self._low, self._high = math.inf, -math.inf
        self._is_whole, self._has_infinity, self._has_nan = True, False, False

    def add(self, values: Array) -> float:
        """Returns the largest finite magnitude among them."""
        with np.errstate(all="ignore"):
            flat = np.ascontiguousarray(values, np.float32).reshape(-1)
        if not flat.size:
            return 0.0
        low, high = float(flat.min()), float(flat.max())
        if not math.isfinite(high - low):
            self._has_nan |= math.isnan(low)
            self._has_infinity |= bool(np.isinf(flat).any())
            return self.add(flat[np.isfinite(flat)])
        self._low, self._high = min(self._low, low), max(self._high, high)
        self._is_whole = self._is_whole and bool((flat == np.rint(flat)).all())
        for start in range(0, flat.size, _PIECE):
            bins = flat[start : start + _PIECE].view(np.uint32) >> _DROPPED_BITS
            if bins.size < _BINS // 4:
                self._pending += bins.astype(np.uint16).tobytes()
            else:
                self._count(bins)
        if len(self._pending) >= _BINS // 2:
            self._flush()
        return max(-low, high)

    def distribution(self, samples: int = 1, ignored: tuple[str, ...] = ()) -> Distribution:
        self._flush()
        low, high = (self._low, self._high) if self._low <= self._high else (0.0, 0.0)
        middles = (self._bins.astype(np.uint32) << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).view(np.float32)
        values = middles.astype(np.float64).clip(low, high)
        order = np.argsort(values, kind="stable")
        flags = self._is_whole, self._has_infinity, self._has_nan
        return Distribution(values[order], self._counts[order] / max(samples, 1), low, high, *flags, ignored)

    def _flush(self) -> None:
        if self._pending:
            self._count(np.frombuffer(self._pending, np.uint16))
            self._pending = bytearray()

    def _count(self, bins: Array) -> None:
        counts = np.bincount(bins, minlength=_BINS)
        counts[self._bins] += self._counts
        self._bins = np.flatnonzero(counts > 0).astype(np.uint16)
        self._counts = counts[self._bins]

"""A convolution's Hessian from its input's products at each lag, without unfolding the input.

At a stride of 1, the block for two taps of the kernel is the input times itself shifted by the lag between them. Pairs
of taps at one lag differ only in the borders that they reach, so they share the rest: for a 3x3 kernel, that takes a
quarter of the multiply-adds.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.hessian import MAX_COLUMNS, Hessian, from_sums
from quantizer.numerics.lanes import side_by_side
from quantizer.numerics.patches import Window

_FEWEST_CHANNELS = 64  # with fewer, adding the blocks up takes longer than multiplying
_WAITING_BYTES = 8 << 20  # inputs wait until they are this large, or as large as the Hessian

#: Along one axis: some of the input's positions, and the taps that reach them and their partners at a lag.
_Segment = tuple[slice, list[int]]


def has_lags(window: Window, channels: int) -> bool:
    taps = math.prod(window.kernel)
    is_plain = window.groups == 1 and not window.transposed and set(window.strides) == {1}
    return is_plain and taps > 1 and _FEWEST_CHANNELS <= channels <= MAX_COLUMNS // taps


class LagAccumulator:
    def __init__(self, window: Window) -> None:
        self._window, self._waiting, self._rows = window, list[Array](), 0

    def add(self, x: Array) -> None:
        """A batch of the layer's inputs."""
        if not self._waiting and not self._rows:
            self._examples = self._window(x, np.zeros(1, int)).astype(np.float32)
        x = self._window.channels_last(x)
        if self._waiting and x.shape != self._waiting[0].shape:
            self._flush()
        self._waiting.append(x)
        if x.nbytes * len(self._waiting) > max(4 * self._examples.size**2, _WAITING_BYTES):
            self._flush()

    def finish(self) -> Hessian | None:
        """As `HessianAccumulator.finish`."""
        if self._waiting:
            self._flush()
        if not self._rows:
            return None
        for first, second in itertools.combinations(np.ndindex(self._window.kernel), 2):
            self._block(second, first)[:] = self._block(first, second).T
        origin = np.broadcast_to(self._origin, self._total.shape)
        origin, total = (np.moveaxis(x, -1, 0) if self._window.channels_first else x for x in (origin, self._total))
        return from_sums(self._rows, origin.reshape(1, -1), total.reshape(1, -1), self._products, self._examples)

    def _flush(self) -> None:
        window = self._window
        # With the batch inside, each position's values are one matrix.
        x = np.concatenate([np.moveaxis(each, 0, -2) for each in self._waiting], axis=-2, dtype=np.float32)
        self._waiting, sizes, channels = [], x.shape[:-2], x.shape[-1]
        pads = window.margins(sizes)
        if not self._rows:
            # Padding has to stay zero. It also gives the columns a variance that float32 does not lose beside the mean.
            self._origin = np.zeros(channels, np.float32) if np.any(pads) else x.reshape(-1, channels).mean(0)
            self._total = np.zeros((*window.kernel, channels))
            self._products = np.zeros((1, self._total.size, self._total.size), np.float32)
        x -= self._origin
        axes = [_Axis(*each) for each in zip(sizes, window.kernel, window.dilations, pads, strict=True)]
        self._rows += x.shape[-2] * math.prod(axis.outputs for axis in axes)
        sums = x.sum(-2, dtype=np.float64)
        for tap in np.ndindex(window.kernel):
            reached = (slice(*axis.reach(at, 0)) for axis, at in zip(axes, tap, strict=True))
            self._total[tap] += sums[tuple(reached)].reshape(-1, channels).sum(0)
        lags = itertools.product(*(range(1 - size, size) for size in window.kernel))
        half = [lag for lag in lags if lag >= (0,) * len(lag)]  # the other half is its mirror
        side_by_side(partial(self._add_lag, x, axes), half)

    def _add_lag(self, x: Array, axes: list["_Axis"], lag: tuple[int, ...]) -> None:
        shifts = np.multiply(lag, self._window.dilations)
        for segments in itertools.product(*(axis.segments(by) for axis, by in zip(axes, lag, strict=True))):
            region, taps = zip(*segments, strict=True)
            shifted = tuple(slice(part.start + by, part.stop + by) for part, by in zip(region, shifts, strict=True))
            rows = x[region].reshape(-1, x.shape[-1])
            product = rows.T @ (x[shifted].reshape(rows.shape) if any(lag) else rows)
            for tap in itertools.product(*taps):
                self._block(tap, tuple(np.add(tap, lag)))[:] += product

    def _block(self, first: tuple[int, ...], second: tuple[int, ...]) -> Array:
        """A view of the products of two taps' channels."""
        kernel, channels, every = self._window.kernel, len(self._origin), slice(None)
        is_first = self._window.channels_first
        place: tuple[int | slice, ...] = (
            (every, *first, every, *second) if is_first else (*first, every, *second, every)
        )
        return self._products.reshape(2 * ((channels, *kernel) if is_first else (*kernel, channels)))[place]


class _Axis:
    def __init__(self, size: int, taps: int, dilation: int, pads: tuple[int, int]) -> None:
        self._size, self._taps, self._dilation, self._before = size, taps, dilation, pads[0]
        self.outputs = size + sum(pads) - (taps - 1) * dilation

    def reach(self, tap: int, lag: int) -> tuple[int, int]:
        """The positions that a tap reads while neither it nor the tap `lag` further on is in the padding."""
        first, shift = tap * self._dilation - self._before, lag * self._dilation
        start = max(first, 0, -shift)
        return start, max(start, min(first + self.outputs, self._size, self._size - shift))

    def segments(self, lag: int) -> Iterator[_Segment]:
        reaches = {tap: self.reach(tap, lag) for tap in range(max(-lag, 0), self._taps - max(lag, 0))}
        for start, stop in itertools.pairwise(sorted({end for ends in reaches.values() for end in ends})):
            if taps := [tap for tap, (low, high) in reaches.items() if low <= start and stop <= high]:
                yield slice(start, stop), taps

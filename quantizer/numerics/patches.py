"""A layer's input as the rows that its weights multiply."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from quantizer.numerics import Array


@dataclass(frozen=True)
class Window:
    """A convolution's geometry, over any number of spatial axes."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...] | None  # before and after each axis; None for SAME
    groups: int = 1
    transposed: bool = False  # `pads` then crop the output
    channels_first: bool = False  # of the input, and of each row of the weights' matrix view

    def __call__(self, x: Array, kept: Array | slice = slice(None)) -> Array:
        """(groups, positions, columns) for a batch of inputs: at every position, or at those of these numbers."""
        x = self.channels_last(x)
        pads, strides, direction = self.margins(x.shape[1:-1]), self.strides, 1
        if self.transposed:
            # It is a plain convolution, with the kernel mirrored, over an input spread out with zeros.
            x, strides, direction = _spread(x, strides), (1,) * len(strides), -1
        if any(map(any, pads)):
            x = np.pad(x, [(0, 0), *pads, (0, 0)])
        windows = sliding_window_view(x, self._reach, tuple(range(1, x.ndim - 1)))
        every = (slice(None, None, step) for step in (1, *strides, 1, *(direction * d for d in self.dilations)))
        windows = windows[tuple(every)]
        places = windows.shape[: x.ndim - 1]
        windows = windows.reshape(*places, self.groups, -1, *self.kernel)
        if not self.channels_first:
            windows = np.moveaxis(windows, len(places) + 1, -1)
        if not isinstance(kept, slice):
            windows, places = windows[np.unravel_index(kept, places)], (len(kept),)
        rows: Array = np.moveaxis(windows, len(places), 0).reshape(self.groups, math.prod(places), -1)
        return rows

    def channels_last(self, x: Array) -> Array:
        return np.moveaxis(x, 1, -1) if self.channels_first else x

    def margins(self, sizes: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
        """The zeros before and after each axis of an input of these sizes, once it is spread if it is transposed."""
        totals = (
            max(r - stride if self.transposed else (size - 1) // stride * stride + r - size, 0)
            for size, stride, r in zip(sizes, self.strides, self._reach, strict=True)
        )
        pads = self.pads or tuple((total // 2, total - total // 2) for total in totals)
        if self.transposed:
            return tuple((max(r - 1 - a, 0), max(r - 1 - b, 0)) for r, (a, b) in zip(self._reach, pads, strict=True))
        return pads

    def rows_and_columns(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Of the unfolded form of an input of that shape."""
        channels, sizes = (shape[1], shape[2:]) if self.channels_first else (shape[-1], shape[1:-1])
        counts = (
            (size - 1) * stride + sum(pads) - reach + 2 if self.transposed else (size + sum(pads) - reach) // stride + 1
            for size, stride, pads, reach in zip(sizes, self.strides, self.margins(sizes), self._reach, strict=True)
        )
        return shape[0] * math.prod(counts), channels // self.groups * math.prod(self.kernel)

    @property
    def _reach(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]


def _spread(x: Array, strides: tuple[int, ...]) -> Array:
    sizes = ((size - 1) * stride + 1 for size, stride in zip(x.shape[1:-1], strides, strict=True))
    spread = np.zeros((len(x), *sizes, x.shape[-1]), x.dtype)
    spread[(slice(None), *(slice(None, None, stride) for stride in strides))] = x
    return spread


@dataclass(frozen=True)
class Rows:
    """A matrix product's geometry."""

    columns: int
    transposed: bool = False

    def __call__(self, x: Array) -> Array:
        """(1, positions, columns) for its input. A vector has no axes to swap."""
        return (x.swapaxes(-1, -2) if self.transposed and x.ndim > 1 else x).reshape(1, -1, self.columns)

"""Telling pictures and waveforms by their shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantizer.core.model import Port
from quantizer.numerics import Array

USUAL_RATE = 16_000  # hertz, of most models that take sound
_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 8  # the smallest pictures in common use are scikit-learn's 8 by 8 digits


@dataclass(frozen=True, slots=True)
class Layout:
    height: int | None  # None where the input takes any
    width: int | None
    channels: int
    channel_axis: int | None  # None where a grey input has none

    @property
    def has_sides(self) -> bool:
        """Whether it is high and wide enough for a picture, or may be."""
        return all(side is None or side >= _SMALLEST_SIDE for side in (self.height, self.width))

    def to_channels_last(self, values: Array) -> Array:
        """From the input's shape to (height, width, channels)."""
        if self.channel_axis is None:
            return values.reshape(*values.shape[-2:], 1)
        return np.moveaxis(values.reshape(values.shape[-3:]), self.channel_axis, -1)

    def from_channels_last(self, values: Array) -> Array:
        return values[..., 0] if self.channel_axis is None else np.moveaxis(values, -1, self.channel_axis)


def fixed_sizes(port: Port) -> list[int | None]:
    return [None if free else size for size, free in zip(port.shape, port.dynamic, strict=True)]


def layout_of(shape: list[int | None]) -> Layout | None:
    """How one picture would fill the shape, if it could. None in the shape is an axis of any length."""
    sizes = shape
    if len(sizes) in (3, 4) and sizes[0] in (1, None) and (len(sizes) == 4 or sizes[-1] not in _CHANNELS):
        sizes = sizes[1:]
    match sizes:
        case [height, width, int(channels)] if channels in _CHANNELS:
            return Layout(height, width, channels, -1)
        case [int(channels), height, width] if channels in _CHANNELS:
            return Layout(height, width, channels, 0)
        case [height, width] if len(shape) == 3:
            return Layout(height, width, 1, None)
    return None


def as_picture(values: Array) -> Array | None:
    """One input's values as (height, width, channels), if they have a picture's shape and size."""
    layout = layout_of(list(values.shape))
    if not layout or values.dtype.kind not in "fiu" or not layout.has_sides or not values.size:
        return None
    return layout.to_channels_last(values)


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def stretch(rate: int) -> float:
    """Return how many samples at this rate last as long as one at the usual rate.

    It stops at 8 kHz, below which the highest pitch would not fit, and at 192 kHz, which bounds a second's size.
    """
    return min(max(rate, 8000), 192_000) / USUAL_RATE

"""What convolutions and pools share. Images are (batch, *space, channels)."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from quantizer.runtimes.interpreter.limits import checked
from tflite_schema.enums import Padding

Lengths = Sequence[int]

_LARGE = 2**15  # elements, from which saving a pass over an array is worth a few more calls


def placement(length: int, size: int, stride: int, dilation: int, padding: int) -> tuple[int, int, int]:
    """How many windows fit along an axis, and the padding before and after it."""
    if min(size, stride, dilation) < 1:
        raise ModelError("a window's size, stride and dilation must be positive")
    reach = (size - 1) * dilation + 1
    count = max(0, -(-(length if padding == Padding.SAME else length - reach + 1) // stride))
    total = max(0, (count - 1) * stride + reach - length)
    return count, total // 2, total - total // 2


def padded(x: Array, margins: Sequence[Lengths], value: float | Array = 0) -> Array:
    """`np.pad` with a constant, without its overhead."""
    shape = checked([before + n + after for n, (before, after) in zip(x.shape, margins, strict=True)])
    if shape == x.shape:
        return x
    inside = tuple([slice(before, before + n) for n, (before, _) in zip(x.shape, margins, strict=True)])
    result = np.empty(shape, x.dtype)
    if result.size < _LARGE:
        result[...] = value
    else:
        for axis, kept in enumerate(inside):
            result[*inside[:axis], : kept.start] = result[*inside[:axis], kept.stop :] = value
    result[inside] = x
    return result


@lru_cache(4096)
def layout(
    shape: Lengths, sizes: Lengths, strides: Lengths, dilations: Lengths, padding: int
) -> tuple[tuple[int, ...], tuple[Lengths, ...] | None]:
    """How many windows fit along each axis of an image, and its margins if it needs any."""
    axes = [placement(*axis, padding) for axis in zip(shape[1:-1], sizes, strides, dilations, strict=True)]
    margins = ((0, 0), *(axis[1:] for axis in axes), (0, 0))
    return tuple(axis[0] for axis in axes), margins if any(map(any, margins)) else None


def windows(x: Array, sizes: Lengths, strides: Lengths, dilations: Lengths, padding: int, fill: float = 0) -> Array:
    """A view of every window: (batch, *positions, *window, channels)."""
    counts, margins = layout(x.shape, sizes, strides, dilations, padding)
    x = padded(x, margins, fill) if margins else np.ascontiguousarray(x)
    batch, *space, channel = x.strides
    jumps = map(int.__mul__, space * 2, (*strides, *dilations))
    # Unlike as_strided, this checks that the view stays inside the array.
    return np.ndarray((len(x), *counts, *sizes, x.shape[-1]), x.dtype, x, 0, (batch, *jumps, channel))


def spread(per_channel: Array, image: Array) -> Array:
    """NumPy is slow on short rows, so values for each channel are repeated along a whole line of a large image."""
    if image.ndim > 2 and image.size > 8192 and 1 < per_channel.size == image.shape[-1] == per_channel.shape[-1] < 256:
        return per_channel.reshape(*(1,) * max(per_channel.ndim - 1, 1), -1).repeat(image.shape[-2], -2)
    return per_channel


def add_bias(y: Array, bias: Array | None) -> Array:
    """In place."""
    if bias is not None:
        y += spread(bias, y)
    return y

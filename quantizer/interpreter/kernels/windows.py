"""What convolutions and pools share. Images are (batch, *space, channels)."""

from collections.abc import Sequence

import numpy as np

from quantizer.errors import ModelError
from quantizer.interpreter.limits import checked
from tflite_schema.enums import Padding
from tflite_schema.graph import Array

Lengths = Sequence[int]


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
    result = np.full(shape, value, x.dtype)
    result[tuple([slice(before, before + n) for n, (before, _) in zip(x.shape, margins, strict=True)])] = x
    return result


def windows(x: Array, sizes: Lengths, strides: Lengths, dilations: Lengths, padding: int, fill: float = 0) -> Array:
    """A view of every window: (batch, *positions, *window, channels)."""
    axes = [placement(*axis, padding) for axis in zip(x.shape[1:-1], sizes, strides, dilations, strict=True)]
    x = np.ascontiguousarray(padded(x, [(0, 0), *[axis[1:] for axis in axes], (0, 0)], fill))
    batch, *space, channel = x.strides
    jumps = [jump * by for factors in (strides, dilations) for jump, by in zip(space, factors, strict=True)]
    shape = (len(x), *[axis[0] for axis in axes], *sizes, x.shape[-1])
    # Unlike as_strided, this checks that the view stays inside the array.
    return np.ndarray(shape, x.dtype, x, 0, (batch, *jumps, channel))


def add_bias(y: Array, bias: Array | None) -> Array:
    """In place. NumPy is slow on short rows, so a narrow image takes its bias a whole line at a time."""
    if bias is not None:
        if y.ndim > 2 and y.shape[-1] < 256 and y.size > 8192:
            bias = bias.reshape(1, -1).repeat(y.shape[-2], 0)
        y += bias
    return y

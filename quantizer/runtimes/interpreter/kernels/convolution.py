"""Convolutions. Float, hybrid and integer forms differ only in how their operands are read and rounded."""

import functools
import itertools
import math
from operator import iadd

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from quantizer.runtimes.interpreter.hybrid import InputRounding, asymmetric, exact
from quantizer.runtimes.interpreter.kernels.windows import Lengths, add_bias, layout, padded, placement, windows
from quantizer.runtimes.interpreter.limits import checked
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import Op, Padding
from tflite_schema.graph import Operator

#: How many elements of unfolded windows are made at a time: enough for BLAS, and not far past the cache.
_PIECE = 2**20


def _by_item(rounding: InputRounding, x: Array) -> Array:
    return x if rounding is exact else rounding(x.reshape(len(x), -1)).reshape(x.shape)


def _correlate(patches: Array, filters: Array) -> Array:
    """Windows (batch, *positions, *window, in) and filters (out, *window, in) to (batch, *positions, out)."""
    places = patches.shape[: 1 - filters.ndim]
    if patches.shape[len(places) :] != filters.shape[1:]:
        raise ModelError(f"its input has {patches.shape[-1]} channels, but its filters take {filters.shape[-1]}")
    matrix = filters.reshape(len(filters), -1).T
    shape = checked((*places, len(filters)))
    if patches.size <= _PIECE or patches.flags.c_contiguous:
        return np.matmul(patches.reshape(-1, len(matrix)), matrix).reshape(shape)  # type: ignore[no-any-return]
    y = np.empty(shape, patches.dtype)
    lines = max(1, _PIECE // math.prod(checked(patches.shape[2:])))
    for item, top in itertools.product(range(len(y)), range(0, shape[1], lines)):
        piece = item, slice(top, top + lines)
        np.matmul(patches[piece].reshape(-1, len(matrix)), matrix, out=y[piece].reshape(-1, len(filters)))
    return y


@kernel(Op.CONV_2D, bias=2, transposes_weights=True)
def conv_2d(
    x: Array, filters: Array, bias: Array | None = None, *, padding: int, stride_h: int, stride_w: int,
    dilation_h_factor: int = 1, dilation_w_factor: int = 1, on_the_fly: InputRounding,
) -> Array:  # fmt: skip
    # XNNPACK runs a pointwise convolution as FULLY_CONNECTED, and so gives each pixel a scale of its own.
    by_pixel = on_the_fly is asymmetric and filters.shape[1:] == (1, 1, x.shape[3]) and stride_h == stride_w == 1
    x = on_the_fly(x.reshape(-1, x.shape[3])).reshape(x.shape) if by_pixel else _by_item(on_the_fly, x)
    patches = windows(x, filters.shape[1:3], (stride_h, stride_w), (dilation_h_factor, dilation_w_factor), padding)
    groups = x.shape[3] // filters.shape[3]
    if groups <= 1:
        return add_bias(_correlate(patches, filters), bias)
    parts = map(_correlate, np.split(patches, groups, -1), np.split(filters, groups))
    return add_bias(np.concatenate(list(parts), -1), bias)


@kernel(Op.CONV_3D)
def conv_3d(
    x: Array, filters: Array, bias: Array | None = None, *, padding: int, stride_d: int, stride_h: int, stride_w: int,
    dilation_d_factor: int = 1, dilation_h_factor: int = 1, dilation_w_factor: int = 1,
) -> Array:  # fmt: skip
    dilations = dilation_d_factor, dilation_h_factor, dilation_w_factor
    patches = windows(x, filters.shape[:3], (stride_d, stride_h, stride_w), dilations, padding)
    return add_bias(_correlate(patches, np.moveaxis(filters, -1, 0)), bias)


@kernel(Op.DEPTHWISE_CONV_2D, bias=2)
def depthwise_conv_2d(
    x: Array, filters: Array, bias: Array | None = None, *, padding: int, stride_h: int, stride_w: int,
    dilation_h_factor: int = 1, dilation_w_factor: int = 1, on_the_fly: InputRounding,
) -> Array:  # fmt: skip
    x = _by_item(on_the_fly, x)
    _, height, width, channels = filters.shape
    if channels != x.shape[3]:
        checked((*x.shape[:3], channels))
        x = x.repeat(channels // x.shape[3], 3)
    strides, dilations = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor)
    if stride_w == 1:
        return add_bias(_by_lines(windows(x, (height, width), strides, dilations, padding), filters[0]), bias)
    if dilation_w_factor > 1 or x.size < 8192:  # a small image would not repay the extra calls below
        patches = windows(x, (height, width), strides, dilations, padding)
        return add_bias(np.einsum("nhwijc,ijc->nhwc", patches, filters[0]), bias)
    # Every stride_w-th column of the image meets every stride_w-th column of the filters at a stride of one.
    (_, columns), margins = layout(x.shape, (height, width), strides, dilations, padding)
    x = padded(x, margins) if margins else x
    parts = []
    for phase in range(min(stride_w, width)):
        taps = filters[0, :, phase::stride_w]
        patches = windows(x[:, :, phase::stride_w], taps.shape[:2], (stride_h, 1), dilations, Padding.VALID)
        parts.append(_by_lines(patches[:, :, :columns], taps))
    return add_bias(functools.reduce(iadd, parts), bias)


def _by_lines(patches: Array, filters: Array) -> Array:
    """Where neighbouring windows touch, a line of the image is one long run, against the filters repeated along it."""
    batch, lines, columns, height, width, channels = patches.shape
    checked((height, width, columns, channels))
    runs = patches.transpose(0, 1, 3, 4, 2, 5).reshape(batch, lines, height, width, columns * channels)
    repeated = filters[:, :, None].repeat(columns, 2).reshape(height, width, -1)
    y: Array = np.einsum("nhijr,ijr->nhr", runs, repeated)
    return y.reshape(batch, lines, columns, channels)


def _scatter(x: Array, filters: Array, space: Lengths, strides: Lengths, dilations: Lengths, padding: int) -> Array:
    """The transpose of a convolution from an image of size `space`. Filters are (*window, in, out)."""
    axes = list(zip(space, filters.shape[:-2], strides, dilations, strict=True))
    starts = [placement(*axis, padding)[1] for axis in axes]
    spans = [(count - 1) * stride + 1 for count, stride in zip(x.shape[1:-1], strides, strict=True)]
    whole = [
        max(span + (size - 1) * dilation, start + length)
        for span, start, (length, size, _, dilation) in zip(spans, starts, axes, strict=True)
    ]
    y = np.zeros(checked((len(x), *whole, filters.shape[-1])), x.dtype)
    rows = x.reshape(-1, x.shape[-1])
    for tap in np.ndindex(filters.shape[:-2]):
        reached = [slice(t * d, t * d + n, s) for t, d, n, s in zip(tap, dilations, spans, strides, strict=True)]
        y[:, *reached] += (rows @ filters[tap]).reshape(*x.shape[:-1], -1)
    return np.ascontiguousarray(y[:, *[slice(start, start + n) for start, n in zip(starts, space, strict=True)]])


@kernel(Op.TRANSPOSE_CONV, bias=3, data=2)
def transpose_conv(
    shape: Array, filters: Array, x: Array, bias: Array | None = None, *, padding: int, stride_h: int, stride_w: int,
    on_the_fly: InputRounding,
) -> Array:  # fmt: skip
    x = _by_item(on_the_fly, x)
    y = _scatter(x, filters.transpose(1, 2, 3, 0), shape[1:3].tolist(), (stride_h, stride_w), (1, 1), padding)
    return add_bias(y, bias)


@kernel(Op.CONV_3D_TRANSPOSE)
def conv_3d_transpose(
    shape: Array, filters: Array, x: Array, bias: Array | None = None, *, padding: int, stride_d: int, stride_h: int,
    stride_w: int, dilation_d_factor: int = 1, dilation_h_factor: int = 1, dilation_w_factor: int = 1,
) -> Array:  # fmt: skip
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    return add_bias(_scatter(x, filters.swapaxes(3, 4), shape[1:4].tolist(), strides, dilations, padding), bias)


@kernel("Convolution2DTransposeBias")
def convolution_2d_transpose_bias(x: Array, filters: Array, bias: Array, *, operator: Operator) -> Array:
    """MediaPipe's. Its options are a C struct, in which 1 means SAME padding."""
    if operator.custom_options is None:
        raise ModelError("it has no options")
    mode, stride_w, stride_h = np.frombuffer(operator.custom_options, "<i4", 3).tolist()
    strides, padding = (stride_h, stride_w), Padding.SAME if mode == 1 else Padding.VALID
    space = [
        length * stride if padding == Padding.SAME else (length - 1) * stride + size
        for length, size, stride in zip(x.shape[1:3], filters.shape[1:3], strides, strict=True)
    ]
    return add_bias(_scatter(x, filters.transpose(1, 2, 3, 0), space, strides, (1, 1), padding), bias)

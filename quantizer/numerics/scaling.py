"""Scales, and rounding to the nearest code."""

import numpy as np
from numpy.typing import NDArray

from quantizer.numerics import Array
from quantizer.numerics.codecs import Codec

#: XNNPACK refuses a zero or denormal scale.
SMALLEST_SCALE = np.float32(2.0**-120)
_SMALL_ELEMENTS = 1 << 15  # up to here a copy stays in the processor's cache
_SMALLEST_HALF = np.float32(2.0**-24)  # the least float16 above zero
_LARGEST_BLOCK_SCALE = 65280  # the largest float16 that is also a bfloat16

Scales = NDArray[np.float32]


class Unencodable(Exception):
    """The encoding cannot hold a weight's values. The message is the reason."""


def peaks(values: Array, axis: int | tuple[int, ...] = -1) -> Scales:
    # max and min spare the copy that abs makes, but pay NumPy's cost for each row twice.
    is_small = values.size < _SMALL_ELEMENTS
    result: Scales = np.abs(values).max(axis) if is_small else np.maximum(values.max(axis), -values.min(axis))
    if not np.isfinite(result).all():
        raise Unencodable("holds NaN or infinity")
    return result


def scales_for(peak: Array, codec: Codec, is_block: bool = False) -> Scales:
    """The scales that put each peak on the largest code."""
    scales: Scales = np.maximum(peak / np.float32(codec.limit), SMALLEST_SCALE).astype(np.float32, copy=False)
    if not is_block:
        return _up_to_bfloat16(scales) if codec.has_bfloat16_scales else scales
    # A block's scale is stored as float16 and XNNPACK rounds it to bfloat16, so round up to a value that both hold.
    scales = _up_to_bfloat16(np.ceil(np.minimum(scales, np.float32(2**17)) / _SMALLEST_HALF) * _SMALLEST_HALF)
    if scales.max() > _LARGEST_BLOCK_SCALE:
        raise Unencodable("its block scales are too large for float16")
    return scales


def _up_to_bfloat16(scales: Scales) -> Scales:
    return ((scales.view(np.uint32) + np.uint32(0xFFFF)) & np.uint32(0xFFFF0000)).view(np.float32)


def check_block_scales(scales: Scales) -> None:
    if _SMALLEST_HALF <= scales.max() < 4 * _SMALLEST_HALF:
        raise Unencodable("its block scales are too small for float16")


def nearest(values: Array, scales: Array, codec: Codec, may_overflow: bool = True) -> Array:
    """Codes, as floats. `scales` broadcasts against `values`; scales made from the peaks cannot overflow."""
    codes: Array = values * (1 / scales)
    np.rint(codes, out=codes)
    return codes.clip(codec.lowest, codec.limit, out=codes) if may_overflow else codes


def search_scales(units: Array, codec: Codec, is_block: bool = False, importance: Array | None = None) -> Scales:
    """For each run along the last axis, the scale whose nearest rounding leaves the least weighted squared error."""
    peak = peaks(units)
    best, least = scales_for(peak, codec, is_block), np.full(peak.shape, np.inf)
    unit = 1 / best[..., None]  # errors in steps, since squares of tiny or huge weights leave float32's range
    for share in codec.clippings:
        scales = scales_for(peak * np.float32(share), codec, is_block)
        error = nearest(units, scales[..., None], codec)
        error *= scales[..., None]
        error -= units
        error *= unit
        loss = np.einsum("...i,...i->...", error, error if importance is None else error * importance)
        best, least = np.where(loss < least, scales, best), np.minimum(loss, least)
    return best


def check_float16(peak: float) -> None:
    if peak >= 65520:  # rounds to infinity
        raise Unencodable("holds values too large for float16")
    if 0 < peak < 2.0**-17:  # float16 would leave the peak fewer than 8 bits
        raise Unencodable("holds only values too small for float16")

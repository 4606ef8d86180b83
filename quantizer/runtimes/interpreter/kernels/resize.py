"""Image resizing. Integer forms do not rescale."""

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.fake_quant import round_half_away
from quantizer.runtimes.interpreter.limits import checked
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import Op


def _lengths(x: Array, size: Array) -> list[tuple[int, int, int]]:
    """Each spatial axis, with its old and new length."""
    height, width = size.ravel().tolist()
    checked((len(x), max(height, x.shape[1]), max(width, x.shape[2]), x.shape[3]))
    return [(2, x.shape[2], width), (1, x.shape[1], height)]


def _centres(old: int, new: int, align_corners: bool, half_pixel_centers: bool, coarse: bool = False) -> Array:
    """Where each new pixel lies among the old. The int16 kernel's arithmetic is `coarse`: ten fractional bits."""
    ratio = np.float32((old - 1) / (new - 1) if align_corners and new > 1 else old / new)
    if coarse:
        step = int(ratio * 1024 + 0.5)
        return (np.arange(new, dtype=np.float32) * step + step // 2 * half_pixel_centers) / 1024
    return (np.arange(new, dtype=np.float32) + (0.5 if half_pixel_centers else 0)) * ratio


@kernel(Op.RESIZE_BILINEAR, stored=True)
def resize_bilinear(x: Array, size: Array, *, align_corners: bool, half_pixel_centers: bool) -> Array:
    y = x.astype(np.float32, copy=False)
    for axis, old, new in _lengths(x, size):
        centres = _centres(old, new, align_corners, half_pixel_centers, coarse=x.dtype == np.int16)
        share, whole = np.modf((centres - 0.5 * half_pixel_centers).clip(0, old - 1))
        below = whole.astype(np.intp)
        low, y = y.take(below, axis), y.take(np.minimum(below + 1, old - 1), axis)
        y -= low
        y *= share.reshape(-1, *(1,) * (3 - axis))
        y += low
    return y if x.dtype.kind == "f" else round_half_away(y).astype(x.dtype)


@kernel(Op.RESIZE_NEAREST_NEIGHBOR, stored=True)
def resize_nearest_neighbor(x: Array, size: Array, *, align_corners: bool, half_pixel_centers: bool) -> Array:
    for axis, old, new in _lengths(x, size):
        places = _centres(old, new, align_corners, half_pixel_centers)
        x = x.take((round_half_away(places) if align_corners else places).astype(np.intp), axis, mode="clip")
    return x

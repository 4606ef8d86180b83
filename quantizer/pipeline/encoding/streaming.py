"""Encoding one weight without data, in pieces that fit the processor's cache."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quantizer.core.encoding import Granularity
from quantizer.core.layers import Weight
from quantizer.numerics import scaling
from quantizer.numerics.encoded import Array, pack_int4
from quantizer.numerics.squant import squant
from tflite_schema.pages import PIECE_BYTES, release

Method = Literal["nearest", "balanced", "calibrated"]
Emit = Callable[[Array], None]
_PIECE_ELEMENTS = 1 << 18


@dataclass(frozen=True, slots=True)
class Form:
    """How a weight is stored and rounded. 16 bits is float16."""

    bits: int
    granularity: Granularity = "channel"
    block_size: int = 0
    method: Method = "nearest"
    may_smooth: bool = False

    def length(self, weight: Weight) -> int:
        return -(-weight.size * self.bits // 8)

    def scale_bytes(self, weight: Weight) -> int:
        if self.granularity == "block":
            return 2 * weight.size // self.block_size
        return 0 if self.bits == 16 else 4 if self.granularity == "tensor" else 4 * weight.channels


def as_bytes(codes: Array, bits: int) -> Array:
    return pack_int4(codes) if bits == 4 else np.ascontiguousarray(codes, np.int8).reshape(-1).view(np.uint8)


def matrix_view(values: Array, weight: Weight) -> Array:
    return np.moveaxis(values, weight.channel_axis, 0).reshape(weight.channels, -1).astype(np.float32, copy=False)


def from_matrix_view(matrix: Array, weight: Weight) -> Array:
    axis, shape = weight.channel_axis, weight.shape
    return np.moveaxis(matrix.reshape(shape[axis], *shape[:axis], *shape[axis + 1 :]), 0, axis)


def encode(values: Array, weight: Weight, form: Form, emit: Emit) -> scaling.Scales | None:
    """Emit the stored bytes in order, and return the scales. Raises Unencodable."""
    if form.bits == 16:
        _halve(values, emit)
        return None
    if weight.channel_axis == 0 and form.granularity != "tensor":
        return _by_rows(values, weight, form, emit)
    if form.method == "nearest" and form.granularity != "block":
        return _in_two_passes(values, weight, form, emit)
    codes, scales = round_rows(matrix_view(values, weight), weight, form)
    emit(as_bytes(from_matrix_view(codes, weight), form.bits))
    return scales


def _pieces(values: Array) -> Iterator[Array]:
    """Runs along the first axis, as float32. Each holds an even number of elements, so that int4 packs."""
    step = max(_PIECE_ELEMENTS * len(values) // values.size // 2 * 2, 2)
    released = 0
    for start in range(0, len(values), step):
        yield values[start : start + step].astype(np.float32, copy=False)
        done = values[released : start + step]
        if done.nbytes >= 4 * PIECE_BYTES and values.flags.c_contiguous:
            release(done)
            released = start + step


def _halve(values: Array, emit: Emit) -> None:
    peak = 0.0
    for piece in _pieces(values.reshape(-1) if values.flags.c_contiguous else values):
        peak = max(peak, float(scaling.peaks(piece.reshape(-1))))
        with np.errstate(over="ignore"):
            emit(np.ascontiguousarray(piece, np.float16).reshape(-1).view(np.uint8))
    scaling.check_float16(peak)


def _by_rows(values: Array, weight: Weight, form: Form, emit: Emit) -> scaling.Scales:
    scales = []
    for piece in _pieces(values):
        codes, piece_scales = round_rows(piece.reshape(len(piece), -1), weight, form)
        emit(as_bytes(codes, form.bits))
        scales.append(piece_scales)
    return scales[0] if len(scales) == 1 else np.concatenate(scales)


def _in_two_passes(values: Array, weight: Weight, form: Form, emit: Emit) -> scaling.Scales:
    """For scales that span the pieces: one for the tensor, or one for each index of a later axis."""
    axis = weight.channel_axis if form.granularity == "channel" else None
    others = tuple(other for other in range(values.ndim) if other != axis)
    peak = np.max([scaling.peaks(piece, others) for piece in _pieces(values)], axis=0).reshape(-1)
    scales = scaling.scales_for(peak, form.bits)
    spread = scales.reshape([-1 if each == axis else 1 for each in range(values.ndim)])
    for piece in _pieces(values):
        emit(as_bytes(scaling.nearest(piece, spread, form.bits, may_overflow=False), form.bits))
    return scales


def round_rows(rows: Array, weight: Weight, form: Form) -> tuple[Array, scaling.Scales]:
    """Codes, as floats, and scales for some rows of the matrix view; all of them if there is one scale."""
    is_block = form.granularity == "block"
    if is_block:
        runs = rows.reshape(len(rows), -1, form.block_size)
    else:
        runs = rows.reshape(1, -1) if form.granularity == "tensor" else rows
    # At 8 bits a clipped peak costs about as much as the finer steps save.
    searches = form.method != "nearest" and form.bits == 4
    scales = (
        scaling.search_scales(runs, 4, is_block)
        if searches
        else scaling.scales_for(scaling.peaks(runs), form.bits, is_block)
    )
    if form.method == "nearest":
        return scaling.nearest(runs, scales[..., None], form.bits, may_overflow=False).reshape(rows.shape), scales
    scaled = runs * (1 / scales[..., None])
    if is_block:  # errors cancel only among codes that share a scale
        return squant(scaled.reshape(-1, form.block_size, 1), form.bits).reshape(rows.shape), scales
    positions = math.prod(weight.shape[axis] for axis in weight.kernel_axes)
    others = [axis for axis in range(len(weight.shape)) if axis != weight.channel_axis]
    if weight.kernel_axes and others[-1] in weight.kernel_axes:
        return squant(scaled.reshape(len(rows), -1, positions), form.bits).reshape(rows.shape), scales
    return squant(scaled.reshape(len(rows), positions, -1).mT, form.bits).mT.reshape(rows.shape), scales

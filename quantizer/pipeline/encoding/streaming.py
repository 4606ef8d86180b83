"""Encoding one weight without data, in pieces that fit the processor's cache."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from quantizer.core.encoding import Granularity
from quantizer.core.layers import Weight
from quantizer.numerics import Array, noise, scaling
from quantizer.numerics.codecs import CODECS, FLOAT16, Codec
from quantizer.numerics.encoded import Encoded, Method
from quantizer.numerics.headroom import Axes, pair_peaks
from quantizer.numerics.rotation import PLAIN, Basis, rotation
from quantizer.numerics.squant import squant
from tflite_schema.pages import PIECE_BYTES, release

Emit = Callable[[Array], None]
_PIECE_ELEMENTS = 1 << 18  # a MiB of float32
_TRIAL_ELEMENTS, _TRIAL_ROWS = 1 << 16, 32  # the fewest that a rotation is tried on


@dataclass(frozen=True, slots=True)
class Form:
    """How a weight is stored and rounded. 16 bits is float16."""

    bits: int
    granularity: Granularity = "channel"
    block_size: int = 0
    method: Method = "nearest"
    paired_axes: Axes = ()  # if the codes have to leave headroom
    may_scale: bool = False  # whether its basis may have factors
    group: int = 0  # the size of the rotation that its basis may have
    must_rotate: bool = False

    @property
    def codec(self) -> Codec:
        return CODECS[self.bits].in_blocks if self.block_size else CODECS[self.bits]

    def length(self, weight: Weight) -> int:
        return self.codec.size(weight.size)


def from_matrix_view(matrix: Array, weight: Weight) -> Array:
    axis, shape = weight.channel_axis, weight.shape
    return np.moveaxis(matrix.reshape(shape[axis], *shape[:axis], *shape[axis + 1 :]), 0, axis)


def some_rows(values: Array, weight: Weight, step: int) -> Array:
    """Every `step`th row of the matrix view."""
    return np.moveaxis(values, weight.channel_axis, 0)[::step].reshape(-1, weight.columns).astype(np.float32)


def basis_without_data(values: Array, weight: Weight, form: Form) -> Basis:
    """A rotation, if it makes the weights themselves round better."""
    rotated = rotation(form.group)
    if not form.group or form.must_rotate:
        return rotated
    rows = some_rows(values, weight, max(min(weight.size // _TRIAL_ELEMENTS, weight.channels // _TRIAL_ROWS), 1))
    plain, error = (noise.column_errors(x, form.codec, form.block_size).sum() for x in (rows, rotated.of_weights(rows)))
    return rotated if noise.pays(rotated, error, plain, weight.size, form.codec) else PLAIN


def described(weight: Weight, form: Form, data: Array, scales: Array | None, method: Method, basis: Basis) -> Encoded:
    if scales is not None and form.granularity == "block":
        scaling.check_block_scales(scales)
    storage = weight.shape, weight.channel_axis, form.bits, data, scales
    return Encoded(*storage, basis=basis, rounding=None if scales is None else method, paired_axes=form.paired_axes)


def encode(values: Array, weight: Weight, form: Form, basis: Basis, emit: Emit) -> scaling.Scales | None:
    """Emit the stored bytes in order, and return the scales. Raises Unencodable."""
    if form.codec.is_float:
        _halve(values, emit)
        return None
    if weight.channel_axis == 0 and form.granularity != "tensor":
        return _by_rows(values, weight, form, basis, emit)
    splits_pairs = form.paired_axes and 0 not in (weight.channel_axis, form.paired_axes[0])
    if form.method == "nearest" and form.granularity != "block" and not splits_pairs and basis is PLAIN:
        return _in_two_passes(values, weight, form, emit)
    codes, scales = round_rows(basis.of_weights(weight.matrix(values)), weight, form)
    emit(form.codec.pack(from_matrix_view(codes, weight)))
    return scales


def _pieces(values: Array, codec: Codec) -> Iterator[Array]:
    """Runs along the first axis, as float32. Each but the last packs into whole bytes, and holds whole pairs."""
    unit = max(codec.per_byte, 2)
    step = max(_PIECE_ELEMENTS * len(values) // values.size // unit, 1) * unit
    released = 0
    for start in range(0, len(values), step):
        yield values[start : start + step].astype(np.float32, copy=False)
        done = values[released : start + step]
        if done.nbytes >= 4 * PIECE_BYTES and values.flags.c_contiguous:
            release(done)
            released = start + step


def _halve(values: Array, emit: Emit) -> None:
    peak = 0.0
    for piece in _pieces(values.reshape(-1) if values.flags.c_contiguous else values, FLOAT16):
        peak = max(peak, float(scaling.peaks(piece.reshape(-1))))
        with np.errstate(over="ignore"):
            emit(FLOAT16.pack(piece))
    scaling.check_float16(peak)


def _by_rows(values: Array, weight: Weight, form: Form, basis: Basis, emit: Emit) -> scaling.Scales:
    scales = []
    for piece in _pieces(values, form.codec):
        codes, piece_scales = round_rows(basis.of_weights(piece.reshape(len(piece), -1)), weight, form)
        emit(form.codec.pack(codes))
        scales.append(piece_scales)
    return scales[0] if len(scales) == 1 else np.concatenate(scales)


def _in_two_passes(values: Array, weight: Weight, form: Form, emit: Emit) -> scaling.Scales:
    """For scales that span the pieces: one for the tensor, or one for each index of a later axis."""
    axis = weight.channel_axis if form.granularity == "channel" else None
    others = tuple(other for other in range(values.ndim) if other != axis)

    def peaks(piece: Array) -> Array:
        if not form.paired_axes:
            return scaling.peaks(piece, others)
        found = pair_peaks(piece, weight.channel_axis, form.paired_axes)
        return found.max(keepdims=True) if axis is None else found

    peak = np.max([peaks(piece) for piece in _pieces(values, form.codec)], axis=0).reshape(-1)
    scales = scaling.scales_for(peak, form.codec)
    spread = scales.reshape([-1 if each == axis else 1 for each in range(values.ndim)])
    for piece in _pieces(values, form.codec):
        emit(form.codec.pack(scaling.nearest(piece, spread, form.codec, may_overflow=False)))
    return scales


def round_rows(rows: Array, weight: Weight, form: Form) -> tuple[Array, scaling.Scales]:
    """Codes, as floats, and scales for some rows of the matrix view; all of them if there is one scale."""
    codec, is_block = form.codec, form.granularity == "block"
    if is_block:
        runs = rows.reshape(len(rows), -1, form.block_size)
    else:
        runs = rows.reshape(1, -1) if form.granularity == "tensor" else rows
    if form.method != "nearest" and codec.is_coarse:
        scales = scaling.search_scales(runs, codec, is_block)
    elif form.paired_axes:
        stored = rows.reshape(len(rows), *(weight.shape[axis] for axis in sorted(form.paired_axes)))
        peak = pair_peaks(np.moveaxis(stored, 0, weight.channel_axis), weight.channel_axis, form.paired_axes)
        scales = scaling.scales_for(peak.max(keepdims=True) if form.granularity == "tensor" else peak, codec)
    else:  # with fine steps, a clipped peak costs about as much as the smaller scale saves
        scales = scaling.scales_for(scaling.peaks(runs), codec, is_block)
    if form.method == "nearest":
        return scaling.nearest(runs, scales[..., None], codec, may_overflow=False).reshape(rows.shape), scales
    scaled = runs * (1 / scales[..., None])
    if is_block:  # errors cancel only among codes that share a scale
        return squant(scaled.reshape(-1, form.block_size, 1), codec).reshape(rows.shape), scales
    positions = math.prod(weight.shape[axis] for axis in weight.kernel_axes)
    others = [axis for axis in range(len(weight.shape)) if axis != weight.channel_axis]
    if weight.kernel_axes and others[-1] in weight.kernel_axes:
        return squant(scaled.reshape(len(rows), -1, positions), codec).reshape(rows.shape), scales
    return squant(scaled.reshape(len(rows), positions, -1).mT, codec).mT.reshape(rows.shape), scales

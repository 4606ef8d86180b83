"""Encoding one weight without data, in pieces that fit the processor's cache."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from quantizer.algorithms.rotation import rounds_better
from quantizer.algorithms.squant import squant
from quantizer.core.encoding import Granularity
from quantizer.core.layers import Weight
from quantizer.core.statistics import Need
from quantizer.numerics import Array, scaling
from quantizer.numerics.codecs import CODECS, Codec
from quantizer.numerics.encoded import Encoded, Method
from quantizer.numerics.headroom import Axes, pair_peaks
from quantizer.numerics.rotation import PLAIN, Basis, rotation
from tflite_schema.computed import Computed, Data
from tflite_schema.pages import PIECE_BYTES, release

Emit = Callable[[Array], None]
#: The stored bytes of a piece, given where it starts along the first axis.
Pack = Callable[[int, Array], Array]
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
    has_bfloat16_scales: bool = False

    @property
    def codec(self) -> Codec:
        codec = CODECS[self.bits].in_blocks if self.block_size else CODECS[self.bits]
        return replace(codec, has_bfloat16_scales=True) if self.has_bfloat16_scales else codec

    @property
    def needs(self) -> Need | None:
        """The statistics of its input that a weight in this form is encoded from, if any."""
        return "covariance" if self.method == "calibrated" else "variance" if self.may_scale else None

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
    return rotated if rounds_better(rows, rotated, weight.size, form.codec, form.block_size) else PLAIN


def described(weight: Weight, form: Form, data: Data, scales: Array | None, method: Method, basis: Basis) -> Encoded:
    if scales is not None and form.granularity == "block":
        scaling.check_block_scales(scales)
    storage = weight.shape, weight.channel_axis, form.bits, data, scales
    return Encoded(*storage, basis=basis, rounding=None if scales is None else method, paired_axes=form.paired_axes)


def encode(values: Array, weight: Weight, form: Form, basis: Basis, emit: Emit) -> scaling.Scales | None:
    """Emit the stored bytes in order, and return the scales. Raises Unencodable."""
    if weight.channel_axis == 0 and form.granularity != "tensor" and not form.codec.is_float:
        return _by_rows(values, weight, form, basis, emit)
    if takes_two_passes(weight, form) and basis is PLAIN:
        scales, pack = _first_pass(values, weight, form)
        for start, piece in _pieces(_runs(values, form), form.codec):
            emit(pack(start, piece))
        return scales
    codes, scales = round_rows(basis.of_weights(weight.matrix(values)), weight, form)
    emit(form.codec.pack(from_matrix_view(codes, weight)))
    return scales


def takes_two_passes(weight: Weight, form: Form) -> bool:
    """Whether one pass can find the scales, after which each code follows from its own value."""
    splits_pairs = form.paired_axes and 0 not in (weight.channel_axis, form.paired_axes[0])
    return form.method == "nearest" and form.granularity != "block" and not splits_pairs


def with_codes_to_come(values: Array, weight: Weight, form: Form, threads: int) -> Encoded:
    """The first pass alone. The second runs whenever the bytes are read, so `values` should be a view of the file."""
    scales, pack = _first_pass(values, weight, form)
    runs, codec = _runs(values, form), form.codec
    unit = codec.size(runs[: codec.per_byte].size)

    def read(start: int, stop: int) -> Array:
        first, data = start // unit * codec.per_byte, np.empty(stop - start, np.uint8)
        part, done = runs[first : -(-stop // unit) * codec.per_byte], 0
        for offset, piece in _pieces(part, codec):
            packed = pack(first + offset, piece)
            data[done : done + len(packed)] = packed
            done += len(packed)
        release(part)
        return data

    return described(weight, form, Computed(form.length(weight), unit, read, threads), scales, form.method, PLAIN)


def _runs(values: Array, form: Form) -> Array:
    """What is cut into pieces. Without scales, a piece need not hold whole rows."""
    return values.reshape(-1) if form.codec.is_float and values.flags.c_contiguous else values


def _pieces(values: Array, codec: Codec) -> Iterator[tuple[int, Array]]:
    """Runs along the first axis as float32, with their starts. All but the last hold whole bytes and whole pairs."""
    unit = max(codec.per_byte, 2)
    step = max(_PIECE_ELEMENTS * len(values) // values.size // unit, 1) * unit
    released = 0
    for start in range(0, len(values), step):
        yield start, values[start : start + step].astype(np.float32, copy=False)
        done = values[released : start + step]
        if done.nbytes >= 4 * PIECE_BYTES and values.flags.c_contiguous:
            release(done)
            released = start + step


def _by_rows(values: Array, weight: Weight, form: Form, basis: Basis, emit: Emit) -> scaling.Scales:
    scales = []
    for _, piece in _pieces(values, form.codec):
        codes, piece_scales = round_rows(basis.of_weights(piece.reshape(len(piece), -1)), weight, form)
        emit(form.codec.pack(codes))
        scales.append(piece_scales)
    return scales[0] if len(scales) == 1 else np.concatenate(scales)


def _first_pass(values: Array, weight: Weight, form: Form) -> tuple[scaling.Scales | None, Pack]:
    codec, pieces = form.codec, _pieces(_runs(values, form), form.codec)
    if codec.is_float:
        scaling.check_float16(max(float(scaling.peaks(piece.reshape(-1))) for _, piece in pieces))
        return None, lambda _, piece: codec.pack(piece)
    axis = weight.channel_axis if form.granularity == "channel" else None
    others = tuple(other for other in range(values.ndim) if other != axis)

    def peaks(piece: Array) -> Array:
        if not form.paired_axes:
            return scaling.peaks(piece, others)
        found = pair_peaks(piece, weight.channel_axis, form.paired_axes)
        return found.max(keepdims=True) if axis is None else found

    each = (peaks(piece).reshape(-1) for _, piece in pieces)
    scales = scaling.scales_for(np.concatenate(list(each)) if axis == 0 else reduce(np.maximum, each), codec)
    spread = scales.reshape([-1 if other == axis else 1 for other in range(values.ndim)])

    def pack(start: int, piece: Array) -> Array:
        own = spread[start : start + len(piece)] if axis == 0 else spread
        return codec.pack(scaling.nearest(piece, own, codec, may_overflow=False))

    return scales, pack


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

"""Signed 8-bit weights that cannot saturate.

x86 has its fast integer product only for unsigned activations and signed weights. Without VNNI it first adds each two
neighbouring products in 16 bits, which holds only while those two codes sum to no more than 128. Scales that see to
that cost about 2 dB of the weights' own SNR, where 7-bit weights would cost 6.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from quantizer.core.layers import Weight
from quantizer.formats.onnx.file.stored import Blob
from quantizer.numerics import Array, scaling
from quantizer.numerics.codecs import INT8
from quantizer.numerics.encoded import Encoded
from tflite_schema.pages import release

_PIECE_ELEMENTS = 1 << 17


def wider_scales(weight: Weight, encoded: Encoded) -> Array | None:
    """None unless the matrix was rounded to nearest, since rounding it again would undo a better method."""
    assert encoded.scales is not None
    rows, first = next(_pieces(weight))
    if encoded.input_factors is not None or not np.array_equal(_codes(first, rows, encoded), encoded.codes()[rows]):
        return None
    sums = np.zeros(weight.channels, np.float32)
    for rows, piece in _pieces(weight):
        terms = piece.T if weight.channel_axis == 0 else piece
        found = np.abs(terms[:-1:2] + terms[1::2]).max(0, initial=0)
        channels = sums[rows] if weight.channel_axis == 0 else sums
        np.maximum(channels, found, out=channels)
    wanted = scaling.scales_for(sums.max(keepdims=True) if encoded.scales.size == 1 else sums, INT8)
    return np.maximum(encoded.scales, wanted) if np.isfinite(wanted).all() else None


def rounded_again(weight: Weight, encoded: Encoded, scales: Array) -> tuple[Encoded, Blob]:
    """The weight with those scales, and its codes on them, which are computed only as they are written."""
    widened = replace(encoded, scales=scales)

    def load() -> Array:
        codes = np.empty(weight.shape, np.int8)
        for rows, piece in _pieces(weight):
            codes[rows] = _codes(piece, rows, widened)
        return codes.reshape(-1).view(np.uint8)

    return widened, Blob(weight.size, load)


def _codes(piece: Array, rows: slice, encoded: Encoded) -> Array:
    scales = encoded.scales
    assert scales is not None
    return scaling.nearest(piece, scales[rows, None] if encoded.channel_axis == 0 and scales.size > 1 else scales, INT8)


def _pieces(weight: Weight) -> Iterator[tuple[slice, Array]]:
    """An even number of rows at a time, so that no pair is split."""
    values, step = weight.load(), max(_PIECE_ELEMENTS // weight.shape[1] // 2 * 2, 2)
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        yield rows, values[rows].astype(np.float32)
        release(values[rows])

"""GPTQ with a scale for each block of a row.

A block's scale is chosen only when its turn comes, since the errors before it have moved its weights by then. Each
candidate is tried by really rounding the block, and the one that adds the least output error is kept.
"""

import numpy as np

from quantizer.numerics import Array, scaling
from quantizer.numerics.codecs import Codec
from quantizer.numerics.gptq import Cholesky

_ROWS = 1024  # at a time, so that a block's errors under every candidate stay in the processor's cache


def block_gptq(matrix: Array, cholesky: Cholesky, codec: Codec, block: int) -> tuple[Array, Array]:
    """int8 codes for a matrix view, and (channels, blocks) scales. The factor's order must keep blocks together."""
    groups, columns = cholesky.order.shape
    weights = matrix.reshape(groups, -1, columns)
    codes, scales = np.empty(weights.shape, np.int8), np.empty((*weights.shape[:2], columns // block), np.float32)
    for group, order in enumerate(cholesky.order):
        places, block_places = np.argsort(order), np.argsort(order[::block])
        for start in range(0, weights.shape[1], _ROWS):
            rows = group, slice(start, start + _ROWS)
            found = _round(weights[rows].T[order], cholesky.upper[group], cholesky.pivots[group], codec, block)
            codes[rows], scales[rows] = found[0][places].T, found[1][block_places].T
    return codes.reshape(matrix.shape), scales.reshape(len(matrix), -1)


def _round(weights: Array, upper: Array, pivots: Array, codec: Codec, block: int) -> tuple[Array, Array]:
    """`weights` is (columns, rows), in the order of rounding, and becomes the errors."""
    (columns, rows), shares = weights.shape, np.array(codec.clippings, np.float32)[:, None]
    codes, scales = np.empty(weights.shape, np.int8), np.empty((columns // block, rows), np.float32)
    errors, code = np.empty((block, len(shares) * rows), np.float32), np.empty((len(shares), rows), np.float32)
    for start in range(0, columns, block):
        own = slice(start, start + block)
        wanted = weights[own] + upper[:start, own].T @ weights[:start]
        within = np.ascontiguousarray(upper[own, own].T)
        steps = scaling.scales_for(scaling.peaks(wanted, 0) * shares, codec, is_block=True)
        inverse, loss = 1 / steps, np.zeros(steps.shape, np.float32)
        for offset in range(block):
            value = (within[offset, :offset] @ errors[:offset]).reshape(steps.shape)
            value += wanted[offset]
            np.rint(np.multiply(value, inverse, out=code), out=code)
            np.minimum(np.maximum(code, codec.lowest, out=code), codec.limit, out=code)
            code *= steps
            np.subtract(weights[start + offset], code, out=errors[offset].reshape(steps.shape))
            value -= code
            value *= value
            value *= pivots[start + offset]
            loss += value
        best = loss.argmin(0) * rows + np.arange(rows)
        scales[start // block], left = steps.reshape(-1)[best], errors[:, best]
        codes[own] = np.rint((weights[own] - left) / scales[start // block])
        weights[own] = left
    return codes, scales

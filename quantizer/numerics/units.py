"""Telling from a first layer's weights that it takes raw readings, because a scaler was folded into it.

Folding divides each column by its input's spread, and moves the inputs' means into the bias. One scale for a row then
rounds the columns of the large inputs to zero, and generated inputs of about 1 never show it.
"""

import numpy as np

from quantizer.numerics import Array

#: Trained first layers measured under 8 dB on 15 public models. An int8 layer has about 40, so this leaves it 30.
_UNEVEN_DB = 10.0
#: Activations are about 1, and rounding errs by about 1% of the sums that such a bias cancels.
_CANCELLING_BIAS = 8.0
#: A column this far below the largest was pruned or has decayed, since no two units differ by so much.
_DEAD = 1e-7
_FEWEST_ROWS = 8  # with fewer, some columns are tiny by chance, so the smallest quarter do not count as smaller
_FLOAT16_FINEST = 2.0**-18  # the smallest magnitude that float16 still rounds as finely as int8 rounds a row


def column_sizes(values: Array, input_axis: int) -> Array:
    """Return the root mean square of the weights that multiply each input channel, without the dead ones."""
    others = tuple(axis for axis in range(values.ndim) if axis != input_axis)
    with np.errstate(all="ignore"):
        sizes: Array = np.sqrt(np.square(values, dtype=np.float32).mean(others, np.float64))
    sizes = np.extract(sizes > _DEAD * sizes.max(initial=0), sizes)
    is_by_chance = sizes.size and values.size < _FEWEST_ROWS * values.shape[input_axis]
    return sizes.clip(np.quantile(sizes, 0.25)) if is_by_chance else sizes


def are_uneven(sizes: Array) -> bool:
    """Return whether one scale for a row costs too much, were each input as large as its column is small."""
    return bool(sizes.size and np.mean(sizes**2) * np.mean(sizes**-2) > 10 ** (_UNEVEN_DB / 10))


def cancels_offsets(bias: Array) -> bool:
    """Return whether a bias is so large that it must be there to cancel the inputs' means."""
    return bool(bias.size and np.sqrt(np.square(bias, dtype=np.float64).mean()) > _CANCELLING_BIAS)


def fit_float16(sizes: Array) -> bool:
    return bool(sizes.min() >= _FLOAT16_FINEST)

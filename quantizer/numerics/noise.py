"""Estimates of the error that rounding will leave, by which a basis is chosen before a whole weight is rounded."""

import numpy as np

from quantizer.numerics import Array, scaling
from quantizer.numerics.codecs import Codec
from quantizer.numerics.rotation import Basis

#: The operators of a basis, with their tensors, in a prefill and a decode signature.
_OPERATOR_BYTES = 1200
#: A basis has to gain what its bytes would on wider weights, where a byte for each weight is worth 8 * 6 dB.
_DB_PER_BYTE_PER_WEIGHT = 8 * 6
#: It also takes time. At 8 bits the noise is low already, so only halving it is worth that.
_LEAST_DB, _LEAST_DB_FOR_8_BITS = 0.25, 3.0


def column_errors(rows: Array, codec: Codec, block: int) -> Array:
    """The squared error of rounding these weights to the nearest code, summed down each column."""
    runs = rows.reshape(len(rows), -1, block or rows.shape[1])
    scales = scaling.search_scales(runs, codec, bool(block))[..., None]
    error = (scaling.nearest(runs, scales, codec) * scales - runs).reshape(rows.shape).astype(np.float64)
    return np.asarray((error * error).sum(0))


def activation_noise(rows: Array, inputs: Array) -> float:
    """What a hybrid kernel's rounding of each input to 8 bits adds to the outputs of these weights."""
    steps = (inputs.max(1).clip(0) - inputs.min(1).clip(None, 0)).astype(np.float64) / 255
    return float(np.mean(steps**2) / 12 * np.square(rows, dtype=np.float64).sum())


def pays(basis: Basis, noise: float, plain_noise: float, elements: int, codec: Codec) -> bool:
    """Whether a basis that takes the noise of that many weights from `plain_noise` to `noise` is worth its cost."""
    added = _OPERATOR_BYTES + (0 if basis.factors is None else basis.factors.nbytes)
    worth = max(_DB_PER_BYTE_PER_WEIGHT * added / elements, _LEAST_DB if codec.is_coarse else _LEAST_DB_FOR_8_BITS)
    return bool(noise < plain_noise * 10 ** (-worth / 10))

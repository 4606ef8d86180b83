"""Moving a layer's activation outliers into its weights, after SmoothQuant (Xiao et al. 2022).

A hybrid kernel gives each row of its input one scale, so a few large columns, as in transformers, coarsen all the
others. Multiplying those columns by less than 1, and dividing the weights to match, shares the difficulty.

It takes only the variance of each column and a few rows. After a normalization the same columns are large for any
input, so generated samples find them too.
"""

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.hessian import Hessian

#: Smoothing adds an operator and a float for each column, and is used only where it gains enough SNR for those bytes.
#: Spent on wider weights, a byte for each weight would gain 8 * 6 dB. Smoothing must gain twice that, as it takes time.
_OPERATOR_BYTES = 200
_DB_PER_BYTE_PER_WEIGHT = 2 * 8 * 6
_LEAST_DB = 1.25  # a quarter of the noise; less is not worth another operator, however large the layer
_OUTLIERS = 0.05  # the share of columns that may be outliers. From 0.02 to 0.1 did alike on three transformers
_SMALLEST_FACTOR = 1e-3  # so that no column of weights grows more than a thousandfold


def input_factors(matrix: Array, elements: int, hessian: Hessian) -> Array | None:
    """What to multiply each input column of an int8 hybrid dense or 1x1 layer by; None where that does not pay.

    `matrix` holds some rows of weights that have that many elements in all.
    """
    weights, rows = matrix.astype(np.float64), hessian.whole_rows(hessian.examples)[0].astype(np.float64)
    variance = hessian.variance.reshape(-1).clip(0).astype(np.float64)
    power, weight_power = variance + hessian.mean.reshape(-1).astype(np.float64) ** 2, (weights**2).mean(0)
    # A column that hardly matters must not look like an outlier for having tiny weights.
    imbalance = (power / np.maximum(weight_power, 0.01 * weight_power.mean() + 1e-300)) ** 0.25
    # Not the median: a column that these samples leave idle may be the largest on others, so it sets no standard.
    usual = np.minimum(imbalance, np.quantile(imbalance, 1 - _OUTLIERS, method="lower"))
    typical = np.mean(usual**4) ** 0.25
    if not 0 < typical < np.inf:
        return None
    factors = (typical / np.maximum(imbalance, typical)).clip(_SMALLEST_FACTOR)

    def noise(factors: Array) -> float:
        inputs, stored = rows * factors, weights / factors
        input_steps = (inputs.max(1).clip(0) - inputs.min(1).clip(None, 0)) / 255
        weight_steps = np.abs(stored).max(1) / 127
        return float(np.mean(input_steps**2) * (stored**2).sum() + (weight_steps**2).sum() * (variance @ factors**2))

    worth = max(_DB_PER_BYTE_PER_WEIGHT * (4 * len(factors) + _OPERATOR_BYTES) / elements, _LEAST_DB)
    pays = noise(factors) < noise(np.ones_like(factors)) * 10 ** (-worth / 10)
    return factors.astype(np.float32) if pays else None

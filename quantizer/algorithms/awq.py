"""Activation-aware scaling (AWQ, Lin et al. 2023): weights that meet large inputs are stored larger, and so finer.

It takes the variance of each column of a layer's input.
"""

import numpy as np

from quantizer.numerics import Array

#: Floors, as shares of the typical power, so that a dead input or an unused column gets no extreme factor.
_LEAST_INPUT, _LEAST_WEIGHT = 1e-4, 1e-2


def awq_factors(weight_power: Array, power: Array) -> Array | None:
    """What to multiply each input column by, from the mean square of each column of weights and of the input.

    Once they are rotated, the output error follows the input's total power times the weights'. The fourth root of the
    ratio of the two makes that product least.
    """
    power = np.maximum(power, _LEAST_INPUT * max(np.median(power), _LEAST_INPUT * power.mean()))
    with np.errstate(all="ignore"):
        factors = (np.maximum(weight_power, _LEAST_WEIGHT * weight_power.mean()) / power) ** 0.25
        scaled: Array = (factors / np.median(factors)).astype(np.float32)
    return scaled if np.isfinite(scaled).all() else None

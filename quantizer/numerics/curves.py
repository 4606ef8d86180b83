"""Activation functions of one element, and the inputs past which they no longer change."""

import math
from collections.abc import Callable

import numpy as np

from quantizer.numerics import Array

Curve = Callable[[Array], Array]
_REACH = 16.0  # every usual activation function has settled by here
_GRID = np.linspace(-_REACH, _REACH, 2049)


def identity(x: Array) -> Array:
    return x


def sigmoid(x: Array) -> Array:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


def softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(x, 0))


def hard_sigmoid(x: Array, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    return np.asarray(np.clip(alpha * x + beta, 0, 1))


def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x)


def affine(gain: float, offset: float) -> Curve:
    return lambda x: gain * x + offset


def flat_beyond(curve: Curve, share: float) -> tuple[float, float]:
    """The inputs below and above which it stays within a share of its swing, from -3 to 3, of its limit.

    Infinite on a side where it does not settle.
    """
    with np.errstate(all="ignore"):
        values, (low, high) = curve(_GRID), curve(np.array([-3.0, 3.0]))
        tolerance = share * abs(high - low)
        below, above = (int(np.argmin(np.abs(side - side[0]) <= tolerance)) - 1 for side in (values, values[::-1]))
    fewest = len(_GRID) // 8  # a slope is also flat over a step or two
    ends = _GRID[below] if below > fewest else -math.inf, _GRID[-1 - above] if above > fewest else math.inf
    return (float(ends[0]), float(ends[1])) if ends[0] < 0 < ends[1] else (-math.inf, math.inf)

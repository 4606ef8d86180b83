"""Runs a kernel of many steps on a few rows at a time, so that its temporary arrays stay in the processor's cache."""

from collections.abc import Callable

import numpy as np

from quantizer.numerics import Array

_ELEMENTS = 1 << 15


def by_rows(function: Callable[[Array], Array], x: Array) -> Array:
    """The function must treat each vector along the last axis by itself, and keep its shape and type."""
    if x.size <= _ELEMENTS:
        return function(x)
    rows, step = x.reshape(-1, x.shape[-1]), max(_ELEMENTS // x.shape[-1], 1)
    result = np.empty_like(rows)
    for start in range(0, len(rows), step):
        result[start : start + step] = function(rows[start : start + step])
    return result.reshape(x.shape)

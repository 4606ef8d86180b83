"""Factoring and solving stacks of positive definite matrices. Each function may overwrite the matrices."""

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.lanes import one_lapack_thread

#: NumPy's solvers work in float64. From this many columns, SciPy's save more time and memory than their import costs.
_LARGE_COLUMNS = 512


def lower_factors(matrices: Array) -> Array:
    """Return the lower Cholesky factor of each matrix."""
    if matrices.shape[1] < _LARGE_COLUMNS:
        return np.linalg.cholesky(matrices)
    from scipy.linalg import cholesky

    with one_lapack_thread():
        for each in matrices:  # LAPACK works in place, so the assignment copies nothing
            each[:] = cholesky(each.T, overwrite_a=True, check_finite=False).T
    return matrices


def solved(matrices: Array, products: Array) -> Array:
    """Return what each matrix must be multiplied by to give its products."""
    if matrices.shape[1] < _LARGE_COLUMNS:
        return np.linalg.solve(matrices, products)
    from scipy.linalg import cho_solve

    with one_lapack_thread():
        pairs = zip(lower_factors(matrices), products, strict=True)
        return np.stack([cho_solve((lower.T, False), right, check_finite=False) for lower, right in pairs])

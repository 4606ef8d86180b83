"""Weights that make up for the error in a layer's input, as far as a linear map of that input can."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.hessian import Hessian
from quantizer.numerics.rotation import Basis
from quantizer.numerics.solvers import solved

_RIDGE = 0.01  # of the Hessian's mean diagonal, like GPTQ's damping


@dataclass(frozen=True)
class Gap:
    """What a layer's output lacks when it is given the quantized model's input."""

    mean: Array  # (groups, channels)
    products: Array  # (groups, channels, columns): the mean of its product with that input

    def in_basis(self, basis: Basis) -> "Gap":
        return Gap(self.mean, basis.of_inputs(self.products))


class GapAccumulator:
    """For matrices that multiply the same input."""

    def __init__(self, matrices: Sequence[Array], groups: int) -> None:
        self._weights = [matrix.reshape(groups, -1, matrix.shape[1]) for matrix in matrices]
        # The same sums can be taken in two orders. With many channels it is quicker to multiply by the weights last.
        self._is_deferred = matrices[0].shape[1] < 2 * sum(weights.shape[1] for weights in self._weights)
        zero: Array = np.zeros((), np.float32)
        self._error_sum = self._cross = zero
        self._sums, self._products, self._rows = [zero] * len(matrices), [zero] * len(matrices), 0

    def add(self, exact: Array, noisy: Array, shortfalls: Sequence[Array | None]) -> None:
        """The unfolded inputs in the float model and in the quantized one, and for each matrix what else its output
        has to make up for, if anything."""
        error = exact - noisy
        self._rows += error.shape[1]
        if self._is_deferred:
            self._error_sum, self._cross = self._error_sum + error.sum(1), self._cross + error.mT @ noisy
        for index, (weights, gap) in enumerate(zip(self._weights, shortfalls, strict=True)):
            if not self._is_deferred:
                gap = error @ weights.mT + (0 if gap is None else gap)
            if gap is not None:
                self._sums[index] = self._sums[index] + gap.sum(1)
                self._products[index] = self._products[index] + gap.mT @ noisy

    def finish(self) -> list[Gap | None]:
        """None for one that is not finite."""
        gaps = []
        for weights, total, products in zip(self._weights, self._sums, self._products, strict=True):
            if self._is_deferred:
                total = total + np.einsum("grc,gc->gr", weights, self._error_sum)
                products = products + weights @ self._cross
            gaps.append(Gap(total / self._rows, products / self._rows) if np.isfinite(products).all() else None)
        return gaps


def refit(matrix: Array, hessian: Hessian, gap: Gap, about_mean: bool) -> tuple[Array, Array]:
    """What to round in place of the float weights, and the error that is left in each channel's mean output.

    The gap is regressed on the quantized input, whose Hessian this is. The ridge grows with the ratio of columns to
    rows of samples, so that a layer with few rows keeps its weights.
    """
    mean, products = hessian.mean, gap.products.mT
    if about_mean:
        products = products - mean[:, :, None] * gap.mean[:, None, :]
    system = hessian.covariance.copy()
    if not about_mean:
        system += mean[:, :, None] * mean[:, None, :]
    diagonal = np.einsum("gii->gi", system)
    level = np.maximum(diagonal.mean(1, keepdims=True), 1e-6 * np.mean(mean * mean) + 1e-30)
    diagonal += diagonal.clip(0) * (matrix.shape[1] / hessian.rows) + _RIDGE * level
    try:
        change = solved(system, products).mT
    except np.linalg.LinAlgError:
        change = np.zeros_like(gap.products)
    offset = gap.mean - np.einsum("grc,gc->gr", change, mean)
    return matrix + change.reshape(matrix.shape), offset.reshape(-1).astype(np.float32)

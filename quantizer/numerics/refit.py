"""Weights that make up for the error in a layer's input, as far as a linear map of that input can."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.hessian import BATCH_ROWS, Hessian, HessianAccumulator

_RIDGE = 0.01  # of the Hessian's mean diagonal, like GPTQ's damping


@dataclass(frozen=True)
class Refit:
    hessian: Hessian  # of the inputs as the quantized model has them
    matrix: Array  # what to round in place of the float weights
    offset: Array  # the error that is left in each channel's mean output, for the bias to cancel


def refit(matrix: Array, inputs: Iterable[tuple[Array, Array]], about_mean: bool) -> Refit | None:
    """`inputs` are unfolded, as the float model has them and as the quantized one does. None if they are not finite.

    The gap between the two outputs is regressed on the quantized input. The ridge grows with the ratio of columns to
    rows of samples, so that a layer with few rows keeps its weights.
    """
    accumulator = HessianAccumulator()
    gap_sum = products = np.zeros((), np.float32)
    for batch in _batches(inputs):
        exact, noisy = (np.concatenate(side, axis=1, dtype=np.float32) for side in zip(*batch, strict=True))
        weights = matrix.reshape(len(exact), -1, exact.shape[2])
        gap = (exact - noisy) @ weights.mT
        gap_sum, products = gap_sum + gap.sum(1), products + noisy.mT @ gap
        accumulator.add(noisy)
    hessian = accumulator.finish()
    if hessian is None or not np.isfinite(products).all():
        return None
    mean, gap_mean, columns = hessian.mean, gap_sum / hessian.rows, matrix.shape[1]
    products /= hessian.rows
    if about_mean:
        products -= mean[:, :, None] * gap_mean[:, None, :]
    system = hessian.covariance + (0 if about_mean else mean[:, :, None] * mean[:, None, :])
    diagonal = np.einsum("gii->gi", system)
    level = np.maximum(diagonal.mean(1, keepdims=True), 1e-6 * np.mean(mean * mean) + 1e-30)
    diagonal += diagonal.clip(0) * (columns / hessian.rows) + _RIDGE * level
    change = np.linalg.solve(system, products).mT
    offset = gap_mean - np.einsum("grc,gc->gr", change, mean)
    return Refit(hessian, matrix + change.reshape(matrix.shape), offset.reshape(-1).astype(np.float32))


def _batches(inputs: Iterable[tuple[Array, Array]]) -> Iterable[list[tuple[Array, Array]]]:
    pending: list[tuple[Array, Array]] = []
    for pair in inputs:
        pending.append(pair)
        if len(pending) * pair[0].shape[1] >= BATCH_ROWS:
            yield pending
            pending = []
    if pending:
        yield pending

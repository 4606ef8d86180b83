"""Weights that make up for the error in a layer's input, as far as a linear map of that input can."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.hessian import Hessian, HessianAccumulator

_RIDGE = 0.01
_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Refit:
    hessian: Hessian  # of the inputs as the quantized model has them
    matrix: Array  # what to round in place of the float weights
    offset: Array  # what the mean output then still lacks, for each channel


def refit(matrix: Array, inputs: Iterable[tuple[Array, Array]], about_mean: bool) -> Refit | None:
    """`inputs` are unfolded, as the float model has them and as the quantized one does. None if they are not finite.

    The float output's lead over the quantized one is regressed on the quantized input. The ridge grows with the
    columns for each row of samples, so that a layer with few rows keeps its weights.
    """
    accumulator = HessianAccumulator()
    lead_sum = products = np.zeros((), np.float32)
    for exact, noisy in _batches(inputs):
        weights = matrix.reshape(len(exact), -1, exact.shape[2])
        lead = (exact - noisy) @ weights.mT
        lead_sum, products = lead_sum + lead.sum(1), products + noisy.mT @ lead
        accumulator.add(noisy)
    hessian = accumulator.finish()
    if hessian is None or not np.isfinite(products).all():
        return None
    mean, lead_mean, columns = hessian.mean, lead_sum / hessian.rows, matrix.shape[1]
    products /= hessian.rows
    if about_mean:
        products -= mean[:, :, None] * lead_mean[:, None, :]
    system = hessian.covariance + (0 if about_mean else mean[:, :, None] * mean[:, None, :])
    diagonal = np.einsum("gii->gi", system)
    level = np.maximum(diagonal.mean(1, keepdims=True), 1e-6 * np.mean(mean * mean) + 1e-30)
    diagonal += diagonal.clip(0) * (columns / hessian.rows) + _RIDGE * level
    change = np.linalg.solve(system, products).mT
    offset = lead_mean - np.einsum("grc,gc->gr", change, mean)
    return Refit(hessian, matrix + change.reshape(matrix.shape), offset.reshape(-1).astype(np.float32))


def _batches(inputs: Iterable[tuple[Array, Array]]) -> Iterable[list[Array]]:
    pending: list[tuple[Array, Array]] = []
    for pair in inputs:
        pending.append(pair)
        if len(pending) * pair[0].shape[1] >= _BATCH_ROWS:
            yield [np.concatenate(side, axis=1, dtype=np.float32) for side in zip(*pending, strict=True)]
            pending = []
    if pending:
        yield [np.concatenate(side, axis=1, dtype=np.float32) for side in zip(*pending, strict=True)]

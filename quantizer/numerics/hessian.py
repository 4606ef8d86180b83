"""The Hessian of a layer's output error: the mean outer product of its inputs, kept as a mean and a covariance."""

from dataclasses import dataclass

import numpy as np

from quantizer.numerics import Array

#: Wider inputs get only a mean and a variance for each column. A covariance this wide takes 256 MiB.
MAX_COLUMNS = 8192
BATCH_ROWS = 1024  # rows wait for this many, since BLAS is slow on thin batches
_EXAMPLES = 128  # rows that are kept as they are, to judge smoothing by


@dataclass(frozen=True)
class Hessian:
    rows: int
    mean: Array  # (groups, columns)
    covariance: Array  # (groups, columns, columns) about the mean, or (groups, columns): only its diagonal
    examples: Array  # (groups, a few rows, columns)


def bytes_needed(groups: int, columns: int) -> int:
    return 4 * groups * columns * (BATCH_ROWS + _EXAMPLES + (columns if columns <= MAX_COLUMNS else 1))


class HessianAccumulator:
    def __init__(self) -> None:
        self._pending: list[Array] = []
        self._pending_rows = self._rows = 0

    def add(self, rows: Array) -> None:
        """`rows` is (groups, positions, columns)."""
        self._pending.append(rows)
        self._pending_rows += rows.shape[1]
        if self._pending_rows >= BATCH_ROWS:
            self._flush()

    def _flush(self) -> None:
        rows = np.concatenate(self._pending, axis=1, dtype=np.float32)
        self._pending, self._pending_rows = [], 0
        if not self._rows:
            # Sums are taken about the first batch's mean, so that float32 keeps a small variance on a large mean.
            self._origin = rows.mean(1, keepdims=True)
            self._examples = rows[:, :: -(-rows.shape[1] // _EXAMPLES)].copy()
        rows -= self._origin
        total = rows.sum(1, dtype=np.float64)
        products = rows.mT @ rows if rows.shape[2] <= MAX_COLUMNS else np.einsum("gij,gij->gj", rows, rows)
        if not self._rows:
            self._sum, self._products = total, products
        else:
            self._sum += total
            self._products += products
        self._rows += rows.shape[1]

    def finish(self) -> Hessian | None:
        """None if the layer never ran, or saw values that are not finite."""
        if self._pending_rows:
            self._flush()
        if not self._rows or not np.isfinite(self._products).all():
            return None
        shift = (self._sum / self._rows).astype(np.float32)
        covariance = self._products
        covariance /= np.float32(self._rows)
        covariance -= shift[:, :, None] * shift[:, None, :] if covariance.ndim == 3 else shift * shift
        return Hessian(self._rows, self._origin[:, 0] + shift, covariance, self._examples)

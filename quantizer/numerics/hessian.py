"""The Hessian of a layer's output error: the mean outer product of its inputs, kept as a mean and a covariance."""

import math
from dataclasses import dataclass, replace

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.rotation import LARGEST_GROUP, Basis

#: A covariance this wide takes 256 MiB. Wider inputs are cut into spans of at most half that, whose correlations with
#: each other are dropped. Those that do not divide so get only a mean and a variance for each column.
MAX_COLUMNS = 8192
BATCH_ROWS = 1024  # rows wait for this many, since BLAS is slow on thin batches
_LINES = 64  # of a covariance, that stay in the processor's cache
_EXAMPLES = 128  # rows that are kept as they are, to judge the rounding of activations by


@dataclass(frozen=True)
class Hessian:
    rows: int
    mean: Array  # (groups, columns)
    covariance: Array  # (groups, columns, columns) about the mean, or (groups, columns): only its diagonal
    examples: Array  # (groups, a few rows, columns)
    spans: int = 1  # if more than one, the groups are consecutive parts of the same rows

    @property
    def variance(self) -> Array:
        return self.covariance if self.covariance.ndim == 2 else np.einsum("gii->gi", self.covariance)

    @property
    def power(self) -> Array:
        """The mean square of each column."""
        return np.reshape(self.variance.clip(0) + self.mean.astype(np.float64) ** 2, -1)

    def whole_rows(self, values: Array) -> Array:
        """(groups, ..., columns) with the spans joined again."""
        return np.concatenate(values, axis=-1)[None] if self.spans > 1 else values

    def in_basis(self, basis: Basis) -> "Hessian":
        """Of the inputs as that basis has them."""
        parts = [None] * self.spans if basis.factors is None else np.split(basis.factors, self.spans)
        bases = [Basis(factors, basis.group) for factors in parts]

        def changed(values: Array) -> Array:
            return np.stack([each.of_inputs(rows) for each, rows in zip(bases, values, strict=True)])

        covariance = changed(changed(self.covariance).mT)
        return Hessian(self.rows, changed(self.mean), covariance, changed(self.examples), self.spans)

    def with_floor(self, share: float) -> "Hessian":
        """With that share of the mean diagonal added to every column's variance."""
        floor = np.float32(share * np.mean(self.variance + self.mean**2))
        spread = np.eye(self.mean.shape[1], dtype=np.float32) if self.covariance.ndim == 3 else 1
        return replace(self, covariance=self.covariance + floor * spread)


def spans_for(groups: int, columns: int) -> int:
    if columns <= MAX_COLUMNS or groups > 1:
        return 1
    unit = math.gcd(columns, LARGEST_GROUP)  # so that no rotation, and no usual block, lies in two spans
    fitting = (n for n in range(2, 16 * columns // MAX_COLUMNS) if 2 * columns <= n * MAX_COLUMNS)
    return next((count for count in fitting if columns % (count * unit) == 0), 1)


def in_spans(rows: Array, spans: int) -> Array:
    """(groups, rows, columns), with a lone group's columns cut into that many groups."""
    return rows.reshape(rows.shape[1], spans, -1).swapaxes(0, 1) if spans > 1 else rows


def bytes_needed(groups: int, columns: int, is_diagonal: bool = False) -> int:
    width = columns // spans_for(groups, columns)
    return 4 * groups * columns * (BATCH_ROWS + _EXAMPLES + (1 if is_diagonal or width > MAX_COLUMNS else width))


class HessianAccumulator:
    def __init__(self, is_diagonal: bool = False) -> None:
        self._is_diagonal = is_diagonal
        self._pending: list[Array] = []
        self._pending_rows = self._rows = 0

    def add(self, rows: Array) -> None:
        """`rows` is (groups, positions, columns)."""
        self._spans = spans_for(len(rows), rows.shape[2])
        self._pending.append(in_spans(rows, self._spans))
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
        is_diagonal = self._is_diagonal or rows.shape[2] > MAX_COLUMNS
        products = np.einsum("gij,gij->gj", rows, rows) if is_diagonal else rows.mT @ rows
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
        if not self._rows:
            return None
        return from_sums(self._rows, self._origin[:, 0], self._sum, self._products, self._examples, self._spans)


def from_sums(
    rows: int, origin: Array, total: Array, products: Array, examples: Array, spans: int = 1
) -> Hessian | None:
    """The sums are about `origin`, and `products` becomes the covariance. None if they are not finite."""
    if not np.isfinite(products).all():
        return None
    shift = (total / rows).astype(np.float32)
    products /= np.float32(rows)
    if products.ndim == 2:
        products -= shift * shift
    for start in range(0, shift.shape[1] * (products.ndim == 3), _LINES):
        products[:, start : start + _LINES] -= shift[:, start : start + _LINES, None] * shift[:, None, :]
    return Hessian(rows, origin + shift, products, examples, spans)

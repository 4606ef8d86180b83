"""Operators that read or write by index. They move stored elements, and do not rescale them."""

from collections.abc import Callable

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from quantizer.runtimes.interpreter.limits import checked
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import Op


def in_range(indices: Array, length: int | Array) -> Array:
    """NumPy would count a negative index from the end, where the runtime refuses it."""
    if ((indices < 0) | (indices >= length)).any():
        raise ModelError(f"its indices run from {indices.min()} to {indices.max()}, outside a length of {length}")
    return indices


@kernel(Op.GATHER, stored=True)
def gather(x: Array, indices: Array, *, axis: int, batch_dims: int) -> Array:
    axis, batch_dims = range(x.ndim)[axis], batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    shape = checked((*x.shape[:axis], *indices.shape[batch_dims:], *x.shape[axis + 1 :]))
    in_range(indices, x.shape[axis])
    if not batch_dims:
        return x.take(indices, axis)
    items = [x[item].take(indices[item], axis - batch_dims) for item in np.ndindex(x.shape[:batch_dims])]
    return np.array(items, x.dtype).reshape(shape)


def _places(indices: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """From coordinates along the last axis to an index that NumPy takes."""
    return tuple(np.moveaxis(in_range(indices, np.array(shape[: indices.shape[-1]])), -1, 0))


@kernel(Op.GATHER_ND, stored=True)
def gather_nd(x: Array, indices: Array) -> Array:
    checked((*indices.shape[:-1], *x.shape[indices.shape[-1] :]))
    return x[_places(indices, x.shape)]


@kernel(Op.SCATTER_ND, stored=True)
def scatter_nd(indices: Array, updates: Array, shape: Array) -> Array:
    y = np.zeros(checked(shape), updates.dtype)
    np.add.at(y, _places(indices, y.shape), updates)
    return y


@kernel(Op.SPARSE_TO_DENSE, stored=True)
def sparse_to_dense(indices: Array, shape: Array, values: Array, default: Array) -> Array:
    y = np.full(checked(shape), default.reshape(()))
    y[_places(indices.reshape(-1, y.ndim), y.shape)] = values
    return y


@kernel(Op.DYNAMIC_UPDATE_SLICE, stored=True)
def dynamic_update_slice(x: Array, update: Array, begin: Array) -> Array:
    """An update that would stick out is moved until it fits."""
    starts = begin.clip(0, np.subtract(x.shape, update.shape)).tolist()
    y = x.copy()
    y[tuple(slice(start, start + n) for start, n in zip(starts, update.shape, strict=True))] = update
    return y


@kernel(Op.MATRIX_SET_DIAG, stored=True)
def matrix_set_diag(x: Array, diagonal: Array) -> Array:
    y, along = x.copy(), np.arange(diagonal.shape[-1])
    y[..., along, along] = diagonal
    return y


@kernel(Op.MATRIX_DIAG, stored=True)
def matrix_diag(diagonal: Array) -> Array:
    return matrix_set_diag(np.zeros(checked((*diagonal.shape, diagonal.shape[-1])), diagonal.dtype), diagonal)


@kernel(Op.WHERE, stored=True)
def where(condition: Array) -> Array:
    checked((int(np.count_nonzero(condition)), condition.ndim))
    return np.argwhere(condition)


@kernel(Op.UNIQUE, stored=True)
def unique(x: Array) -> list[Array]:
    """In order of first appearance."""
    values, first, inverse = np.unique(x, return_index=True, return_inverse=True)
    order = first.argsort()
    return [values[order], order.argsort()[inverse]]


@kernel(Op.HASHTABLE_LOOKUP, stored=True)
def hashtable_lookup(wanted: Array, keys: Array, values: Array) -> list[Array]:
    checked((len(wanted), *values.shape[1:]))
    places = keys.searchsorted(wanted).clip(0, len(keys) - 1)
    rows, hits = values[places], keys[places] == wanted
    rows[~hits] = b"" if values.dtype.hasobject else 0
    return [rows, hits]


def _segments(combine: np.ufunc) -> Callable[[Array, Array, Array], Array]:
    def reduce(x: Array, ids: Array, count: Array) -> Array:
        """A negative id drops its element."""
        extremes = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
        empty = {np.maximum: extremes.min, np.minimum: extremes.max}.get(combine, combine.identity)  # type: ignore[call-overload]
        y = np.full(checked((count.item(), *x.shape[ids.ndim :])), empty, x.dtype)
        combine.at(y, ids[ids >= 0], x[ids >= 0])
        return y

    return reduce


unsorted_segment_sum = kernel(Op.UNSORTED_SEGMENT_SUM)(_segments(np.add))
kernel(Op.UNSORTED_SEGMENT_PROD)(_segments(np.multiply))
kernel(Op.UNSORTED_SEGMENT_MAX)(_segments(np.maximum))
kernel(Op.UNSORTED_SEGMENT_MIN)(_segments(np.minimum))


@kernel(Op.SEGMENT_SUM)
def segment_sum(x: Array, ids: Array) -> Array:
    return unsorted_segment_sum(x, ids, ids.max(initial=-1) + 1)

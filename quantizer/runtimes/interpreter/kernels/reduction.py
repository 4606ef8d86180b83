"""Reductions, normalizations and whatever else works along an axis."""

import math
from collections.abc import Callable

import numpy as np

from quantizer.numerics import Array
from quantizer.runtimes.interpreter.limits import checked
from quantizer.runtimes.interpreter.pieces import by_rows
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import Op
from tflite_schema.graph import Operator


def _axes(x: Array, axes: Array) -> tuple[int, ...]:
    """The runtime lets axes repeat, and ignores them for a scalar."""
    return tuple({axis + x.ndim if axis < 0 else axis for axis in axes.ravel().tolist()}) if x.ndim else ()


def _reducer(combine: np.ufunc) -> Callable[..., Array]:
    def reduce(x: Array, axes: Array, *, keep_dims: bool) -> Array:
        return np.asarray(combine.reduce(x, _axes(x, axes), x.dtype, keepdims=bool(keep_dims)))

    return reduce


total = kernel(Op.SUM)(_reducer(np.add))
kernel(Op.REDUCE_PROD)(_reducer(np.multiply))
kernel(Op.REDUCE_MAX, stored=True)(_reducer(np.maximum))
kernel(Op.REDUCE_MIN, stored=True)(_reducer(np.minimum))
kernel(Op.REDUCE_ANY)(_reducer(np.logical_or))
kernel(Op.REDUCE_ALL)(_reducer(np.logical_and))


@kernel(Op.MEAN)
def mean(x: Array, axes: Array, *, keep_dims: bool) -> Array:
    count = math.prod(x.shape[axis] for axis in _axes(x, axes))
    return total(x if x.dtype.kind == "f" else x.astype(np.int64), axes, keep_dims=keep_dims) / count


@kernel(Op.ARG_MAX, Op.ARG_MIN, stored=True)
def arg_extreme(x: Array, axis: Array, *, operator: Operator) -> Array:
    return np.asarray((x.argmax if operator.code == Op.ARG_MAX else x.argmin)(axis.item()))


@kernel(Op.CUMSUM)
def cumsum(x: Array, axis: Array, *, exclusive: bool, reverse: bool) -> Array:
    order = slice(None, None, -1 if reverse else 1)
    sums = x.swapaxes(0, axis.item())[order].cumsum(0, x.dtype)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return sums[order].swapaxes(0, axis.item())


@kernel(Op.TOPK_V2, stored=True)
def top_k(x: Array, k: Array) -> list[Array]:
    """Of equal values, the first comes first."""
    indices = np.argsort(-x if x.dtype.kind == "f" else ~x, kind="stable")[..., : k.item()]
    return [np.take_along_axis(x, indices, -1), indices]


@kernel(Op.SOFTMAX)
def softmax(x: Array, *, beta: float) -> Array:
    def of_rows(rows: Array) -> Array:
        powers: Array = rows - rows.max(-1, keepdims=True)
        np.exp(powers if beta == 1 else powers * beta, out=powers)
        powers /= powers.sum(-1, keepdims=True)
        return powers

    return by_rows(of_rows, x)


@kernel(Op.LOG_SOFTMAX)
def log_softmax(x: Array) -> Array:
    shifted: Array = x - x.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


@kernel(Op.L2_NORMALIZATION)
def l2_normalization(x: Array) -> Array:
    return np.asarray(x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-6))


@kernel(Op.LOCAL_RESPONSE_NORMALIZATION)
def local_response_normalization(x: Array, *, radius: int, bias: float, alpha: float, beta: float) -> Array:
    squares = x * x
    sums = squares.copy()
    for shift in range(1, min(radius + 1, x.shape[-1])):
        sums[..., shift:] += squares[..., :-shift]
        sums[..., :-shift] += squares[..., shift:]
    return np.asarray(x * (bias + alpha * sums) ** -beta)


@kernel(Op.RFFT2D)
def rfft_2d(x: Array, lengths: Array) -> Array:
    checked((*x.shape[:-2], *lengths))
    return np.fft.rfft2(x, lengths.tolist(), (-2, -1))

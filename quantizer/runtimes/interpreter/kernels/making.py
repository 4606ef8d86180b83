"""Operators that make a tensor from a description of it."""

import math

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from quantizer.runtimes.interpreter.limits import checked
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import Op


@kernel(Op.FILL, stored=True)
def fill(shape: Array, value: Array) -> Array:
    return np.full(checked(shape), value.reshape(()))


@kernel(Op.ZEROS_LIKE, stored=True)
def zeros_like(x: Array) -> Array:
    return np.zeros_like(x)


@kernel(Op.RANGE)
def range_(start: Array, limit: Array, delta: Array) -> Array:
    if not delta:
        raise ModelError("its step is zero")
    steps = np.full(checked([math.ceil(((limit - start) / delta).item())]), delta.reshape(()))
    steps[:1] = start
    return steps.cumsum(dtype=steps.dtype)  # the runtime adds as it goes, and so gathers the same rounding errors


@kernel(Op.ONE_HOT, stored=True)
def one_hot(indices: Array, depth: Array, on: Array, off: Array, *, axis: int) -> Array:
    checked((*indices.shape, depth.item()))
    return np.moveaxis(np.where(indices[..., None] == np.arange(depth.item()), on, off), -1, axis)


@kernel(Op.DILATE, stored=True)
def dilate(x: Array, dilations: Array, value: Array) -> Array:
    steps = dilations.tolist()
    y = np.full(checked((n - 1) * step + 1 for n, step in zip(x.shape, steps, strict=True)), value.reshape(()))
    y[tuple(slice(None, None, step) for step in steps)] = x
    return y

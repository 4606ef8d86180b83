"""Pools. Padding never counts as a value."""

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from quantizer.numerics.fake_quant import round_half_away
from quantizer.runtimes.interpreter import limits
from quantizer.runtimes.interpreter.coding import decode, is_quantized
from quantizer.runtimes.interpreter.kernels.windows import layout, windows
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import Op
from tflite_schema.graph import Operator


def _pool(combine: np.ufunc, x: Array, operator: Operator, fill: float = 0) -> Array:
    """Down the columns and then along the lines, which takes height + width passes instead of their product."""
    sizes, padding = (operator.option("filter_height"), operator.option("filter_width")), operator.option("padding")
    strides = operator.option("stride_h"), operator.option("stride_w")
    if sizes[0] * sizes[1] > limits.WINDOW_ELEMENTS:
        raise ModelError(f"its window is past the limit of {limits.WINDOW_ELEMENTS:,} elements")
    if sizes == x.shape[1:3] and layout(x.shape, sizes, strides, (1, 1), padding)[0] == (1, 1):
        return np.asarray(combine.reduce(combine.reduce(x, 1, keepdims=True), 2, keepdims=True))
    for size, stride in (((sizes[0], 1), (strides[0], 1)), ((1, sizes[1]), (1, strides[1]))):
        patches = windows(x, size, stride, (1, 1), padding, fill)
        first, *others = (patches[:, :, :, i, j] for i, j in np.ndindex(size))
        x = combine(first, others[0]) if others else first.copy()
        for other in others[1:]:
            combine(x, other, out=x)
    return x


def _average(x: Array, operator: Operator) -> Array:
    counts = _pool(np.add, np.ones((1, *x.shape[1:3], 1), x.dtype), operator)
    return np.asarray(_pool(np.add, x, operator) / counts)


def _as_output(codes: Array, operator: Operator) -> Array:
    """Integer pools do not rescale: they take their input's codes for their output's."""
    output = operator.outputs[0]
    return decode(codes, output) if is_quantized(output) else codes


@kernel(Op.MAX_POOL_2D, stored=True)
def max_pool_2d(x: Array, *, operator: Operator) -> Array:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return _as_output(_pool(np.maximum, x, operator, lowest), operator)


@kernel(Op.AVERAGE_POOL_2D, stored=True)
def average_pool_2d(x: Array, *, operator: Operator) -> Array:
    mean = _average(x.astype(np.float32, copy=False), operator)
    return mean if x.dtype.kind == "f" else _as_output(round_half_away(mean).astype(x.dtype), operator)


@kernel(Op.L2_POOL_2D)
def l2_pool_2d(x: Array, *, operator: Operator) -> Array:
    return np.asarray(np.sqrt(_average(x * x, operator)))

"""Hybrid, or dynamic-range, arithmetic: float activations are rounded to 8 bits before they meet integer weights.

The runtime multiplies the two sets of codes and scales the sum. Multiplying what the codes stand for gives the same
number, to float32's precision, and lets BLAS do it.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.fake_quant import round_half_away
from quantizer.runtimes.interpreter.coding import decode, is_quantized, qparams
from quantizer.targets.tflite import xnnpack
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator, Tensor
from tflite_schema.values import real_values

#: Takes a matrix, and gives it back with each row quantized by a scale of its own.
InputRounding = Callable[[Array], Array]


def exact(rows: Array) -> Array:
    return rows


def _reach(rows: Array) -> tuple[Array, Array]:
    return rows.min(1, keepdims=True, initial=0), rows.max(1, keepdims=True, initial=0)


def asymmetric(rows: Array) -> Array:
    """As XNNPACK rounds: 256 steps over a range that includes zero, with ties to even."""
    low, high = _reach(rows)
    steps_per_unit = np.where(high > low, 255 / (high - low), 1)
    steps: Array = rows * steps_per_unit
    np.rint(steps, out=steps)
    np.minimum(steps, np.rint(low * steps_per_unit) + 255, out=steps)
    steps /= steps_per_unit
    return steps


def asymmetric_built_in(rows: Array) -> Array:
    """The same with ties away from zero, and a zero point that is worked out in float64 from the nearer end."""
    low, high = (end.astype(np.float64) for end in _reach(rows))
    step = np.where(high > low, (high - low) / 255, 1)
    zero = round_half_away(np.where(1 - low / step < high / step, -128 - low / step, 127 - high / step))
    step, zero = step.astype(np.float32), zero.astype(np.float32)
    rounded: Array = round_half_away(rows * (1 / step) + zero).clip(-128, 127) - zero
    rounded *= step
    return rounded


def symmetric(rows: Array) -> Array:
    reach = np.abs(rows).max(1, keepdims=True, initial=0)
    steps_per_unit = np.where(reach > 0, 127 / reach, 1)
    rounded: Array = round_half_away(rows * steps_per_unit) / steps_per_unit
    return rounded


def is_hybrid(operator: Operator) -> bool:
    data = operator.input(2 if operator.code == Op.TRANSPOSE_CONV else 0)
    weights = operator.input(1) or operator.input(2)  # an LSTM may lack its input gate
    return data is not None and weights is not None and data.type == TensorType.FLOAT32 and is_quantized(weights)


def rounding_of(operator: Operator) -> InputRounding:
    """How the runtime rounds this operator's input: XNNPACK where it takes it, and else the built-in kernel."""
    if not is_hybrid(operator):
        return exact
    weights = operator.input(1)
    kind = None if weights is None else weights.type
    if kind in xnnpack.HYBRID.get(operator.code, ()):
        return asymmetric
    if operator.code == Op.CONV_2D and weights is not None and weights.quantization is not None:
        return asymmetric_built_in if np.ptp(weights.quantization.scale) else symmetric
    return asymmetric_built_in if operator.option("asymmetric_quantize_inputs", True) else symmetric


def hybrid_weights(stored: Array, tensor: Tensor, operator: Operator) -> Array:
    """The real values that a hybrid kernel takes its weights for."""
    if tensor.blocks is not None and operator.code == Op.FULLY_CONNECTED:
        scales = Tensor.constant("scales", _to_bfloat16(real_values(tensor.blocks.scales)))
        return decode(stored, replace(tensor, blocks=replace(tensor.blocks, scales=scales)))
    if tensor.type == TensorType.UINT8:  # the first hybrid models stored signed codes under this type
        return stored.view(np.int8) * np.float32(qparams(tensor)[0])
    return decode(stored, tensor)


def _to_bfloat16(values: Array) -> Array:
    bits = values.astype(np.float32).view(np.uint32)
    rounded: Array = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return rounded.view(np.float32)

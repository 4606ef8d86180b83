"""Curves on int16. The runtime interpolates them from short tables, so it errs by many steps, and these do too."""

import math
from collections.abc import Callable

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.fake_quant import round_half_away
from quantizer.runtimes.interpreter.coding import is_quantized, qparams
from quantizer.runtimes.interpreter.kernels import elementwise
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator

_LOW, _HIGH = -32768, 32767


def _is_int16(operator: Operator) -> bool:
    return all(t and t.type == TensorType.INT16 and is_quantized(t) for t in (operator.input(0), *operator.outputs))


def _table(curve: Callable[[Array], Array], start: float, stop: float, scale: float) -> Array:
    """513 codes, each moved to halve the error in the middle of the span that it begins."""
    exact = curve(np.linspace(start, stop, 1025)) * (65536 / 65535 / scale)
    knots = round_half_away(exact[::2])
    error = round_half_away((knots[:-1] + exact[2::2]) / 2) - round_half_away(exact[1::2])
    knots[:-1] -= round_half_away(error / 2)
    return np.nan_to_num(knots).clip(_LOW, _HIGH).astype(np.int64)


def _look_up(table: Array, codes: Array) -> Array:
    index, offset = 256 + (codes >> 7), codes & 127
    return np.asarray(table[index] + ((table[index + 1] - table[index]) * offset + 64 >> 7))


#: Each takes real inputs, the output's scale and the operator.
_CURVES: dict[int, Callable[[Array, float, Operator], Array]] = {
    Op.EXP: lambda x, scale, _: np.exp(x),
    Op.GELU: lambda x, scale, operator: elementwise.gelu(x, approximate=operator.option("approximate")),
    Op.LOG: lambda x, scale, _: np.where(x > 0, np.log(x), _LOW * scale),
    Op.RSQRT: lambda x, scale, _: np.where(x > 0, x**-0.5, _HIGH * scale),
}


@kernel(*_CURVES, stored=True, when=_is_int16)
def tabulated(x: Array, *, operator: Operator) -> Array:
    curve, scale, result_scale = _CURVES[operator.code], qparams(operator.inputs[0])[0], qparams(operator.outputs[0])[0]
    return _look_up(_table(lambda v: curve(v, result_scale, operator), _LOW * scale, _HIGH * scale, result_scale), x)


_EXP = _table(np.exp, -10, 0, 2 / 65535)
_ONE_OVER_ONE_PLUS = _table(lambda x: 1 / (1 + x), 0, 1, 2 / 65535)


@kernel(Op.SOFTMAX, stored=True, when=_is_int16)
def softmax(x: Array, *, beta: float, operator: Operator) -> Array:
    multiplier = qparams(operator.inputs[0])[0] * beta * 65535 / 10
    shift = 2.0 ** min(0, math.frexp(multiplier)[1])  # the runtime rounds before this shift, and again after it
    below = np.floor((x.astype(np.int64) - x.max(-1, keepdims=True)) * (multiplier / shift) + 0.5) * shift
    powers = _look_up(_EXP, (round_half_away(below) + _HIGH).clip(_LOW, _HIGH).astype(np.int64))
    fraction, bits = np.frexp(powers.sum(-1, keepdims=True))
    inverse = _look_up(
        _ONE_OVER_ONE_PLUS, (round_half_away(fraction * 2**17) - 3 * 2**15).clip(_LOW, _HIGH).astype(np.int64)
    )
    return round_half_away(powers * inverse / 2.0 ** (bits - 1)).clip(0, _HIGH).astype(np.int16)


@kernel(Op.TANH, stored=True, when=_is_int16)
def tanh(x: Array, *, operator: Operator) -> Array:
    """From the logistic function at steps of 1/24, after the input is rescaled by a 15-bit multiplier."""
    fraction, exponent = math.frexp(qparams(operator.inputs[0])[0] * 3 * 4096)
    rescaled = np.floor(x * math.ldexp(math.floor(fraction * 2**15), exponent - 15) + 0.5)
    knots = np.arange(256)
    values = np.interp(np.abs(rescaled) / 256, knots, _SIGMOID, right=65535) - 32768
    return round_half_away(np.copysign(values, rescaled)).clip(_LOW, _HIGH).astype(np.int16)


# Like the runtime's, this table has its knots moved to halve the error between them.
_EXACT = 65536 / (1 + np.exp(-np.arange(513) / 48))
_SIGMOID = np.rint(_EXACT[:-1:2] + (_EXACT[1::2] - (_EXACT[:-1:2] + _EXACT[2::2]) / 2) / 2).clip(0, 65535)

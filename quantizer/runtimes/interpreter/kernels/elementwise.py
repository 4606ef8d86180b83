"""Operators that work on each element alone, with broadcasting."""

import functools
import math
from collections.abc import Callable

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from quantizer.numerics.fake_quant import FakeQuant
from quantizer.runtimes.interpreter.coding import dtype_of
from quantizer.runtimes.interpreter.kernels.windows import spread
from quantizer.runtimes.interpreter.limits import TENSOR_ELEMENTS, checked
from quantizer.runtimes.interpreter.pieces import by_rows
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import Op
from tflite_schema.graph import Operator
from tflite_schema.values import dequantize

Binary = Callable[[Array, Array], Array]


def _unary(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    # A ufunc would take a surplus input for the place to write its result.
    return lambda x: function(x)


def _binary(function: Binary) -> Binary:
    def broadcasting(x: Array, y: Array) -> Array:
        if x.shape == y.shape:
            return function(x, y)
        if x.size * y.size > TENSOR_ELEMENTS:
            checked(np.broadcast_shapes(x.shape, y.shape))
        return function(x, spread(y, x))

    return broadcasting


def _divisor(y: Array) -> Array:
    if y.dtype.kind != "f" and not y.all():
        raise ModelError("it divides an integer by zero")
    return y


def _divide(x: Array, y: Array) -> Array:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, _divisor(y))) // y  # integers go towards zero


def logistic(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _prelu(x: Array, alpha: Array) -> Array:
    y: Array = x.clip(-np.inf, 0) * alpha
    y += x.clip(0, np.inf)
    return y


_UNARY: dict[Op, Callable[[Array], Array]] = {
    Op.ABS: np.abs,
    Op.CEIL: np.ceil,
    Op.COMPLEX_ABS: np.abs,
    Op.COS: np.cos,
    Op.ELU: lambda x: np.where(x < 0, np.expm1(x), x),
    Op.EXP: np.exp,
    Op.FLOOR: np.floor,
    Op.HARD_SWISH: lambda x: x * (x / 6 + 0.5).clip(0, 1),
    Op.IMAG: np.imag,
    Op.LOG: np.log,
    Op.LOGICAL_NOT: np.logical_not,
    Op.LOGISTIC: logistic,
    Op.NEG: np.negative,
    Op.QUANTIZE: lambda x: x,  # reading the input and storing the output do all the work
    Op.REAL: np.real,
    Op.RELU: lambda x: x.clip(0, np.inf),
    Op.RELU6: lambda x: x.clip(0, 6),
    Op.RELU_0_TO_1: lambda x: x.clip(0, 1),
    Op.RELU_N1_TO_1: lambda x: x.clip(-1, 1),
    Op.ROUND: np.rint,
    Op.RSQRT: lambda x: 1 / np.sqrt(x),
    Op.SIGN: np.sign,
    Op.SIN: np.sin,
    Op.SQRT: np.sqrt,
    Op.SQUARE: np.square,
    Op.TANH: np.tanh,
}
_BINARY: dict[Op, Binary] = {
    Op.ADD: np.add,
    Op.ATAN2: np.arctan2,
    Op.DIV: _divide,
    Op.EQUAL: np.equal,
    Op.FLOOR_DIV: lambda x, y: np.floor(x / y) if x.dtype.kind == "f" else x // _divisor(y),
    Op.FLOOR_MOD: lambda x, y: x % _divisor(y),
    Op.GREATER: np.greater,
    Op.GREATER_EQUAL: np.greater_equal,
    Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal,
    Op.LOGICAL_AND: np.logical_and,
    Op.LOGICAL_OR: np.logical_or,
    Op.MUL: np.multiply,
    Op.NOT_EQUAL: np.not_equal,
    Op.POW: np.power,
    Op.PRELU: _prelu,
    Op.SQUARED_DIFFERENCE: lambda x, y: np.square(x - y),
    Op.SUB: np.subtract,
}
#: The runtime applies these to the codes, without rescaling them.
_BINARY_ON_CODES: dict[Op, Binary] = {
    Op.BITWISE_XOR: np.bitwise_xor,
    Op.MAXIMUM: np.maximum,
    Op.MINIMUM: np.minimum,
    Op.RIGHT_SHIFT: lambda x, y: x >> y.clip(0, 8 * x.itemsize - 1),
}

for _code, _function in _UNARY.items():
    kernel(_code)(_unary(_function))
for _code, _operation in (_BINARY | _BINARY_ON_CODES).items():
    kernel(_code, stored=_code in _BINARY_ON_CODES)(_binary(_operation))


@kernel(Op.ADD_N)
def add_n(*terms: Array) -> Array:
    return functools.reduce(_binary(np.add), terms)


@kernel(Op.LEAKY_RELU)
def leaky_relu(x: Array, *, alpha: float) -> Array:
    return _prelu(x, np.asarray(alpha, x.dtype))


@kernel(Op.GELU)
def gelu(x: Array, *, approximate: bool) -> Array:
    return by_rows(functools.partial(_gelu, approximate=approximate), x)


def _gelu(x: Array, approximate: bool) -> Array:
    if approximate:
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))  # type: ignore[no-any-return]
    # Abramowitz and Stegun's 7.1.26 for erfc is as exact as float32, and several times quicker than SciPy's.
    size = np.abs(x)
    t = 1 / (1 + 0.3275911 / math.sqrt(2) * size)
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return x.clip(0, np.inf) - 0.5 * size * series * np.exp(-0.5 * x * x)  # type: ignore[no-any-return]


@kernel(Op.SELECT_V2, stored=True)
def select_v2(condition: Array, x: Array, y: Array) -> Array:
    checked(np.broadcast_shapes(condition.shape, x.shape, y.shape))
    return np.where(condition, x, y)


@kernel(Op.SELECT, stored=True)
def select(condition: Array, x: Array, y: Array) -> Array:
    """A vector of conditions chooses along the first axis."""
    return select_v2(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


@kernel(Op.DEQUANTIZE, stored=True)
def dequantize_(codes: Array, *, operator: Operator) -> Array:
    tensor = operator.inputs[0]
    return codes if tensor is None or codes.dtype.kind == "f" else dequantize(codes, tensor)


@kernel(Op.FAKE_QUANT)
def fake_quant(x: Array, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Array:
    if not 1 < num_bits <= 16:
        raise ModelError(f"it cannot round to {num_bits} bits")
    if not max > min:
        raise ModelError("its range is empty")
    fake = FakeQuant.spanning(min, max, num_bits, narrow_range)
    return fake.real(fake.codes(x))


@kernel(Op.CAST, stored=True)
def cast(x: Array, *, operator: Operator) -> Array:
    dtype = dtype_of(operator.outputs[0])
    return (x if dtype.kind == "c" else x.real).astype(dtype)


@kernel(Op.BITCAST, stored=True)
def bitcast(x: Array, *, operator: Operator) -> Array:
    dtype = dtype_of(operator.outputs[0])
    shape = x.shape[:-1] if dtype.itemsize > x.itemsize else (*x.shape, -1) if dtype.itemsize < x.itemsize else x.shape
    return x.ravel().view(dtype).reshape(shape)


@kernel(Op.BUCKETIZE)
def bucketize(x: Array, *, boundaries: Array) -> Array:
    return np.searchsorted(boundaries, x, side="right")

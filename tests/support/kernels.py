"""Holding one operator of the reference interpreter against LiteRT."""

from dataclasses import dataclass, replace

import numpy as np

from quantizer.api.interpreter import Interpreter
from support import litert
from support.builder import Builder, quantization
from tflite_schema.enums import TensorType
from tflite_schema.graph import Quantization

F32 = np.float32


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(F32)


def positive(*shape, seed=0):
    return np.abs(normal(*shape, seed=seed)) + F32(0.3)


def whole(*shape, low=-9, high=10, dtype=np.int32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def truths(*shape, seed=0):
    return normal(*shape, seed=seed) > 0


@dataclass(frozen=True)
class Value:
    """An operand. A bare array is a graph input, and a bare list or number a constant."""

    array: np.ndarray
    role: str = "input"  # or "constant", or "variable"
    qparams: Quantization | None = None
    type: TensorType | None = None


def constant(array, qparams=None, kind=None):
    return Value(np.asarray(array), "constant", qparams, kind)


def variable(*shape, dtype=F32, qparams=None):
    return Value(np.zeros(shape, dtype), "variable", qparams)


def grid_for(array, dtype):
    """A scale and zero point that span the array."""
    low, high, info = min(float(array.min()), 0), max(float(array.max()), 1e-3), np.iinfo(dtype)
    if dtype == np.int16:
        return quantization(max(-low, high) / info.max)
    return quantization((high - low) / 255, round(info.min - low * 255 / (high - low)))


def coded(array, dtype, qparams=None, role="input"):
    qparams, info = qparams or grid_for(array, dtype), np.iinfo(dtype)
    codes = np.clip(np.rint(array / qparams.scale[0]) + qparams.zero_point[0], info.min, info.max)
    return Value(codes.astype(dtype), role, qparams)


def weights(array, axis=None, bits=8):
    """Symmetric codes, with a scale for each index along `axis` or else one in all."""
    others = tuple(other for other in range(array.ndim) if other != axis)
    scale = np.abs(array).max(others, keepdims=True) / (2 ** (bits - 1) - 1)
    codes = np.rint(array / scale).astype(np.int16 if bits == 16 else np.int8)
    return constant(codes, quantization(scale.ravel(), 0, axis or 0), TensorType.INT4 if bits == 4 else None)


class Case:
    """`outputs` gives each one's type, or its type and grid. LiteRT works out their shapes."""

    def __init__(self, code, inputs, table=None, outputs=(F32,), intermediates=(), **options):
        self.code, self.table, self.options, self.intermediates = code, table, options, intermediates
        self.inputs = [Value(x) if isinstance(x, np.ndarray) else x for x in inputs]
        self.outputs = [output if isinstance(output, tuple) else (output, None) for output in outputs]

    def __repr__(self):
        return self.code.name

    def with_operands(self, inputs, outputs):
        return Case(self.code, inputs, self.table, outputs, self.intermediates, **self.options)

    @property
    def feeds(self):
        return [x.array for x in self.inputs if isinstance(x, Value) and x.role == "input"]

    def model(self, shapes=None):
        b = Builder()
        outputs = [
            b.tensor(shape, dtype, quantization=qparams)
            for shape, (dtype, qparams) in zip(shapes or [()] * len(self.outputs), self.outputs, strict=True)
        ]
        b.op(self.code, [_tensor(b, x) for x in self.inputs], outputs, self.table, **self.options)
        b.graph.operators[0].intermediates = [
            b.tensor((0,), t, quantization=qparams) for t, qparams in self.intermediates
        ]
        return b.build(*outputs)

    def expected(self):
        return litert.run(self.model(), self.feeds, "builtin")

    def check(self, kernel_sets=litert.REQUIRED, steps=1, runs=1):
        """Floats agree to float32's rounding, codes to `steps`, and anything else exactly."""
        model = self.model([output.shape for output in self.expected()])
        for kernels in kernel_sets:
            oracle, ours = litert.load(model, kernels), Interpreter(model)
            for _ in range(runs):
                pairs = zip(litert.invoke(oracle, self.feeds), ours.run(self.feeds, raw=True).values(), strict=True)
                for (expected, actual), (_, qparams) in zip(pairs, self.outputs, strict=True):
                    assert_same(expected, actual, steps if qparams else 0, kernels)

    def quantized(self, dtype, shared=False, output=None):
        """The integer form of a float case. With `shared`, its inputs and outputs have one grid."""
        results = self.expected()
        floats = [x.array for x in self.inputs if _is_float(x)] + [y for y in results if y.dtype == F32]
        common = grid_for(np.concatenate([x.ravel() for x in floats]), dtype) if shared else None
        inputs = [coded(x.array, dtype, common, x.role) if _is_float(x) else x for x in self.inputs]
        outputs = [(dtype, output or common or grid_for(y, dtype)) if y.dtype == F32 else y.dtype for y in results]
        return self.with_operands(inputs, outputs)

    def changed(self, **operands):
        """`_1=x` replaces input 1."""
        inputs = [operands.get(f"_{position}", x) for position, x in enumerate(self.inputs)]
        return self.with_operands(inputs, operands.get("outputs", self.outputs))


def _is_float(x):
    return isinstance(x, Value) and x.array.dtype == F32


def _tensor(b, x):
    if not isinstance(x, Value):
        return x
    if x.role == "constant":
        return b.constant(x.array, x.type, quantization=x.qparams)
    make = b.input if x.role == "input" else b.tensor
    return make(x.array.shape, x.array.dtype, quantization=x.qparams, is_variable=x.role == "variable")


def assert_same(expected, actual, steps=0, message=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), message
    if expected.dtype.kind in "fc":
        size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5 * size, err_msg=message)
    elif steps:
        assert np.abs(actual.astype(np.int64) - expected).max() <= steps, message
    else:
        np.testing.assert_array_equal(actual, expected, message)


def as_constant(value):
    return replace(value, role="constant")

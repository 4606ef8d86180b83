"""Between a tensor's stored elements and its real values."""

from typing import Any

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from tflite_schema.enums import TensorType
from tflite_schema.graph import BITS, DTYPES, Tensor
from tflite_schema.values import dequantize

#: The least and greatest code of the types that hold quantized values. Wider ones hold biases, indices and counts.
_CODES: dict[int, tuple[int, int]] = {
    kind: (0, 2 ** BITS[kind] - 1) if kind.name[0] == "U" else (-(2 ** (BITS[kind] - 1)), 2 ** (BITS[kind] - 1) - 1)
    for kind in TensorType
    if "INT" in kind.name and BITS[kind] <= 16
}
_HELD_AS: dict[int, np.dtype[Any]] = DTYPES | {
    TensorType.INT4: np.dtype(np.int8),
    TensorType.UINT4: np.dtype(np.uint8),
    TensorType.INT2: np.dtype(np.int8),
    TensorType.BFLOAT16: np.dtype(np.float32),
    TensorType.STRING: np.dtype(object),
    TensorType.RESOURCE: np.dtype(object),
}


def dtype_of(tensor: Tensor) -> np.dtype[Any]:
    """What holds the tensor's stored elements while a model runs."""
    if tensor.type not in _HELD_AS:
        raise ModelError(f"the tensor '{tensor.label}' is of {tensor.type_name}, which needs --engine litert")
    return _HELD_AS[tensor.type]


def has_scale(tensor: Tensor) -> bool:
    # Old converters write a scale of zero on tensors that are not quantized.
    return tensor.blocks is not None or (tensor.quantization is not None and bool(tensor.quantization.scale.any()))


def is_quantized(tensor: Tensor) -> bool:
    return tensor.type in _CODES and has_scale(tensor)


def is_coded(tensor: Tensor) -> bool:
    """Whether a kernel that takes real values needs it decoded."""
    return tensor.type == TensorType.FLOAT16 or is_quantized(tensor)


def qparams(tensor: Tensor | None) -> tuple[float, int]:
    """The scale and zero point of a tensor that has one pair."""
    if tensor is None or tensor.quantization is None or not tensor.quantization.scale.size:
        raise ModelError("an integer tensor has no scale")
    zero_point = tensor.quantization.zero_point
    return float(tensor.quantization.scale[0]), int(zero_point[0]) if zero_point.size else 0


def zero_of(tensor: Tensor) -> int:
    return qparams(tensor)[1] if is_quantized(tensor) else 0


def decode(stored: Array, tensor: Tensor) -> Array:
    """Real values."""
    if stored.dtype.kind in "iu" and has_scale(tensor):
        return np.asarray(dequantize(stored, tensor))
    return stored.astype(np.float32) if tensor.type == TensorType.FLOAT16 else stored


def encode(values: Array, tensor: Tensor) -> Array:
    """Stored elements. Floats for an integer tensor that has a scale are quantized; integers are codes already."""
    dtype = dtype_of(tensor)
    if values.dtype == dtype:
        return values
    if values.dtype.kind == "f" and dtype.kind in "iu" and tensor.quantization is not None and has_scale(tensor):
        return _quantize(values, tensor, dtype)
    if dtype.kind == "O" and values.dtype.kind == "U":
        values = np.char.encode(values)
    return values.astype(dtype)


def _quantize(values: Array, tensor: Tensor, dtype: np.dtype[Any]) -> Array:
    assert tensor.quantization is not None
    scale, zero_point = tensor.quantization.scale, tensor.quantization.zero_point
    along = [-1 if scale.size > 1 and axis == tensor.quantization.axis else 1 for axis in range(values.ndim)]
    low, high = _CODES.get(tensor.type) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    steps: Array = np.asarray(values * (1 / scale).reshape(along), np.float32 if tensor.type in _CODES else np.float64)
    np.rint(steps, out=steps)
    if zero_point.any():
        steps += zero_point.astype(np.float32).reshape(along)
    return steps.clip(low, high, out=steps).astype(dtype)

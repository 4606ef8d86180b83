"""What the bytes of a constant tensor mean."""

import itertools
import math

import numpy as np
from numpy.typing import NDArray

from tflite_schema.enums import DimensionType, TensorType
from tflite_schema.graph import BITS, DTYPES, FormatError, Tensor
from tflite_schema.tables import Record

MAX_DENSIFIED_ELEMENTS = 1 << 28
_PACKED = (TensorType.INT4, TensorType.UINT4, TensorType.INT2)


def unpack(packed: NDArray[np.uint8], count: int, bits: int = 4, signed: bool = True) -> np.ndarray:
    """Return the first `count` codes of `bits` bits each, lowest bits first."""
    raised = np.stack([packed << np.uint8(shift) for shift in range(8 - bits, -1, -bits)], axis=-1).reshape(-1)[:count]
    return (raised.view(np.int8) if signed else raised) >> (8 - bits)


def stored_values(tensor: Tensor) -> np.ndarray:
    """Return a constant's elements in its shape: a view of the file, unless they are packed, sparse or strings."""
    data = np.zeros(0, np.uint8) if tensor.data is None else tensor.data[:]
    try:
        if tensor.type == TensorType.STRING:
            return _strings(data).reshape(tensor.shape)
        if tensor.type not in BITS:
            raise FormatError(f"{tensor.type_name} constants cannot be read")
        count = tensor.size if tensor.sparsity is None else 8 * len(data) // BITS[tensor.type]
        flat = _elements(data, tensor, count)
        return flat.reshape(tensor.shape) if tensor.sparsity is None else _densify(flat, tensor.shape, tensor.sparsity)
    except (ValueError, IndexError, TypeError, ZeroDivisionError, OverflowError) as error:
        raise FormatError(f"tensor '{tensor.label}' cannot be read: {error}") from error


def real_values(tensor: Tensor) -> np.ndarray:
    return dequantize(stored_values(tensor), tensor)


def dequantize(codes: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Return the float32 values that codes stand for under the tensor's scales; the codes themselves if it has none."""
    if codes.dtype.kind not in "iu":
        return codes
    try:
        if blocks := tensor.blocks:
            zero_points = None if blocks.zero_points is None else stored_values(blocks.zero_points)
            return _in_blocks(codes, blocks.extents(codes.shape), stored_values(blocks.scales), zero_points)
        if quantization := tensor.quantization:
            axis = min(quantization.axis, codes.ndim - 1)  # old files give a bias its weights' axis
            along = (-1,) + (1,) * (codes.ndim - 1 - axis) if len(quantization.scale) > 1 else ()
            real = codes.astype(np.float32)
            if quantization.zero_point.any():
                zero_point = quantization.zero_point.astype(np.float32)
                real -= zero_point.reshape(along) if len(zero_point) > 1 else zero_point[0]
            real *= quantization.scale.reshape(along)
            return real
    except ValueError as error:
        raise FormatError(f"the scales of tensor '{tensor.label}' do not fit its shape: {error}") from error
    return codes


def _in_blocks(
    codes: np.ndarray, extents: tuple[int, ...], scales: np.ndarray, zero_points: np.ndarray | None
) -> np.ndarray:
    """Dequantize blocks, of which the last along an axis may be short. Raises ValueError if the scales do not fit."""
    if len(extents) != codes.ndim or min(extents, default=1) < 1:
        raise ValueError(f"its blocks have the shape {list(extents)}")
    counts = [-(-length // extent) for length, extent in zip(codes.shape, extents, strict=True)]
    # Each axis is split into blocks and the places inside one, so that the scales broadcast.
    split = [
        n
        for count, extent, length in zip(counts, extents, codes.shape, strict=True)
        for n in (count, min(extent, length))
    ]
    padded = [count * extent for count, extent in zip(split[::2], split[1::2], strict=True)]
    whole = tuple(map(slice, codes.shape))
    real = np.zeros(padded, np.float32)
    real[whole] = codes
    blocked, spread = real.reshape(split), [n for count in counts for n in (count, 1)]
    if zero_points is not None:
        blocked -= zero_points.reshape(spread)
    blocked *= scales.reshape(spread)
    return real[whole]


def _elements(data: NDArray[np.uint8], tensor: Tensor, count: int) -> np.ndarray:
    if tensor.type in _PACKED:
        return unpack(data, count, BITS[tensor.type], signed=tensor.type != TensorType.UINT4)
    if tensor.type == TensorType.BFLOAT16:
        return (data[: 2 * count].view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if tensor.type not in DTYPES:
        raise FormatError(f"{tensor.type_name} constants cannot be read")
    return data[: count * DTYPES[tensor.type].itemsize].view(DTYPES[tensor.type])


def _strings(data: NDArray[np.uint8]) -> np.ndarray:
    """Read a string tensor: a count, that many offsets and one more, then the characters."""
    count = int(data[:4].view(np.int32)[0])
    offsets = data[4 : 4 * count + 8].view(np.int32)
    if (np.diff(offsets.astype(np.int64)) < 0).any() or offsets[0] < 0:
        raise FormatError("its strings overlap")
    return np.array([data[start:end].tobytes() for start, end in itertools.pairwise(offsets)], object)


def _densify(values: np.ndarray, shape: tuple[int, ...], sparsity: Record) -> np.ndarray:
    """Expand a sparse tensor. Each level of its traversal is an axis, or the inside of a block, dense or compressed."""
    order, blocked_axes, levels = sparsity["traversal_order"], sparsity["block_map"] or (), sparsity["dim_metadata"]
    if math.prod(shape) > MAX_DENSIFIED_ELEMENTS:
        raise FormatError(f"it is sparse, and has more than {MAX_DENSIFIED_ELEMENTS:,} elements, which is the limit")
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides += [strides[axis] for axis in blocked_axes]
    for block, axis in enumerate(blocked_axes):
        strides[axis] *= levels[order.index(len(shape) + block)]["dense_size"]
    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level["format"] == DimensionType.DENSE:
            if not 0 < len(positions) * level["dense_size"] <= math.prod(shape) and len(positions):
                raise FormatError("its sparse layout does not fit its shape")
            positions = (
                positions[:, None] + strides[axis] * np.arange(level["dense_size"] * bool(len(positions)))
            ).ravel()
        else:
            segments, indices = (np.asarray(level[f"array_{x}"]["values"], np.int64) for x in ("segments", "indices"))
            counts = np.diff(segments)
            if counts.sum() != len(indices):
                raise FormatError("its sparse segments do not fit its indices")
            positions = np.repeat(positions, counts) + strides[axis] * indices
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[positions] = values[: len(positions)]
    return dense.reshape(shape)

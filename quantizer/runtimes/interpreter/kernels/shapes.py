"""Operators that rearrange, join, cut or pad. They move stored elements, and do not rescale them."""

from typing import Any

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from quantizer.runtimes.interpreter.coding import decode, encode, is_quantized, qparams, zero_of
from quantizer.runtimes.interpreter.kernels.windows import padded
from quantizer.runtimes.interpreter.limits import checked
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import MirrorPadMode, Op, TensorType
from tflite_schema.graph import Operator


def _margins(paddings: Array) -> list[list[int]]:
    if (paddings < 0).any():
        raise ModelError("its padding is negative")
    margins: list[list[int]] = paddings.reshape(-1, 2).tolist()
    return margins


@kernel(Op.RESHAPE, stored=True)
def reshape(x: Array, shape: Array | None = None, *, new_shape: tuple[int, ...] | None = None) -> Array:
    if shape is not None and shape.ndim == 1 and shape.dtype.kind == "i":
        return x.reshape(shape.tolist())
    return x.reshape(() if new_shape in (None, (0,)) else new_shape)  # old files write a scalar's shape as [0]


@kernel(Op.SQUEEZE, stored=True)
def squeeze(x: Array, *, squeeze_dims: tuple[int, ...] | None = None) -> Array:
    return x.squeeze(tuple({axis % x.ndim for axis in squeeze_dims}) if squeeze_dims else None)


@kernel(Op.EXPAND_DIMS, stored=True)
def expand_dims(x: Array, axis: Array) -> Array:
    return np.expand_dims(x, axis.item())


@kernel(Op.TRANSPOSE, stored=True)
def transpose(x: Array, permutation: Array) -> Array:
    return x.transpose(permutation.tolist())


@kernel(Op.DENSIFY, stored=True)
def densify(x: Array) -> Array:
    """A sparse constant is made dense as it is read."""
    return x


@kernel(Op.SHAPE, stored=True)
def shape_of(x: Array) -> Array:
    return np.array(x.shape, np.int64)


@kernel(Op.RANK, stored=True)
def rank(x: Array) -> Array:
    return np.array(x.ndim)


@kernel(Op.CONCATENATION, stored=True)
def concatenation(*parts: Array, axis: int, operator: Operator) -> Array:
    checked([sum(part.size for part in parts)])
    output = operator.outputs[0]
    if output.type == TensorType.UINT8 and is_quantized(output):  # the one form that rescales
        parts = tuple(
            part if tensor is None or qparams(tensor) == qparams(output) else encode(decode(part, tensor), output)
            for part, tensor in zip(parts, operator.inputs, strict=True)
        )
    return np.concatenate(parts, axis)


@kernel(Op.PACK, stored=True)
def pack(*parts: Array, axis: int) -> Array:
    checked((len(parts), *parts[0].shape))
    return np.stack(parts, axis)


@kernel(Op.UNPACK, stored=True)
def unpack(x: Array, *, axis: int, operator: Operator) -> list[Array]:
    if x.shape[axis] != len(operator.outputs):
        raise ModelError(f"it has {len(operator.outputs)} outputs for an axis of length {x.shape[axis]}")
    return list(np.moveaxis(x, axis, 0))


@kernel(Op.SPLIT, stored=True)
def split(axis: Array, x: Array, *, operator: Operator) -> list[Array]:
    return np.split(x, len(operator.outputs), axis.item())


@kernel(Op.SPLIT_V, stored=True)
def split_v(x: Array, sizes: Array, axis: Array) -> list[Array]:
    rest = x.shape[axis.item()] - sizes[sizes >= 0].sum()
    return np.split(x, np.where(sizes < 0, rest, sizes).cumsum()[:-1], axis.item())


@kernel(Op.SLICE, stored=True)
def slice_(x: Array, begin: Array, size: Array) -> Array:
    cuts = []
    for length, start, count in zip(x.shape, begin.tolist(), size.tolist(), strict=True):
        stop = length if count == -1 else start + count
        if not 0 <= start <= stop <= length:
            raise ModelError(f"it takes {start}:{stop} of an axis of length {length}")
        cuts.append(slice(start, stop))
    return x[tuple(cuts)]


@kernel(Op.STRIDED_SLICE, stored=True)
def strided_slice(
    x: Array, begin: Array, end: Array, strides: Array, *, begin_mask: int, end_mask: int, ellipsis_mask: int,
    new_axis_mask: int, shrink_axis_mask: int, offset: bool,
) -> Array:  # fmt: skip
    cuts: list[Any] = []
    for axis, (start, stop, stride) in enumerate(zip(begin.tolist(), end.tolist(), strides.tolist(), strict=True)):
        bit = 1 << axis
        if ellipsis_mask & bit:
            cuts.append(...)
        elif new_axis_mask & bit:
            cuts.append(np.newaxis)
        elif shrink_axis_mask & bit:
            cuts.append(0 if begin_mask & bit else start)
        else:
            stop += start if offset else 0
            cuts.append(slice(None if begin_mask & bit else start, None if end_mask & bit else stop, stride))
    return x[tuple(cuts)]  # type: ignore[no-any-return]


@kernel(Op.PAD, Op.PADV2, stored=True)
def pad(x: Array, paddings: Array, value: Array | None = None, *, operator: Operator) -> Array:
    return padded(x, _margins(paddings), zero_of(operator.outputs[0]) if value is None else value.reshape(()))


@kernel(Op.MIRROR_PAD, stored=True)
def mirror_pad(x: Array, paddings: Array, *, mode: int) -> Array:
    checked(n + sum(margin) for n, margin in zip(x.shape, _margins(paddings), strict=True))
    return np.pad(x, paddings, "reflect" if mode == MirrorPadMode.REFLECT else "symmetric")


@kernel(Op.TILE, stored=True)
def tile(x: Array, multiples: Array) -> Array:
    checked(n * times for n, times in zip(x.shape, multiples.tolist(), strict=True))
    return np.tile(x, multiples)


@kernel(Op.BROADCAST_TO, stored=True)
def broadcast_to(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, checked(shape))


@kernel(Op.BROADCAST_ARGS)
def broadcast_args(first: Array, second: Array) -> Array:
    return np.array(np.broadcast_shapes(first.tolist(), second.tolist()), np.int64)


@kernel(Op.REVERSE_V2, stored=True)
def reverse(x: Array, axes: Array) -> Array:
    return np.flip(x, tuple(axes.ravel().tolist()))


@kernel(Op.REVERSE_SEQUENCE, stored=True)
def reverse_sequence(x: Array, lengths: Array, *, seq_dim: int, batch_dim: int) -> Array:
    y = x.copy()
    for item, length in zip(np.moveaxis(y, (batch_dim, seq_dim), (0, 1)), lengths, strict=True):
        item[:length] = item[:length][::-1]
    return y


@kernel(Op.SPACE_TO_DEPTH, stored=True)
def space_to_depth(x: Array, *, block_size: int) -> Array:
    batch, height, width = len(x), x.shape[1] // block_size, x.shape[2] // block_size
    return x.reshape(batch, height, block_size, width, -1).swapaxes(2, 3).reshape(batch, height, width, -1)


@kernel(Op.DEPTH_TO_SPACE, stored=True)
def depth_to_space(x: Array, *, block_size: int) -> Array:
    batch, height, width, _ = x.shape
    blocks = x.reshape(batch, height, width, block_size, -1).swapaxes(2, 3)
    return blocks.reshape(batch, height * block_size, width * block_size, -1)


@kernel(Op.SPACE_TO_BATCH_ND, stored=True)
def space_to_batch(x: Array, block: Array, paddings: Array, *, operator: Operator) -> Array:
    x = padded(x, [(0, 0), *_margins(paddings), (0, 0)], zero_of(operator.outputs[0]))
    counts = (np.array(x.shape[1:-1]) // block).tolist()
    cut = x.reshape(len(x), *np.stack([counts, block], 1).ravel(), x.shape[-1])
    last = cut.ndim - 1
    return cut.transpose(*range(2, last, 2), 0, *range(1, last, 2), last).reshape(-1, *counts, x.shape[-1])


@kernel(Op.BATCH_TO_SPACE_ND, stored=True)
def batch_to_space(x: Array, block: Array, crops: Array) -> Array:
    axes = len(block)
    paired = [place for axis in range(axes) for place in (axes + 1 + axis, axis)]
    space = (block * x.shape[1:-1]).tolist()
    y = x.reshape(*block, -1, *x.shape[1:]).transpose(axes, *paired, -1).reshape(-1, *space, x.shape[-1])
    return y[:, *[slice(before, n - after) for n, (before, after) in zip(space, _margins(crops), strict=True)]]

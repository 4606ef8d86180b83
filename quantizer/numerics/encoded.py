"""A weight after rounding, and the way back to real values."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_schema.values import unpack

Array = NDArray[Any]


def largest_code(bits: int) -> int:
    """Codes are symmetric, because LiteRT misreads -128 and -8 outside XNNPACK."""
    return (1 << bits - 1) - 1


def pack_int4(codes: Array) -> NDArray[np.uint8]:
    """Two codes a byte, low nibble first."""
    nibbles = np.ascontiguousarray(codes, np.int8).reshape(-1).view(np.uint8)
    packed = nibbles[0::2] & np.uint8(15)
    packed[: nibbles.size // 2] |= nibbles[1::2] << np.uint8(4)
    return packed


@dataclass(frozen=True, slots=True, eq=False)
class Encoded:
    """A weight as it will be stored, in the weight's own shape and order.

    `data` holds int8 codes, packed int4 codes or, where `scales` is None, float16 values. `scales` is float32:
    (1,) for the tensor, (channels,) along `channel_axis`, or (channels, blocks) over each row of the matrix view.
    `bias_shift`, added to the layer's bias, cancels the mean error that rounding leaves in each output channel.
    With `input_factors`, the layer's input must first be multiplied by them along its last axis.
    """

    shape: tuple[int, ...]
    channel_axis: int
    bits: int
    data: NDArray[np.uint8]
    scales: NDArray[np.float32] | None
    bias_shift: NDArray[np.float32] | None = None
    input_factors: NDArray[np.float32] | None = None

    def codes(self) -> Array:
        if self.bits == 4:
            return unpack(self.data, math.prod(self.shape)).reshape(self.shape)
        return self.data.view(np.float16 if self.scales is None else np.int8).reshape(self.shape)

    def decode(self) -> NDArray[np.float32]:
        if self.scales is None:
            return self.codes().astype(np.float32)
        rows = np.moveaxis(self.codes(), self.channel_axis, 0)
        scales = self.scales.reshape(len(self.scales), -1, 1)
        real: NDArray[np.float32] = rows.reshape(len(rows), scales.shape[1], -1) * scales
        return np.moveaxis(real.reshape(rows.shape), 0, self.channel_axis)

"""A weight after rounding, and the way back to real values."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from quantizer.numerics import Array
from quantizer.numerics.codecs import CODECS, Codec
from quantizer.numerics.rotation import PLAIN, Basis
from tflite_schema.computed import Data

#: To the nearest code, by SQuant, or by GPTQ.
Method = Literal["nearest", "balanced", "calibrated"]


@dataclass(frozen=True, slots=True, eq=False)
class Encoded:
    """A weight as it will be stored, in the weight's own shape and order.

    `data` holds the codes as the codec packs them. `scales` is None for float16, and otherwise float32:
    (1,) for the tensor, (channels,) along `channel_axis`, or (channels, blocks) over each row of the matrix view.
    `bias_shift`, added to the layer's bias, cancels the mean error that rounding leaves in each output channel.
    The matrix view's rows are in `basis`, which its layers' inputs, or the rows that they look up, must be given too.
    `rounding` is the method that really produced the codes, after any fallback; None for float16.
    With `paired_axes`, the codes leave headroom for a kernel that sums over those axes (see headroom.py).
    """

    shape: tuple[int, ...]
    channel_axis: int
    bits: int
    data: Data
    scales: NDArray[np.float32] | None
    bias_shift: NDArray[np.float32] | None = None
    basis: Basis = PLAIN
    rounding: Method | None = "nearest"
    paired_axes: tuple[int, ...] = ()

    @property
    def codec(self) -> Codec:
        return CODECS[self.bits]

    def codes(self) -> Array:
        return self.codec.unpack(self.data[:], math.prod(self.shape)).reshape(self.shape)

    def transposed(self) -> "Encoded":
        """Return the same matrix, stored the other way round."""
        data = self.codec.pack(np.ascontiguousarray(self.codes().T))
        return replace(self, data=data, shape=self.shape[::-1], channel_axis=1 - self.channel_axis, paired_axes=())

    def decode(self) -> NDArray[np.float32]:
        if self.scales is None:
            return self.codes().astype(np.float32)
        rows = np.moveaxis(self.codes(), self.channel_axis, 0)
        scales = self.scales.reshape(len(self.scales), -1, 1)
        real: NDArray[np.float32] = rows.reshape(len(rows), scales.shape[1], -1) * scales
        return np.moveaxis(real.reshape(rows.shape), 0, self.channel_axis)

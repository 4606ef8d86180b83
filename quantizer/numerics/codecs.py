"""The widths at which a weight can be stored: each one's range, packing and size."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from quantizer.numerics import Array
from tflite_schema.values import unpack


@dataclass(frozen=True)
class Codec:
    """Signed integer codes, or floats. Codes narrower than a byte share it, the first in the lowest bits."""

    bits: int
    is_float: bool = False
    #: The shares of a row's peak that the search for a scale tries. Fewer bits gain from clipping harder.
    clippings: tuple[float, ...] = (1.0,)
    #: The same for a block, which is too short to gain from hard clipping. On SmolLM2, 16 measured no better than 8.
    #: They put the peak exactly on the largest code and on the lowest, so that weights on such steps stay as they are.
    block_clippings: tuple[float, ...] = (1.0,)
    #: How many clippings GPTQ tries on a long row, once an estimate has ranked them. 0 is all.
    finalists: int = 0
    #: Whether steps are so large that clipping and balanced rounding pay even without samples.
    is_coarse: bool = False
    #: Whether it uses the one code below `-limit` too. LiteRT misreads -128 and -8 outside XNNPACK.
    has_full_range: bool = False
    #: Whether scales are rounded up to bfloat16 values before any code is chosen. Those of blocks always are.
    has_bfloat16_scales: bool = False

    @property
    def limit(self) -> int:
        """The largest code."""
        return (1 << self.bits - 1) - 1

    @property
    def lowest(self) -> int:
        """The smallest code."""
        return -self.limit - self.has_full_range

    @cached_property
    def in_blocks(self) -> "Codec":
        """With a scale for each block. Those kernels read the lowest packed code correctly."""
        return replace(self, clippings=self.block_clippings, finalists=0, has_full_range=self.per_byte > 1)

    @property
    def per_byte(self) -> int:
        """How many codes share a byte; 1 if they are not packed."""
        return max(8 // self.bits, 1)

    def size(self, count: int) -> int:
        """The bytes that `count` codes take."""
        return -(-count * self.bits // 8)

    def pack(self, codes: Array) -> NDArray[np.uint8]:
        """The stored bytes, flat. Unsigned codes pack too, since only their low bits are kept."""
        flat = np.ascontiguousarray(codes, self._dtype).reshape(-1).view(np.uint8)
        if self.per_byte == 1:
            return flat
        mask = np.uint8((1 << self.bits) - 1)
        packed = flat[:: self.per_byte] & mask
        for place in range(1, self.per_byte):
            later = flat[place :: self.per_byte]
            packed[: later.size] |= (later & mask) << np.uint8(place * self.bits)
        return packed

    def unpack(self, data: NDArray[np.uint8], count: int) -> Array:
        """The first `count` codes, flat."""
        return data.view(self._dtype)[:count] if self.per_byte == 1 else unpack(data, count, self.bits)

    @property
    def _dtype(self) -> str:
        return f"<{'f' if self.is_float else 'i'}{self.size(1)}"


INT8 = Codec(
    8,
    clippings=(1.0, 0.97, 0.94, 0.9, 0.85, 0.8),
    block_clippings=(1.0, 1.03, 1.015, 0.985, 0.97, 0.955, 0.94),
    finalists=2,
)
INT4 = Codec(
    4,
    clippings=(1.0, 0.93, 0.86, 0.79, 0.72, 0.65, 0.58, 0.5, 0.42, 0.34),
    block_clippings=(1.04, 1.0, 0.955, 0.915, 0.875, 0.825, 0.775, 0.725),
    finalists=4,
    is_coarse=True,
)
#: The best step for normal values is about their deviation, which is a half to a tenth of a run's peak.
INT2 = Codec(
    2,
    clippings=(1.0, 0.8, 0.63, 0.5, 0.42, 0.35, 0.3, 0.25, 0.21, 0.17, 0.13, 0.1),
    block_clippings=(1.0, 0.84, 0.7, 0.6, 0.5, 0.43, 0.36, 0.3),
    is_coarse=True,
    has_full_range=True,
)
FLOAT16 = Codec(16, is_float=True)
#: By width in bits.
CODECS = {codec.bits: codec for codec in (INT8, INT4, INT2, FLOAT16)}

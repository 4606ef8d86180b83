"""How an encoded weight is stored, and the standard operators that make it real again.

`Plain` keeps the weight's own layout. `PackedRows` is MatMulNBits' layout, for packed codes and for blocks.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from quantizer.formats.onnx.file.protos import Type
from quantizer.formats.onnx.file.stored import Blob
from quantizer.formats.onnx.passes.draft import Draft, Edit, Steps
from quantizer.formats.onnx.weights.constants import BYTE_SHIFTS, UNPACKED
from quantizer.formats.onnx.weights.sites import Order, Use
from quantizer.numerics import Array
from quantizer.numerics.encoded import Encoded
from quantizer.targets.onnxruntime import LONGEST_KERNEL_BLOCK, padded_columns

#: The zero point of unsigned codes. Signed ones need headroom to be multiplied in integers.
MIDDLE = 128
_SLICE_INPUTS_SINCE = 10


class StoredCodes:
    """A weight's bytes in the file. WebGPU gathers only 32-bit elements, so a table for it has four bytes in each.

    Left to the CPU, a second lookup makes the older WebGPU backend give wrong results.
    """

    def __init__(self, draft: Draft, blob: Blob, kind: int, shape: Sequence[int], in_words: bool) -> None:
        self._draft, self._shape = draft, shape
        self.in_words = in_words and kind == Type.UINT8 and not shape[-1] % len(BYTE_SHIFTS)
        words = (*shape[:-1], shape[-1] // len(BYTE_SHIFTS), 1)
        self._stored = draft.store(blob, *((Type.UINT32, words) if self.in_words else (kind, shape)))

    @functools.cached_property
    def name(self) -> str:
        """The name of the codes in their own type and shape."""
        if not self.in_words:
            return self._stored
        steps = self._draft.shared
        return steps.reshape(steps.cast(self._bytes(steps, self._stored), Type.UINT32, Type.UINT8), self._shape)

    def gather(self, edit: Edit) -> str:
        """Make a Gather take rows of words, and return the name of their bytes, which are still of 32 bits."""
        edit.core.input[0] = self._stored
        return edit.after.add("Reshape", self._bytes(edit.after, edit.divert()), _rows_shape(edit, self._shape[1:]))

    def _bytes(self, steps: Steps, words: str) -> str:
        """Each byte is multiplied up to the top, past which those above it are lost, and divided down again."""
        shifted = steps.add("Mul", words, self._draft.constant(BYTE_SHIFTS))
        return steps.add("Div", shifted, self._draft.constant(BYTE_SHIFTS[0]))


def _rows_shape(edit: Edit, row: Sequence[int]) -> str:
    before = edit.before
    return before.add("Concat", before.add("Shape", edit.core.input[1]), before.draft.integers(row), axis=0)


class Plain:
    """8-bit codes with a scale for the tensor or for each channel, or float16 values."""

    def __init__(self, draft: Draft, encoded: Encoded, is_unsigned: bool, in_words: bool = False) -> None:
        self.draft, self.encoded = draft, encoded
        self.type = Type.FLOAT16 if encoded.scales is None else Type.UINT8 if is_unsigned else Type.INT8
        codes = Blob(len(encoded.data), lambda: encoded.data, MIDDLE * (self.type == Type.UINT8))
        self.stored = StoredCodes(draft, codes, self.type, encoded.shape, in_words)
        self._identity = tuple(range(len(encoded.shape)))
        self.codes = functools.cache(lambda order: draft.shared.transpose(self.stored.name, order))
        self.real, self._signed = functools.cache(self._real), functools.cache(self._signed_codes)
        self._scales = functools.cache(self._store_scales)

    def scales(self, trailing: int = 0, leading: int = 0) -> str:
        """Return the name of the scales: a scalar, or a vector with that many axes of length 1 around it."""
        assert self.encoded.scales is not None
        return self._scales(() if self.encoded.scales.size == 1 else (*[1] * leading, -1, *[1] * trailing))

    def _store_scales(self, shape: tuple[int, ...]) -> str:
        assert self.encoded.scales is not None
        return self.draft.floats(self.encoded.scales.reshape(shape))

    def _real(self, order: Order, kind: int, part: range | None) -> str:
        steps = self.draft.shared
        if order != self._identity:
            return steps.transpose(self.real(self._identity, kind, part), order)
        codes = _cut(steps, self.stored.name, part, self.encoded.channel_axis)
        if self.encoded.scales is None:
            return steps.cast(codes, self.type, kind)
        scales = self.scales(len(order) - 1 - self.encoded.channel_axis)
        scales = _cut(steps, scales, part) if self.encoded.scales.size > 1 else scales
        return steps.cast(self._decode(steps, codes, self.type, scales), Type.FLOAT, kind)

    def dequantized(self, steps: Steps, use: Use) -> str:
        """Return the real weights from a DequantizeLinear, which no runtime folds.

        The older WebGPU backend gets that wrong with a zero point or a lone scale. The Reshape keeps a CPU's runtime
        from fusing it into a kernel that rounds the activations, so that the results are the same everywhere.
        """
        assert self.encoded.scales is not None
        scales = self.draft.constant(np.broadcast_to(self.encoded.scales, use.weight.channels).copy())
        real = steps.add("DequantizeLinear", self._signed(use.order), scales, axis=use.channel_axis)
        return steps.cast(steps.reshape(real, use.shape), Type.FLOAT, use.constant.type)

    def _signed_codes(self, order: Order) -> str:
        steps = self.draft.shared
        if self.type == Type.INT8:
            return self.codes(order)
        wide = steps.cast(self.codes(order), Type.UINT8, Type.INT32)
        return steps.cast(steps.add("Sub", wide, self.draft.constant(np.int32(MIDDLE))), Type.INT32, Type.INT8)

    def _decode(self, steps: Steps, codes: str, kind: int, scales: str) -> str:
        values = steps.cast(codes, kind, Type.FLOAT)
        if self.type == Type.UINT8:
            values = steps.add("Sub", values, self.draft.constant(np.float32(MIDDLE)))
        return steps.add("Mul", values, scales)

    def gather(self, edit: Edit, use: Use) -> bool:
        """Make a Gather take codes and decode only those, if it can."""
        scales, axis = self.encoded.scales, use.channel_axis
        if scales is not None and scales.size > 1 and not use.is_direct:
            return False
        if self.stored.in_words:
            rows, kind = self.stored.gather(edit), int(Type.UINT32)
        else:
            edit.core.input[0] = self.codes(use.order)
            rows, kind = edit.divert(), self.type
        if scales is None:
            edit.after.cast(rows, kind, use.constant.type)
            return True
        factors = self.scales(len(use.order) - 1 - axis)
        if scales.size > 1:
            factors = edit.before.add("Gather", factors, edit.core.input[1])
        edit.after.cast(self._decode(edit.after, rows, kind, factors), Type.FLOAT, use.constant.type)
        return True


class PackedRows:
    """Unsigned codes as (channels, blocks, bytes), each row of the matrix view padded to whole blocks."""

    def __init__(self, draft: Draft, encoded: Encoded, has_kernel: bool, in_words: bool) -> None:
        assert encoded.scales is not None
        self.draft, self.encoded, self._scales = draft, encoded, encoded.scales
        axis = encoded.channel_axis
        self._order = (axis, *(each for each in range(len(encoded.shape)) if each != axis))
        self._shape = [encoded.shape[each] for each in self._order]
        self.channels, self.columns = self._shape[0], int(np.prod(self._shape[1:]))
        self._padded = (
            padded_columns(self.columns, has_kernel, encoded.codec) if self._scales.ndim == 1 else self.columns
        )
        self._groups = self._scales.size // len(self._scales)  # how many scales a row has
        self.block = self._padded // self._groups
        if has_kernel:
            self.block = math.gcd(self.block, LONGEST_KERNEL_BLOCK)
        self._blocks = self._padded // self.block
        codec = encoded.codec
        width, self._is_packed = codec.size(self.block), codec.per_byte > 1
        sign_bits = int(codec.pack(np.full(codec.per_byte, -codec.limit - 1))[0])  # flipping these makes codes unsigned
        load = (lambda: encoded.data) if axis == 0 and self._padded == self.columns else self._packed
        blob = Blob(self.channels * self._blocks * width, load, sign_bits)
        self.stored = StoredCodes(draft, blob, Type.UINT8, (self.channels, self._blocks, width), in_words)
        self.real, self.hybrid_codes = functools.cache(self._real), functools.cache(self._hybrid_codes)

    @property
    def codes(self) -> str:
        return self.stored.name

    def _packed(self) -> Array:
        rows = np.zeros((self.channels, self._padded), np.int8)
        rows[:, : self.columns] = self.encoded.codes().transpose(self._order).reshape(self.channels, -1)
        return self.encoded.codec.pack(rows)

    @functools.cached_property
    def _factors(self) -> str:
        """The name of the scales, shaped to multiply the unpacked codes."""
        ones = (1, 1) if self._is_packed else (1,)
        scales = self.draft.floats(self._scales.reshape(len(self._scales), -1, *ones))
        return self._for_each_block(scales, ones) if 1 < self._groups < self._blocks else scales

    @functools.cached_property
    def kernel_scales(self) -> str:
        """The name of a scale for each block, as MatMulNBits wants.

        Storing them so would add a quarter to int4 codes.
        """
        is_short = self._groups == 1 and self._scales.size < self.channels * self._blocks
        return self.draft.shared.reshape(self._for_each_block(self._factors) if is_short else self._factors, [-1])

    def _for_each_block(self, scales: str, ones: Sequence[int] = ()) -> str:
        steps, repeats = self.draft.shared, self._blocks // self._groups
        shape = [self.channels, self._groups, repeats, *[1] * self._is_packed]
        scales = steps.add("Expand", scales, self.draft.integers(shape))
        return steps.reshape(scales, [self.channels, -1, *ones]) if ones else scales

    def _hybrid_codes(self, has_byte_max: bool) -> str:
        """Return the codes behind an operator that changes nothing, so that they are constant only if the scales are.

        Given stored codes and computed scales, ONNX Runtime gives zeros wherever it does not fold constants. Of the
        operators that it folds, only a Max or Min of one input is also taken by OpenVINO, which wants stored codes.
        Identity will not do, since ONNX Runtime removes it whether or not it folds.
        """
        steps = self.draft.shared
        return steps.add("Max", self.codes) if has_byte_max else steps.reshape(self.codes, [0, 0, -1])

    @functools.cached_property
    def _unpacked(self) -> str:
        """The name of the codes that each byte holds. They are float, since WebGPU gathers no int8."""
        return self.draft.shared.cast(self.draft.constant(UNPACKED[self.encoded.bits]), Type.INT8, Type.FLOAT)

    def _decode(self, steps: Steps, codes: str, scales: str) -> str:
        if self._is_packed:
            return steps.add(
                "Mul", steps.add("Gather", self._unpacked, steps.cast(codes, Type.UINT8, Type.INT32)), scales
            )
        values = steps.add("Sub", steps.cast(codes, Type.UINT8, Type.FLOAT), self.draft.constant(np.float32(MIDDLE)))
        return steps.add("Mul", values, scales)

    def _real(self, order: Order, kind: int, part: range | None) -> str:
        steps = self.draft.shared
        if order != self._order:
            return steps.transpose(self.real(self._order, kind, part), [self._order.index(axis) for axis in order])
        values = self._decode(steps, _cut(steps, self.codes, part), _cut(steps, self._factors, part))
        if self._padded != self.columns:
            values = sliced(steps, steps.reshape(values, [self.channels, -1]), [0], [self.columns], [1])
        return steps.cast(steps.reshape(values, [-1, *self._shape[1:]]), Type.FLOAT, kind)

    def gather(self, edit: Edit, use: Use) -> bool:
        if use.channel_axis or use.order != self._order or self._padded != self.columns:
            return False
        indices, before, after = edit.core.input[1], edit.before, edit.after
        if self.stored.in_words:
            rows = self.stored.gather(edit)
        else:
            edit.core.input[0] = self.codes
            rows = edit.divert()
        edit.core.ClearField("attribute")  # a negative axis would now be another one
        if len(self._scales) == self.channels:
            factors = before.add("Gather", self._factors, indices)
        else:
            factors = self.draft.constant(self._scales.reshape(()))
        values = after.add("Reshape", self._decode(after, rows, factors), _rows_shape(edit, self._shape[1:]))
        after.cast(values, Type.FLOAT, use.constant.type)
        return True


def _cut(steps: Steps, name: str, part: range | None, axis: int = 0) -> str:
    """Return only the channels in `part`, if a weight is decoded in parts."""
    return sliced(steps, name, [part.start], [part.stop], [axis]) if part else name


def sliced(steps: Steps, name: str, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int]) -> str:
    if steps.draft.model.opset < _SLICE_INPUTS_SINCE:
        return steps.add("Slice", name, starts=starts, ends=ends, axes=axes)
    return steps.add("Slice", name, *map(steps.draft.integers, (starts, ends, axes)))

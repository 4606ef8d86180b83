"""The NPU bytecode of a partly compiled model, which each DISPATCH_OP finds by an offset from the file's start."""

import struct

import numpy as np
from numpy.typing import NDArray

from tflite_schema.decoder import TableDecoder
from tflite_schema.graph import Bytecode, FormatError, UnknownFormat

CUSTOM_CODE = "DISPATCH_OP"
_OFFSET, _SIZE = "bytecode_offset", "bytecode_size"
_LARGEST_PAGE = 1 << 16


def alignment_of(offset: int) -> int:
    """Return the largest power of two that divides an offset, up to the size of a page.

    No file says what alignment its reader needs, so data that moves keeps all that it had.
    """
    return min(offset & -offset or _LARGEST_PAGE, _LARGEST_PAGE)


def read_bytecode(options: NDArray[np.uint8], decoder: TableDecoder) -> Bytecode | None:
    """Return the bytecode that a DISPATCH_OP's options point at, or None if the file holds none for it."""
    from flatbuffers import flexbuffers  # slow to import, and few models need it

    try:
        fields = flexbuffers.GetRoot(bytearray(options)).AsMap
        offset, size = fields[_OFFSET].AsInt, fields[_SIZE].AsInt
        is_wide = fields[_OFFSET].MutateInt(1 << 62)
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError, struct.error) as error:
        raise UnknownFormat(f"its {CUSTOM_CODE} has no readable {_OFFSET} and {_SIZE} (or it is damaged)") from error
    if offset <= 0 or size <= 0:
        return None
    if not is_wide:
        raise UnknownFormat(f"the {_OFFSET} of its {CUSTOM_CODE} is not 64 bits wide, so its bytecode cannot be moved")
    try:
        return Bytecode(decoder.span(offset, size), alignment_of(offset))
    except FormatError as error:
        raise FormatError(f"the bytecode of its {CUSTOM_CODE} is not all there: {error}") from error


def pointing_at(options: NDArray[np.uint8], offset: int) -> NDArray[np.uint8]:
    """Return a DISPATCH_OP's options with another offset, and with every other byte as it was."""
    from flatbuffers import flexbuffers

    changed = bytearray(options)
    flexbuffers.GetRoot(changed).AsMap[_OFFSET].MutateInt(offset)
    return np.frombuffer(changed, np.uint8)

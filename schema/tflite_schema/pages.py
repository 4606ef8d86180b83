"""Keeping a memory-mapped file from filling memory as it is read."""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

PIECE_BYTES = 2 << 20


def release(view: NDArray[Any]) -> None:
    """Give back the pages behind a view of a mapped file. They return if touched again. Other arrays are left be."""
    whole = view
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    mapping = whole.base.obj if isinstance(whole.base, memoryview) else whole.base
    # Dropping the pages of a writable mapping would lose what was written to them.
    if not isinstance(mapping, mmap.mmap) or whole.flags.writeable or not hasattr(mmap, "MADV_DONTNEED"):
        return
    origin = np.frombuffer(mapping, np.uint8).ctypes.data
    low, high = np.lib.array_utils.byte_bounds(view)
    # A fault maps its neighbours too, up to a whole huge page, so earlier ones go as well.
    start = (low - origin) // PIECE_BYTES * PIECE_BYTES
    if high > low:
        mapping.madvise(mmap.MADV_DONTNEED, start, high - origin - start)


def pieces(data: NDArray[np.uint8]) -> Iterator[NDArray[np.uint8]]:
    """A run of bytes in pieces, each released once the next is asked for."""
    for start in range(0, len(data), PIECE_BYTES):
        piece = data[start : start + PIECE_BYTES]
        yield piece
        release(piece)

"""Keeps a memory-mapped file from filling memory as it is read."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

PIECE_BYTES = 2 << 20  # a huge page
_FAULT_BYTES = 64 << 10  # what Linux maps around a page that is touched


def _whole(view: NDArray[Any]) -> NDArray[Any]:
    while isinstance(view.base, np.ndarray):
        view = view.base
    return view


def release(view: NDArray[Any]) -> None:
    """Give back the pages behind a view of a mapped file. They return if touched again. Other arrays are left be."""
    whole = _whole(view)
    mapping = whole.base.obj if isinstance(whole.base, memoryview) else whole.base
    # Dropping the pages of a writable mapping would lose what was written to them.
    if not isinstance(mapping, mmap.mmap) or whole.flags.writeable or not hasattr(mmap, "MADV_DONTNEED"):
        return
    origin = np.frombuffer(mapping, np.uint8).ctypes.data
    low, high = np.lib.array_utils.byte_bounds(view)
    # A fault maps its neighbours too, up to a whole huge page, so those go as well.
    start, stop = (low - origin) // PIECE_BYTES, -((origin - high) // PIECE_BYTES)
    if high > low:
        with suppress(OSError):  # it is only advice, which a sandbox may refuse
            mapping.madvise(mmap.MADV_DONTNEED, start * PIECE_BYTES, (stop - start) * PIECE_BYTES)


class DeferredRelease:
    """Releases views' whole files now and then, since releasing a small view costs more than reading it."""

    def __init__(self) -> None:
        self._files: dict[int, NDArray[Any]] = {}
        self._bytes = 0

    def add(self, view: NDArray[Any]) -> None:
        whole = _whole(view)
        if not whole.flags.writeable:
            self._files[id(whole)] = whole
            self._bytes += max(view.nbytes, _FAULT_BYTES)
            if self._bytes >= PIECE_BYTES:
                while self._files:
                    release(self._files.popitem()[1])
                self._bytes = 0


def pieces(data: NDArray[np.uint8]) -> Iterator[NDArray[np.uint8]]:
    """Yield a run of bytes in pieces, each released once the next is asked for."""
    for start in range(0, len(data), PIECE_BYTES):
        piece = data[start : start + PIECE_BYTES]
        yield piece
        release(piece)

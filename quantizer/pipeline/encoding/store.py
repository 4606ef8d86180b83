"""Where encoded weights wait to be written: in memory while they are few, and past that in a temporary file."""

import itertools
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from quantizer.core.errors import OutputError
from quantizer.core.files import reserve
from quantizer.core.mapping import mapped
from quantizer.numerics import Array

MEMORY_BYTES = 32 << 20  # about what Python and NumPy take themselves
_ALIGNMENT = 64  # a cache line


@contextmanager
def _spilling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}"
        raise OutputError(f"{cause}; TMPDIR can name another folder") from error


class Store:
    """Runs of bytes of known lengths, which any thread can fill."""

    def __init__(self, lengths: list[int], spill: bool) -> None:
        self._lengths, self._lock, self._position = lengths, threading.Lock(), 0
        *self._starts, self._size = itertools.accumulate((n + -n % _ALIGNMENT for n in lengths), initial=0)
        self._file: IO[bytes] | None = None
        if self._size > MEMORY_BYTES or (spill and self._size):
            with _spilling():
                self._file = tempfile.TemporaryFile(buffering=1 << 16)  # noqa: SIM115 (closed by `finish`)
                reserve(self._file, self._size)
        else:
            self._data = np.empty(self._size, np.uint8)

    def writer(self, index: int) -> Callable[[Array], None]:
        """Takes a run's pieces in order."""
        start = self._starts[index]

        def write(piece: Array) -> None:
            nonlocal start
            if self._file is None:
                self._data[start : start + len(piece)] = piece
            else:
                with self._lock, _spilling():
                    if start != self._position:  # a seek would flush what small weights have buffered
                        self._file.seek(start)
                    self._position = start + self._file.write(piece.data)
            start += len(piece)

        return write

    def finish(self) -> list[Array]:
        if self._file is not None:
            with _spilling(), self._file:
                self._file.truncate(self._size)
                self._data = np.frombuffer(mapped(self._file), np.uint8)
        return [self._data[start : start + n] for start, n in zip(self._starts, self._lengths, strict=True)]

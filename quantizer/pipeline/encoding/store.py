"""Where encoded weights wait to be written: in memory while they are few, and past that in a temporary file."""

import mmap
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.typing import NDArray

from quantizer.core.errors import OutputError
from quantizer.core.files import reserve

MEMORY_BYTES = 32 << 20
_ALIGNMENT = 64


@contextmanager
def _spilling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}"
        raise OutputError(f"{cause}; TMPDIR can name another folder") from error


class Store:
    """Reserve every run of bytes first, then fill them from any thread, then read them."""

    def __init__(self) -> None:
        self._size = self._position = 0
        self._lock = threading.Lock()
        self._memory: NDArray[np.uint8] | None = None
        self._file: IO[bytes] | None = None

    def reserve(self, length: int) -> int:
        start = self._size
        self._size += length + -length % _ALIGNMENT
        return start

    def open(self, spill: bool = False) -> None:
        if self._size > MEMORY_BYTES or (spill and self._size):
            with _spilling():
                self._file = tempfile.TemporaryFile(buffering=1 << 16)  # noqa: SIM115 (closed by `finish`)
                reserve(self._file, self._size)
        else:
            self._memory = np.empty(self._size, np.uint8)

    def writer(self, start: int) -> Callable[[NDArray[np.uint8]], None]:
        """Takes a run's pieces in order."""

        def write(piece: "NDArray[np.uint8]") -> None:
            nonlocal start
            self._write(start, piece)
            start += len(piece)

        return write

    def _write(self, start: int, data: NDArray[np.uint8]) -> None:
        if self._file is not None:
            with self._lock, _spilling():
                if start != self._position:  # a seek would flush what small weights have buffered
                    self._file.seek(start)
                self._position = start + self._file.write(data.data)
        elif self._memory is not None:
            self._memory[start : start + len(data)] = data

    def finish(self) -> NDArray[np.uint8]:
        if self._file is not None:
            with _spilling(), self._file:
                self._file.truncate(self._size)
                self._memory = np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        assert self._memory is not None
        return self._memory

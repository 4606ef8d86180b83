"""Arrays kept for later, in memory while they are few and in a nameless temporary file after that."""

import math
import tempfile
import threading
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from quantizer.core.blocks import Held
from quantizer.core.errors import DataError
from quantizer.numerics import Array

IN_MEMORY_BYTES = 16 << 20

_KEPT_BYTES = 48 << 20
_Place = tuple[int, tuple[int, ...], np.dtype[Any]]


class Spool:
    """A list of dicts of arrays. What is appended is copied, so the caller may reuse its buffers."""

    def __init__(self, in_memory_bytes: int = IN_MEMORY_BYTES) -> None:
        self._file = tempfile.SpooledTemporaryFile(in_memory_bytes)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._records: list[dict[str, _Place | Array]] = []
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._records)

    def append(self, arrays: Mapping[str, Array]) -> None:
        with self._lock:
            try:
                self._file.seek(self.nbytes)
                self._records.append({name: self._write(array) for name, array in arrays.items()})
                self._file.flush()
            except OSError as error:
                raise DataError(
                    f"cannot keep samples in {tempfile.gettempdir()}: {error.strerror}; use fewer, or set TMPDIR"
                ) from error

    def __getitem__(self, index: int) -> dict[str, Array]:
        with self._lock:
            return {name: self._read(place) for name, place in self._records[index].items()}

    def _write(self, array: Array) -> _Place | Array:
        if array.dtype.hasobject:  # strings, which have no bytes of their own to write
            return array.copy()
        start = self.nbytes
        self.nbytes += self._file.write(array.tobytes())
        return start, array.shape, array.dtype

    def _read(self, place: _Place | Array) -> Array:
        if not isinstance(place, tuple):
            return place
        start, shape, dtype = place
        self._file.seek(start)
        return np.frombuffer(self._file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


class Keeper:
    """Holds one tensor's values for many samples, in memory at first and then on disk."""

    def __init__(self) -> None:
        self._bytes, self._spool = 0, Spool(1)

    def hold(self, value: Array) -> Held:
        self._bytes += value.nbytes
        if self._bytes <= _KEPT_BYTES:
            return lambda: value
        self._spool.append({"": value})
        return partial(self._read, len(self._spool) - 1)

    def _read(self, index: int) -> Array:
        return self._spool[index][""]

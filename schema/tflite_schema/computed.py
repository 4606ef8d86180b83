"""Bytes that are computed as they are read, so that they can go straight into the file that is written."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tflite_schema.pages import PIECE_BYTES, DeferredRelease, pieces

_SENT_BYTES = 1 << 20  # of computed bytes at a time; more measured no quicker
Write = Callable[[bytes | memoryview], object]


@dataclass(frozen=True, slots=True, eq=False)
class Computed:
    """Stands in for an array of bytes. A slice of it is a real array, made anew each time."""

    length: int
    unit: int  # `read` takes only multiples of this, and the length
    read: Callable[[int, int], NDArray[np.uint8]]  # from a start to a stop. It cannot fail, and any thread may call it
    threads: int = 1  # how many may compute it for a file

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> NDArray[np.uint8]:
        assert span.step is None
        start, stop, _ = span.indices(self.length)
        if start >= stop:
            return np.zeros(0, np.uint8)
        first = start - start % self.unit
        return self.read(first, min(stop + -stop % self.unit, self.length))[start - first : stop - first]


Data = NDArray[np.uint8] | Computed


def send(chunks: Iterable[bytes | Data], write: Write) -> None:
    """Give the chunks' bytes to `write` in order, with only a few pieces in memory at a time."""
    deferred = DeferredRelease()
    for chunk in chunks:
        if isinstance(chunk, bytes):
            write(chunk)
        elif isinstance(chunk, Computed):
            _send_computed(chunk, write)
        elif len(chunk) < PIECE_BYTES:
            write(chunk.data)
            deferred.add(chunk)
        else:
            for piece in pieces(chunk):
                write(piece.data)


def _send_computed(data: Computed, write: Write) -> None:
    """Write computed bytes from threads that take turns, each with the piece that is still in its core's cache."""
    step = max(_SENT_BYTES // data.unit, 1) * data.unit

    def in_turn(start: int, before: Future[None] | None) -> None:
        piece = data[start : start + step]
        if before:
            before.result()
        write(piece.data)

    pool, last = ThreadPoolExecutor(data.threads), None
    try:
        for start in range(0, len(data), step):
            last = pool.submit(in_turn, start, last)
        if last:
            last.result()
    finally:
        pool.shutdown(cancel_futures=True)

"""A change to the whole process that several threads can need at once."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack


class SharedChange:
    """Enters a context when the first thread arrives, and leaves it when the last has gone.

    If each thread entered it for itself, a later one would save the changed state, and then restore that for good.
    """

    def __init__(self, change: Callable[[], AbstractContextManager[object]]) -> None:
        self._change, self._undo, self._lock, self._users = change, ExitStack(), threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

"""A program on a real pseudo-terminal, typed to as a person would."""

import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

_TAKE_TERMINAL = """
import fcntl, os, signal, struct, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", 50, 120, 0, 0))
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])
"""
_ESCAPES = re.compile(r"\x1b(\[[0-9;?>=]*[a-zA-Z]|\][^\x07\x1b]*(\x07|\x1b\\)|[()].|[=>])")
_PATIENCE_SECONDS = 60


class Terminal:
    def __init__(self, *command, **environment):
        self._ours, theirs = os.openpty()
        self.raw = b""
        self._child = subprocess.Popen(
            [sys.executable, "-S", "-c", _TAKE_TERMINAL, *command],
            stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True,
            env={**os.environ, "TERM": "xterm", **environment},
        )  # fmt: skip
        os.close(theirs)

    @property
    def text(self):
        return _ESCAPES.sub("", self.raw.decode(errors="replace"))

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def expect(self, pattern):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := re.search(pattern, self.text)):
            assert self._read(deadline), f"{pattern!r} did not appear in:\n{self.text}"
        return found

    def status(self):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._read(deadline):
            pass
        return self._child.wait(5)

    def _read(self, deadline):
        with suppress(OSError):  # how Linux says that the program has ended
            if select.select([self._ours], [], [], max(deadline - time.monotonic(), 0))[0]:
                self.raw += (more := os.read(self._ours, 1 << 16))
                return bool(more)
        return False

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._child.poll() is None:
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        os.close(self._ours)

"""Child processes and temporary folders, which do not outlive this process even if it is killed.

A library cannot handle signals for its caller. So each child waits on a pipe that only this process holds open.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

_SWEEP = """
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to every process of a job
import os, shutil, sys
sys.stdin.read()
(shutil.rmtree if os.path.isdir(sys.argv[1]) else os.remove)(sys.argv[1])
"""
_PROLOGUE = """
import os, sys, threading
request = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
"""


def start_python(*arguments: str, **settings: Any) -> "subprocess.Popen[bytes]":
    """Start a Python that finds the same packages as this one, and whose standard input is a pipe."""
    own = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, "-P", *arguments], stdin=subprocess.PIPE, env=os.environ | own, **settings)


def run_python(code: str, request: bytes, seconds: float, folder: Path | None = None) -> tuple[int, str]:
    """Run code that reads the bytes in `request`, and return its status and what it printed, or raise TimeoutError."""
    with tempfile.TemporaryFile() as log:
        child = start_python("-u", "-c", _PROLOGUE + code, cwd=folder, stdout=log, stderr=log)
        assert child.stdin
        try:
            with suppress(BrokenPipeError):  # the status says why
                child.stdin.writelines((b"%d\n" % len(request), request))
                child.stdin.flush()
            child.wait(seconds)
        except subprocess.TimeoutExpired as error:
            raise TimeoutError(f"it took more than {seconds} seconds") from error
        finally:
            child.kill()
            child.communicate()
        log.seek(0)
        return child.returncode, log.read().decode(errors="replace")


@contextmanager
def removed_if_killed(path: Path) -> Iterator[None]:
    """Have another process remove a file or a folder, should this one die inside the block."""
    # Its own session keeps it from the signals that a terminal or `timeout` sends to the whole group.
    settings = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with ExitStack() as stack:
        with suppress(OSError):  # a precaution must not stop the work
            sweeper = stack.enter_context(start_python("-IS", "-c", _SWEEP, str(path), **settings))
            stack.callback(sweeper.kill)
        yield


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Give a temporary folder, for a program that cannot take a nameless file."""
    folder = Path(tempfile.gettempdir(), f"quantize-model-{secrets.token_hex(8)}")
    with removed_if_killed(folder):
        try:
            folder.mkdir(0o700)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

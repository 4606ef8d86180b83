"""Ending with a message and the right status when signals arrive, the standard streams fail, or a bug shows."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

MISSED, BAD_INPUT = 1, 2
BUG = 70  # EX_SOFTWARE, in sysexits.h
INTERRUPTED, BROKEN_PIPE = 130, 141  # what a shell reports for SIGINT and SIGPIPE
_PASSED_ON = (None, 0, BAD_INPUT, INTERRUPTED, BROKEN_PIPE)
_SHOW_CURSOR = "\x1b[?25h"  # a progress bar hides it
#: A wrapper such as `timeout` passes a signal on to a process that already has it, so one Ctrl-C can arrive twice.
_ECHO_SECONDS = 0.1


class Missed(SystemExit):
    """Ends the command for a missed budget. It is the only way to status 1, which Python and click use for errors."""

    def __init__(self) -> None:
        super().__init__(MISSED)


def abort(status: int, message: str = "") -> None:
    """End at once, without unwinding and without flushing streams that may be broken."""
    with suppress(OSError):
        if message:
            os.write(2, f"{_SHOW_CURSOR * os.isatty(2)}error: {message}\n".encode(errors="backslashreplace"))
    os._exit(status)


def _interrupt(_: int, frame: FrameType | None) -> None:
    # An import can swallow KeyboardInterrupt, print it, or turn it into an ImportError.
    while frame:
        if "importlib._bootstrap" in frame.f_code.co_filename:
            abort(INTERRUPTED, "interrupted")
        frame = frame.f_back
    first = time.monotonic()

    def again(_: int, frame: FrameType | None) -> None:
        if time.monotonic() - first > _ECHO_SECONDS:
            abort(INTERRUPTED, "interrupted")  # unwinding may be waiting for threads

    signal.signal(signal.SIGINT, again)
    raise KeyboardInterrupt


def resume() -> None:
    """Work goes on after a Ctrl-C, so the next one has to unwind again, which removes half-written files."""
    signal.signal(signal.SIGINT, _interrupt)


@contextmanager
def guarded() -> Iterator[None]:
    """Around the whole process."""
    try:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
            signal.signal(signal.SIGINT, _interrupt)
        # A closed standard stream's number would go to the next file opened, and with it whatever a library prints.
        while (number := os.open(os.devnull, os.O_RDONLY)) <= 2:
            pass
        os.close(number)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
    except KeyboardInterrupt:
        abort(INTERRUPTED, "interrupted")
    except BrokenPipeError:
        abort(BROKEN_PIPE)
    except OSError as error:  # such as standard output on a full disk
        abort(BAD_INPUT, str(error))
    except BaseException as error:
        if isinstance(error, Missed) or (isinstance(error, SystemExit) and error.code in _PASSED_ON):
            raise
        abort(BUG, _bug_report())


def _bug_report() -> str:
    import traceback

    # It may quote a model's names, and the modules that escape those may be what failed to load.
    trace = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in traceback.format_exc())
    return f"this is a bug in quantize-model, or its installation is damaged. Please report it, with:\n{trace}"


@contextmanager
def explaining_bus_errors(explain: Callable[[], str]) -> Iterator[None]:
    """Touching a mapped file past its new end raises SIGBUS, whose default is to kill the process without a word.

    The signal module would run a handler only after the faulting instruction, which never finishes. C's can do it.
    """
    if not hasattr(signal, "SIGBUS"):  # Windows does not let a mapped file be truncated
        yield
        return
    import ctypes  # these two would delay the handling of Ctrl-C
    import threading

    only_once = threading.Lock()  # several threads can fault together

    def handle(_: int) -> None:
        with only_once:
            abort(BAD_INPUT, explain())

    install = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("signal", ctypes.CDLL(None)))
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(handle)
    previous = install(signal.SIGBUS, handler)
    try:
        yield
    finally:
        install(signal.SIGBUS, previous)

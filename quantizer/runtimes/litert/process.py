"""The parent's end of the child process."""

import importlib.util
import os
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, BinaryIO, cast

from quantizer.core.children import start_python
from quantizer.core.errors import ModelError, OptionError
from quantizer.numerics import Array
from quantizer.runtimes.litert import worker
from tflite_schema.graph import Model, printable
from tflite_schema.writer import Image, lay_out

_MESSAGE_LENGTH = 600  # characters: a few lines of a terminal
_PIPE_BYTES = 1 << 18  # with the default, the two processes take turns for every 64 KiB of a tensor


class Process:
    """Holds models in numbered slots."""

    def __init__(self, threads: int) -> None:
        if importlib.util.find_spec("ai_edge_litert") is None:
            raise OptionError("the engine 'litert' needs LiteRT: pip install ai-edge-litert")
        self._threads = threads
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            # A fresh interpreter that runs one file: multiprocessing would import the caller's script again.
            self._child = start_python(worker.__file__, stdout=subprocess.PIPE, stderr=self._log, pipesize=_PIPE_BYTES)
        except OSError as error:
            raise ModelError(f"cannot start a process for LiteRT: {error}") from error
        self.close = weakref.finalize(self, _end, self._child, self._log)

    @property
    def is_alive(self) -> bool:
        return self.close.alive

    def load(self, slot: int, model: Model, in_float16: bool = False) -> None:
        image = lay_out(model)
        options = {"size": image.size, "threads": self._threads, "in_float16": in_float16}
        self._exchange({"action": "load", "slot": slot, **options}, (), image)

    def ask(self, slot: int, action: str, arrays: Sequence[Array] = (), **arguments: Any) -> list[Array]:
        """Call a method of `worker.Loaded`."""
        return self._exchange({"action": action, "slot": slot, **arguments}, arrays)

    def _exchange(self, request: dict[str, Any], arrays: Sequence[Array], image: Image | None = None) -> list[Array]:
        requests, replies = cast(BinaryIO, self._child.stdin), cast(BinaryIO, self._child.stdout)
        try:
            worker.send(requests, request, arrays)
            if image:
                image.write(requests)
                requests.flush()
            reply, results = worker.receive(replies)
        except (EOFError, OSError) as error:
            raise ModelError(self._crash_message()) from error
        except BaseException:
            self.close()  # an interrupted exchange leaves half a message in the pipe
            raise
        if "error" in reply:
            raise ModelError(f"LiteRT says: {_one_line(reply['error'])[:_MESSAGE_LENGTH]}")
        return [array.astype(object) if array.dtype.kind == "S" else array for array in results]

    def _crash_message(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 8 * _MESSAGE_LENGTH))
        lines = self._log.read().decode(errors="replace").splitlines()
        logged = _one_line(" ".join(line for line in lines if not line.startswith("INFO")))[-_MESSAGE_LENGTH:]
        self.close()
        status = self._child.returncode
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"LiteRT crashed ({how})" + (f": {logged}" if logged else "")


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _end(child: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
    child.kill()
    child.wait()
    for file in (child.stdin, child.stdout, log):
        with suppress(OSError):
            cast(BinaryIO, file).close()

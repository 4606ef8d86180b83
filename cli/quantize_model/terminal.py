"""Warnings, progress and questions, on standard error."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

import click

from quantize_model.estimates import Estimates, duration
from quantizer.core.progress import Progress, Stage
from tflite_schema.graph import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

#: Work that ends sooner gets no bar, and does not pay for importing one.
_PATIENCE_SECONDS = 0.7
_BAR_COLUMNS = 20
_LOG_SECONDS = 20.0  # a line can come late while native code holds the interpreter's lock, and 30 are promised


def plain(text: str) -> str:
    """The text with its control characters escaped, except for line ends."""
    return "\n".join(map(printable, text.split("\n")))


def warn(text: str) -> None:
    click.echo(f"warning: {printable(text)}", err=True)


def can_ask() -> bool:
    if not all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr)):
        return False
    try:  # a background job would be stopped as it read the answer
        return not hasattr(os, "tcgetpgrp") or os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return False


def agrees(question: str) -> bool:
    """Enter is yes, and Ctrl-D no. click's own prompt can write to standard output, which may be taking the JSON."""
    while True:
        click.echo(f"{printable(question)} [Y/n] ", nl=False, err=True)
        if not (line := sys.stdin.buffer.readline()):
            click.echo(err=True)
            return False
        if (answer := line.strip().lower()) in (b"", b"y", b"yes", b"n", b"no"):
            return not answer.startswith(b"n")


class Display(ExitStack):
    """A Progress that draws itself once the work has lasted, and leaves nothing behind."""

    def __init__(self) -> None:
        super().__init__()
        self._estimates, self._is_shown = Estimates(), False

    def __call__(self, task: str, done: int, total: int) -> None:
        self._estimates.advance(task, done, total)
        self._show()

    def enter(self, stage: Stage) -> None:
        self._estimates.enter(stage)
        self._show()

    def erase(self) -> None:
        """Until there is more to report."""
        self.close()
        self._estimates, self._is_shown = Estimates(), False

    def _show(self) -> None:
        if not self._is_shown and self._estimates.elapsed > _PATIENCE_SECONDS:
            from rich.console import Console
            from rich.live import Live

            self._is_shown = True
            live = Live(console=Console(stderr=True), get_renderable=self._drawn, transient=True, redirect_stdout=False)
            self.callback(live.stop)
            live.start()

    def _drawn(self) -> "RenderableType":
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        row = Table.grid(padding=(0, 1))
        if task := self._estimates.task():
            name, share, left = task
            row.add_row(Text(name), ProgressBar(1, share, width=_BAR_COLUMNS), f"{share:4.0%}", left)
        return Group(*map(Text, self._estimates.search_lines()), row)


class Log(ExitStack):
    """A Progress for where nothing can be redrawn, such as CI. It prints a line now and then, even in one step."""

    def __init__(self, seconds: float = _LOG_SECONDS) -> None:
        super().__init__()
        self._estimates, is_done = Estimates(), threading.Event()

        def keep_printing() -> None:
            while not is_done.wait(seconds):
                with suppress(OSError, ValueError):  # standard error may be closed
                    click.echo(self._line(), err=True)

        thread = threading.Thread(target=keep_printing, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(is_done.set)

    def __call__(self, task: str, done: int, total: int) -> None:
        self._estimates.advance(task, done, total)

    def enter(self, stage: Stage) -> None:
        self._estimates.enter(stage)

    def _line(self) -> str:
        parts = self._estimates.search_lines()[:2] or [f"{duration(self._estimates.elapsed)} so far"]
        if task := self._estimates.task():
            name, share, left = task
            parts.append(", ".join(filter(None, [f"{name} {share:.0%}", left])))
        return f"working: {'; '.join(parts)}"


@contextmanager
def progress_bar() -> Iterator[Progress]:
    with Display() if sys.stderr and sys.stderr.isatty() else Log() as display:
        yield display


def erase(progress: Progress) -> None:
    if isinstance(progress, Display):
        progress.erase()

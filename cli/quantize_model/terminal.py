"""Warnings and progress, on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import click

from quantizer.core.progress import Progress, silent
from tflite_schema.graph import printable

if TYPE_CHECKING:
    import rich.progress

#: Work that ends sooner gets no bar, and does not pay for importing one.
_PATIENCE_SECONDS = 0.7


def plain(text: str) -> str:
    """The text with its control characters escaped, except for line ends."""
    return "\n".join(map(printable, text.split("\n")))


def warn(text: str) -> None:
    click.echo(f"warning: {printable(text)}", err=True)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield silent
        return
    start = time.monotonic()
    bar: rich.progress.Progress | None = None
    with ExitStack() as stack:

        def show(task: str, done: int, total: int) -> None:
            nonlocal bar
            if bar is None and time.monotonic() - start > _PATIENCE_SECONDS:
                bar = stack.enter_context(_bar())
            if bar is not None:
                bar.update(bar.task_ids[0], description=task, completed=done, total=total)

        yield show


def _bar() -> "rich.progress.Progress":
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("")
    return bar

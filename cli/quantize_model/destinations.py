"""Where a command writes: checked before the work, written together, and kept apart from its messages."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import click

from quantize_model.process import explaining_bus_errors
from quantize_model.terminal import plain
from quantizer.core.errors import QuantizerError
from quantizer.core.files import check_writable, together, write_text
from quantizer.core.ledger import Ledger, identity

_STDOUT = Path("/dev/stdout")


@dataclass(frozen=True)
class Destinations:
    ledger: Ledger
    stdout: TextIO = field(default_factory=lambda: sys.stdout)

    @contextmanager
    def writing(self, texts: dict[str, str]) -> Iterator[None]:
        """The texts, by path or "-", appear together with the files that the block writes."""
        with together(self.ledger):
            yield
            for path in texts.keys() - {"-"}:
                write_text(path, texts[path])
        if "-" in texts:
            click.echo(texts["-"].encode(), self.stdout, nl=False)

    def write(self, texts: dict[str, str]) -> None:
        with self.writing(texts):
            pass


def destinations(*paths: str | None) -> Destinations:
    """Announce the running command's outputs. It will stop as soon as it opens an input that is one of them."""
    given, ledger = [path for path in paths if path], Ledger(is_shared=True)
    if "-" in given and sys.stdout is None:
        raise click.UsageError("standard output is closed")
    for path in given:
        ledger.expect(_STDOUT if path == "-" else Path(path))
        if path != "-":
            check_writable(Path(path))
    taken = {identity(Path(path)) for path in given if path != "-"} - {None}
    free = [stream for number, stream in ((1, sys.stdout), (2, sys.stderr)) if identity(number) not in taken]
    found, (out, err) = Destinations(ledger), (free[0], free[-1]) if free else (io.StringIO(), io.StringIO())
    until_done = click.get_current_context().with_resource
    until_done(ledger.active())
    until_done(explaining_bus_errors(lambda: _cause(ledger)))
    until_done(redirect_stdout(err if "-" in given else out))  # so that no stray print gets into the JSON
    until_done(redirect_stderr(err))
    return found


def _cause(ledger: Ledger) -> str:
    try:
        ledger.check()
    except QuantizerError as error:
        return plain(str(error))
    return "a file that was being read has become unreadable; its disk may be failing, or gone"

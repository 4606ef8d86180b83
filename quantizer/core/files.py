"""Writing files whole or not at all, and several of them together."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, BinaryIO, Protocol

from quantizer.core.errors import OutputError
from quantizer.core.ledger import Identity, Ledger, identity

_WORTH_RESERVING = 16 << 20  # a smaller file is written in a few milliseconds either way
_MOST_LINKS = 40  # as many as Linux follows


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


def _descriptor(path: Path) -> int | None:
    """The number of the open file that a path such as /dev/stdout names."""
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not os.path.islink(path):  # noqa: PTH114 (unlike Path's, these never raise)
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    """Whether it is written into, and must never be replaced: a pipe, a device, or a file that is open already."""
    return _descriptor(path) is not None or (os.path.exists(path) and not os.path.isfile(path))  # noqa: PTH110, PTH113


def check_writable(path: Path) -> None:
    """Fail now, rather than after long work, where it is plain that `replacing` would."""
    folder = Path(os.path.realpath(path)).parent
    if (number := _descriptor(path)) is not None:
        with blaming(path):
            os.write(number, b"")
    elif os.path.isdir(path):  # noqa: PTH112
        raise OutputError(f"cannot write {path}: it is a folder")
    elif not os.path.isdir(folder):  # noqa: PTH112
        raise OutputError(f"cannot write {path}: there is no folder {path.parent}")
    elif not os.access(path if os.path.exists(path) else folder, os.W_OK):  # noqa: PTH110
        raise OutputError(f"cannot write {path}: Permission denied")


class Draft(Protocol):
    """An output that waits until all of a run's outputs are whole."""

    path: Path
    is_stream: bool

    def finish(self) -> None:
        """Do all that can fail before anything is replaced."""

    def install(self, undo: ExitStack) -> None:
        """Put it in its place, and tell `undo` how to take that back."""


class _Draft:
    """An output until all are whole. A stream's is a temporary file, since what is sent cannot be taken back."""

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        self.path, self.is_stream, self.target = path, is_stream(path), Path(os.path.realpath(path))
        self.hidden, self.old = (self.target.parent / f".{secrets.token_hex(8)}.partial" for _ in range(2))
        self._nameless = None if self.is_stream else _open_nameless(self.target.parent)
        self.file: BinaryIO
        if self.is_stream:
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
        elif self._nameless is None:
            from quantizer.core.children import removed_if_killed

            cleanup.enter_context(removed_if_killed(self.hidden))
            self.file = self.hidden.open("x+b")
        else:
            self.file = os.fdopen(self._nameless, "r+b")
        cleanup.callback(self._discard)

    def finish(self) -> None:
        if self.is_stream:
            self._send()
        else:
            self._name()

    def _send(self) -> None:
        # Opening /dev/stdout anew would empty a file that the shell opened for appending.
        number = _descriptor(self.path)
        with self.path.open("wb") if number is None else os.fdopen(number, "wb", closefd=False) as stream:
            self.file.seek(0)
            shutil.copyfileobj(self.file, stream)

    def _name(self) -> None:
        if self._nameless is not None:
            try:
                # Naming a directory descriptor makes Python call linkat, which can follow the /proc link.
                os.link(f"/proc/self/fd/{self._nameless}", self.hidden, src_dir_fd=self._nameless, follow_symlinks=True)
            except OSError:
                with self.hidden.open("xb") as named:
                    self.file.seek(0)
                    shutil.copyfileobj(self.file, named)
        self.file.close()
        with suppress(OSError):  # there may be no old file, or no modes on its file system
            self.hidden.chmod(self.target.stat().st_mode)

    def install(self, undo: ExitStack) -> None:
        is_new = not self.target.exists()
        with suppress(OSError):  # a file system without hard links cannot keep the old file for this moment
            os.link(self.target, self.old)
        try:
            self.hidden.replace(self.target)
        except PermissionError as error:  # which is how Windows refuses to replace an open file
            raise OutputError(
                f"cannot write {self.path}: {error.strerror}; another program may have it open"
            ) from error
        if is_new:
            undo.callback(self.target.unlink, missing_ok=True)
        elif self.old.exists():
            undo.callback(self.old.replace, self.target)

    def _discard(self) -> None:
        for step in (self.file.close, self.hidden.unlink, self.old.unlink):
            with suppress(OSError):
                step()


def _open_nameless(folder: Path) -> int | None:
    """On Linux a file can stay nameless until it is whole, so that even a kill leaves nothing behind."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


class _Batch(ExitStack):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger
        self.drafts: list[Draft] = []
        self._taken: set[Identity | None] = set()

    def add(self, path: Path) -> BinaryIO:
        self.ledger.refuse(path)
        if (key := identity(path)) and key in self._taken:
            raise OutputError(f"cannot write {path} twice: outputs each need a file of their own")
        self._taken.add(key)
        self.drafts.append(draft := _Draft(path, self))
        return draft.file

    def commit(self) -> None:
        """What is likelier to fail goes first. The first file is installed last, so that it finds the others."""
        files = [draft for draft in reversed(self.drafts) if not draft.is_stream]
        for draft in (*(each for each in self.drafts if each.is_stream), *files):
            with blaming(draft.path):
                draft.finish()
        with ExitStack() as undo:
            for draft in files:
                with blaming(draft.path):
                    draft.install(undo)
            undo.pop_all()


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)


@contextmanager
def together(ledger: Ledger | None = None) -> Iterator[_Batch]:
    """The files written inside appear when the outermost such block ends well, and never over the ledger's inputs."""
    if outer := _batch.get():
        yield outer
        return
    ledger = ledger or Ledger()
    with _Batch(ledger) as batch:
        token = _batch.set(batch)
        try:
            with ledger.watching(samples=False):
                yield batch
        finally:
            _batch.reset(token)
        batch.commit()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, open for writing and reading, that takes the place of `path` if all ends well."""
    with together() as batch, blaming(path):
        file = batch.add(path)
        yield file
        file.flush()


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(Path(path)) as file:
        file.write(text.encode())


def reserve(file: IO[bytes], size: int) -> None:
    """Claim a large file's space at once, where that is possible: the writes that follow are then much quicker."""
    if size >= _WORTH_RESERVING and hasattr(os, "posix_fallocate"):
        with suppress(OSError):  # the writes will report a full disk
            os.posix_fallocate(file.fileno(), 0, size)

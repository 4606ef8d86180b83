"""Reading without loading, and writing whole or not at all."""

import mmap
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

from quantizer.core.errors import ModelError, OutputError

_WORTH_RESERVING = 16 << 20


def map_file(path: Path) -> bytes | mmap.mmap:
    try:
        with path.open("rb") as file:
            # Empty files and pipes cannot be mapped.
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else file.read()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, open for writing and reading, that takes the place of `path` if the block ends well."""
    try:
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
            with path.open("wb") as file:
                yield file
        else:
            with _draft(Path(os.path.realpath(path))) as file:
                yield file
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _draft(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    nameless = _open_nameless(path.parent)
    try:
        with draft.open("x+b") if nameless is None else os.fdopen(nameless, "r+b") as file:
            yield file
            if nameless is not None:
                file.flush()
                # Naming a directory descriptor makes Python call linkat, which can follow the /proc link.
                os.link(f"/proc/self/fd/{nameless}", draft, src_dir_fd=nameless, follow_symlinks=True)
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def _open_nameless(folder: Path) -> int | None:
    """On Linux a file can stay nameless until it is whole, so that even a kill leaves nothing behind."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


def reserve(file: IO[bytes], size: int) -> None:
    """Claim a large file's space at once, where that is possible: the writes that follow are then much quicker."""
    if size >= _WORTH_RESERVING and hasattr(os, "posix_fallocate"):
        with suppress(OSError):  # the writes will report a full disk
            os.posix_fallocate(file.fileno(), 0, size)


def check_writable(path: Path) -> None:
    """Fail now, rather than after long work, where it is plain that `replacing` would."""
    folder = Path(os.path.realpath(path)).parent
    if os.path.isdir(path):  # noqa: PTH112 (unlike Path's, these never raise)
        raise OutputError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(folder):  # noqa: PTH112
        raise OutputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):  # noqa: PTH110
        raise OutputError(f"cannot write {path}: Permission denied")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(Path(path)) as file:
        file.write(text.encode())


def refuse_overwriting(output: Path, *inputs: object) -> None:
    for source in inputs:
        with suppress(OSError):
            if isinstance(source, str | os.PathLike) and output.samefile(source):
                raise OutputError(f"cannot write {output}: it is an input; choose another name")

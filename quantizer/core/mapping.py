"""A file's content without loading it."""

import mmap
from typing import IO


def mapped(file: IO[bytes]) -> bytes | mmap.mmap:
    """Read-only, and valid after the file is closed. Some shared folders cannot be mapped, and are read instead."""
    try:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        file.seek(0)
        return file.read()

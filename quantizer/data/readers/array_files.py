""".npy and .npz files, read a sample at a time. Nothing in a file is trusted, and nothing is unpickled."""

import io
import math
import shutil
import struct
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from quantizer.core.errors import DataError
from quantizer.numerics import Array

MAX_EXPANDED_BYTES = 64 << 30
MAX_ARRAYS = 4096
_MAX_HEADER_BYTES = 4096
_MAX_DEFLATE_RATIO = 1032  # the format's own bound, so a larger claim is false
# zipfile and NumPy's header parser, which evaluates a Python literal, have no one error for damage.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, tokenize.TokenError, SyntaxError),
    *(ValueError, TypeError, LookupError, OverflowError, MemoryError, Warning),
)


@dataclass(frozen=True, slots=True)
class StoredArray:
    path: Path
    member: str | None  # in an .npz
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran: bool
    start: int

    def whole(self) -> Array:
        with _opened(self.path, self.member) as file:
            file.read(self.start)
            values = np.frombuffer(file.read(math.prod(self.shape) * self.dtype.itemsize), self.dtype)
            return values.reshape(self.shape, order="F" if self.is_fortran else "C")

    def rows(self, indices: Sequence[int]) -> Generator[Array, None, None]:
        """Items along axis 0. In ascending order, a compressed file is inflated only once."""
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        with _opened(self.path, self.member) as file:
            if self.is_fortran:  # every row is spread over the whole array
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(file, copy)
                    copy.flush()
                    mapped = np.memmap(copy, self.dtype, "r", self.start, self.shape, "F")
                    yield from (np.array(mapped[index], order="C") for index in indices)
                return
            file.read(self.start)  # zipfile may stop checking the CRC after a seek
            for index in indices:
                file.seek(self.start + index * size)
                yield np.frombuffer(file.read(size), self.dtype).reshape(self.shape[1:])


def stored_arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays of a file by name, from their headers alone. A .npy's is named after the file."""
    with _opened(path, None) as file:
        start = file.read(64)
        file.seek(0)
        if start.startswith(npy.MAGIC_PREFIX):
            return {path.stem: _header(file, path, None, path.stat().st_size)}
        if not start.startswith(b"PK"):
            raise DataError(f"{path} {_what_it_is(start)}")
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            _check_claims(path, members)
            arrays = {}
            for member in members:
                with archive.open(member) as inner:
                    arrays[member.filename[:-4]] = _header(inner, path, member.filename, member.file_size)
            return arrays


def _what_it_is(start: bytes) -> str:
    if not start:
        return "is empty"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer; fetch the file itself with `git lfs pull`"
    return "is not an .npz or .npy file; save arrays with numpy.savez, or name a folder of images"


def _check_claims(path: Path, members: Sequence[zipfile.ZipInfo]) -> None:
    if not members:
        raise DataError(f"{path} holds no arrays; if it is an archive of images, unpack it and name the folder")
    if len(members) > MAX_ARRAYS:
        raise DataError(f"{path} has over {MAX_ARRAYS} arrays; stack the samples of each input along axis 0")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise DataError(f"{path} is compressed in a way that NumPy does not write; save it with numpy.savez")
    expanded = sum(member.file_size for member in members)
    if expanded > MAX_EXPANDED_BYTES:
        raise DataError(f"{path} expands to more than the limit of {MAX_EXPANDED_BYTES >> 30} GiB; use fewer samples")
    if expanded > _MAX_DEFLATE_RATIO * path.stat().st_size:
        raise DataError(f"{path} is damaged: it claims {expanded:,} bytes, more than it can hold")


def _header(file: IO[bytes], path: Path, member: str | None, size: int) -> StoredArray:
    where = f"{path}: array {member[:-4]!r}" if member else str(path)
    # The header's length comes from the file, so the parser is shown only as much as a header may take.
    head = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    parse = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = parse(head)
    if dtype.hasobject:
        raise DataError(
            f"{where} holds pickled Python objects, which are never loaded; "
            "save numeric arrays, and samples of different shapes as a folder with a file for each"
        )
    if min(shape, default=0) < 0 or head.tell() + math.prod(shape) * dtype.itemsize > size:
        raise DataError(f"{where} is cut short or damaged: its {size:,} bytes cannot hold shape {shape}")
    return StoredArray(path, member, tuple(map(int, shape)), dtype, is_fortran, head.tell())


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            if member is None:
                yield file
            else:
                with zipfile.ZipFile(file) as archive, archive.open(member) as inner:
                    yield inner
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise DataError(f"{path} is cut short or damaged: {str(error)[:200]!r}") from error

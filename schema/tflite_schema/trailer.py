"""The ZIP of labels and vocabularies that may follow a model in its file."""

import io
import zipfile
import zlib

from tflite_schema.graph import FormatError

MAX_EXPANDED_BYTES = 256 << 20
_MEMBER_MARK = b"PK\x03\x04"
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


class _Shifted(io.BytesIO):
    """The end of a file, whose positions count from the file's start."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self._start = start

    def tell(self) -> int:
        return super().tell() + self._start

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return super().seek(offset - self._start if whence == 0 else offset, whence) + self._start


def moved(trailer: bytes, start: int) -> bytes:
    """Return the trailer as it must be written at `start`: a ZIP's offsets count from the start of the file."""
    if _MEMBER_MARK not in trailer:
        return trailer
    result = _Shifted(start)
    try:
        with zipfile.ZipFile(io.BytesIO(trailer)) as source, zipfile.ZipFile(result, "w") as target:
            if sum(member.file_size for member in source.infolist()) > MAX_EXPANDED_BYTES:
                raise FormatError(f"its appended ZIP expands past {MAX_EXPANDED_BYTES >> 20} MiB, which is the limit")
            target.comment = source.comment
            for member in source.infolist():
                # Only these two are read in bounded steps, and runtimes know no others.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise FormatError("its appended ZIP uses a compression other than deflate")
                with source.open(member) as content:
                    target.writestr(member, content.read(member.file_size + 1))
    except FormatError:
        raise
    except _ZIP_ERRORS as error:
        raise FormatError(f"its appended ZIP is truncated or damaged ({error})") from error
    return result.getvalue()

"""MediaPipe's bundle: an uncompressed ZIP of models, other files, and further bundles."""

import io
import struct
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from quantizer.core.metadata import StoredTokenizer
from quantizer.formats.containers.container import MAX_PARTS, Member, as_image, loaded
from tflite_schema.computed import send
from tflite_schema.dispatch import alignment_of
from tflite_schema.encoder import ALIGNMENT, Chunk
from tflite_schema.graph import FormatError, printable
from tflite_schema.reader import is_tflite
from tflite_schema.writer import Image

MAX_DEPTH = 4  # MediaPipe's own bundles go two deep
_MAX_DIRECTORY_BYTES = 1 << 20
_MAX_LEADING_ZEROS = 28  # fewer than a header has bytes
_DAMAGED = "it is a truncated or damaged ZIP archive"
_MAIN = "prefill_decode"
_LOCAL_MARK = b"PK\x03\x04"
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_END_64 = struct.Struct("<4sQ2H2I4Q4sIQI")  # with its locator
_SEE_ZIP64 = 0xFFFFFFFF  # in a field whose value is in a ZIP64 record
_ZIP64_FROM = _SEE_ZIP64
_ZIP64_FIELD, _PADDING_FIELD = 1, 0xD935  # ids of extra fields; the second is that of Android's zipalign
_WIDEST_PADDING = 1 << 15  # that field holds the alignment in 16 bits
_IS_ENCRYPTED, _HAS_DESCRIPTOR = 1, 8  # flags


def _is_zip(content: memoryview) -> bool:
    """Tell whether this is a ZIP. MediaPipe's own writer puts a few zeros first, to align the first member."""
    return bytes(content[: _MAX_LEADING_ZEROS + len(_LOCAL_MARK)]).lstrip(b"\0").startswith(_LOCAL_MARK)


class _File(io.BytesIO):
    """A view as the file that zipfile reads its directory from, which it must not take at any length."""

    def __init__(self, content: memoryview) -> None:
        self._content, self._at = content, 0

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0, /) -> int:
        if (at := offset + (0, self._at, len(self._content))[whence]) < 0:
            raise OSError("it points before its start")
        self._at = at
        return at

    def read(self, size: int | None = -1, /) -> bytes:
        piece = self._content[self._at :][: None if size is None or size < 0 else size]
        if len(piece) > _MAX_DIRECTORY_BYTES:
            raise FormatError(f"its list of files is over the limit of {_MAX_DIRECTORY_BYTES >> 20} MiB")
        self._at += len(piece)
        return bytes(piece)


@dataclass(frozen=True, eq=False)
class _Entry:
    info: zipfile.ZipInfo
    stored_name: bytes
    stop: int
    data: memoryview  # as stored
    holds: "Member | Task | None" = None


class Task:
    suffix = ".task"

    def __init__(
        self, content: memoryview, parents: tuple[str, ...] = (), counted: list[zipfile.ZipInfo] | None = None
    ) -> None:
        """Read the archive's directory. `counted` gathers the files of the whole bundle, those of nested ones too."""
        self.content, counted = content, [] if counted is None else counted
        try:
            with zipfile.ZipFile(_File(content)) as archive:
                listed, self._comment = archive.infolist(), archive.comment
        except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, UnicodeError, struct.error) as error:
            raise FormatError(_DAMAGED) from error
        # zipfile takes the last directory that it finds, which in a truncated bundle may be that of a ZIP inside it.
        if min((info.header_offset for info in listed), default=0) > _MAX_LEADING_ZEROS:
            raise FormatError(_DAMAGED)
        counted += listed
        self._entries = [_entry(content, info) for info in listed]
        self.members: list[Member] = []
        # Other kinds of ZIP are told apart before the limits apply, so that their own messages can name them.
        if not any(map(_may_hold_model, self._entries)):
            return
        if len(counted) > MAX_PARTS:
            raise FormatError(f"it holds more than {MAX_PARTS} files, which is the limit")
        places = sorted((entry.info.header_offset, entry.stop) for entry in self._entries)
        if any(start < reached for (_, reached), (start, _) in pairwise(places)):
            raise FormatError("it is damaged: its files overlap")
        self._entries = [replace(entry, holds=_contents(entry, parents, counted)) for entry in self._entries]
        for held in filter(None, (entry.holds for entry in self._entries)):
            self.members += held.members if isinstance(held, Task) else [held]
        self.members.sort(key=lambda member: member.name != _MAIN)

    def lay_out(self, replaced: Mapping[Member, Image], with_checksums: bool) -> Image:
        chunks: list[Chunk] = []
        directory, size = b"", 0
        for entry in self._entries:
            held, info = entry.holds, entry.info
            new = replaced.get(held) if isinstance(held, Member) else None
            if isinstance(held, Task) and any(member in replaced for member in held.members):
                new = held.lay_out(replaced, with_checksums)
            image = new or as_image(entry.data)
            checksum = _checksum(image) if new and with_checksums else info.CRC
            local, central = _headers(entry, checksum, image.size, new.size if new else info.file_size, size)
            chunks += [local, *image.chunks]
            directory, size = directory + central, size + len(local) + image.size
        ending = directory + _ending(len(self._entries), size, len(directory), self._comment)
        return Image([*chunks, ending], size + len(ending))

    def tokenizer(self) -> StoredTokenizer | None:
        from quantizer.formats.containers import start_token  # protobuf is slow to import

        files = {entry.info.filename: entry.data for entry in self._entries if _is_stored(entry.info)}
        if "TOKENIZER_MODEL" not in files:
            return None
        start = start_token.of_task(loaded(files.get("METADATA", memoryview(b"")), "metadata"))
        return StoredTokenizer("sentencepiece", loaded(files["TOKENIZER_MODEL"], "tokenizer"), start)


def open_task(content: memoryview) -> Task | None:
    task = Task(content) if _is_zip(content) else None
    return task if task and task.members else None


def _entry(content: memoryview, info: zipfile.ZipInfo) -> _Entry:
    at = info.header_offset
    if not 0 <= at <= len(content) - _LOCAL.size or content[at : at + 4] != _LOCAL_MARK:
        raise FormatError(f"it is damaged: its file {printable(info.filename)} is not where it is listed")
    *_, name_length, extra_length = _LOCAL.unpack_from(content, at)
    start = at + _LOCAL.size + name_length + extra_length
    if (stop := start + info.compress_size) > len(content):
        raise FormatError(f"it is truncated or damaged: its file {printable(info.filename)} runs past its end")
    name = info.orig_filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437")
    return _Entry(info, name, stop, content[start:stop])


def _is_stored(info: zipfile.ZipInfo) -> bool:
    return info.compress_type == zipfile.ZIP_STORED and not info.flag_bits & _IS_ENCRYPTED


def _may_hold_model(entry: _Entry) -> bool:
    name = entry.info.filename.lower()
    if name.startswith("__macosx/"):  # the Finder adds a file of attributes under each file's name
        return False
    is_named = name.endswith((".tflite", ".task")) or name.startswith("tf_lite_")
    return is_named or (_is_stored(entry.info) and is_tflite(bytes(entry.data[:8])))


def _contents(entry: _Entry, parents: tuple[str, ...], counted: list[zipfile.ZipInfo]) -> Member | Task | None:
    """Return the model or bundle that an entry holds, if any. Nothing is decompressed, so no bundle can expand."""
    info, shown = entry.info, printable(entry.info.filename)
    if not _is_stored(info):
        if _may_hold_model(entry):
            raise FormatError(
                f"it is a ZIP archive in which {shown} is compressed or encrypted, and MediaPipe loads no such bundle; "
                "unpack it, or pack it again with `zip -0`"
            )
        return None
    stem = info.filename.removesuffix(".tflite").removesuffix(".task")
    path = (*parents, stem.lower().removeprefix("tf_lite_") if stem.startswith("TF_LITE_") else stem)
    if info.filename.lower().endswith(".task") and _is_zip(entry.data):
        if len(path) >= MAX_DEPTH:
            raise FormatError(f"its bundles are nested more than {MAX_DEPTH} deep, which is the limit")
        return Task(entry.data, path, counted)
    # A new checksum would hide the damage that the old one shows.
    if len(entry.data) != info.file_size or _checksum(as_image(entry.data)) != info.CRC:
        raise FormatError(f"it is damaged: its file {shown} does not match its checksum")
    return Member(".".join(path), entry.data) if _may_hold_model(entry) else None


def _checksum(image: Image) -> int:
    checksum = 0

    def add(piece: bytes | memoryview) -> None:
        nonlocal checksum
        checksum = zlib.crc32(piece, checksum)

    send(image.chunks, add)
    return checksum


def _headers(entry: _Entry, checksum: int, stored_size: int, size: int, at: int) -> tuple[bytes, bytes]:
    """Return a file's local header, padded so that its data is aligned, and its entry in the directory."""
    info, name = entry.info, entry.stored_name
    local_extra = central_extra = b""
    version, offset = info.extract_version, at
    if max(stored_size, size, at) >= _ZIP64_FROM:
        local_extra = struct.pack("<2H2Q", _ZIP64_FIELD, 16, size, stored_size)
        central_extra = struct.pack("<2H3Q", _ZIP64_FIELD, 24, size, stored_size, at)
        version, stored_size, size, offset = max(version, zipfile.ZIP64_VERSION), *[_SEE_ZIP64] * 3
    # Files are mapped in place, so what is aligned within one, such as an NPU's bytecode, depends on where it starts.
    alignment = min(max(alignment_of(entry.stop - len(entry.data)), ALIGNMENT), _WIDEST_PADDING)
    if (at + _LOCAL.size + len(name) + len(local_extra)) % alignment:
        zeros = -(at + _LOCAL.size + len(name) + len(local_extra) + 6) % alignment
        local_extra += struct.pack("<3H", _PADDING_FIELD, 2 + zeros, alignment) + bytes(zeros)
    year, month, day, hour, minute, second = info.date_time
    time, date = hour << 11 | minute << 5 | second // 2, year - 1980 << 9 | month << 5 | day
    flags = info.flag_bits & ~_HAS_DESCRIPTOR
    shared = version, flags, info.compress_type, time, date, checksum, stored_size, size, len(name)
    central = _CENTRAL.pack(
        b"PK\x01\x02", info.create_system << 8 | info.create_version, *shared, len(central_extra), len(info.comment),
        0, info.internal_attr, info.external_attr, offset,
    )  # fmt: skip
    local = _LOCAL.pack(_LOCAL_MARK, *shared, len(local_extra))
    return local + name + local_extra, central + name + central_extra + info.comment


def _ending(count: int, start: int, length: int, comment: bytes) -> bytes:
    """Return what follows a directory of `length` bytes at `start`."""
    stated = start if start < _ZIP64_FROM else _SEE_ZIP64
    ending = _END.pack(b"PK\x05\x06", 0, 0, count, count, length, stated, len(comment)) + comment
    if stated == start:
        return ending
    version = zipfile.ZIP64_VERSION
    record = b"PK\x06\x06", 44, version, version, 0, 0, count, count, length, start
    return _END_64.pack(*record, b"PK\x06\x07", 0, start + length, 1) + ending

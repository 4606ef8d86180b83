"""LiteRT-LM's bundle: a header that lists sections, and then the sections, each aligned to 16 KiB."""

import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from quantizer.core.metadata import StoredTokenizer
from quantizer.formats.containers.container import MAX_LOADED_BYTES, Member, as_image, loaded
from quantizer.formats.flatbuffer import Table
from tflite_schema.encoder import Chunk
from tflite_schema.graph import FormatError, printable
from tflite_schema.writer import Image

_MAGIC = b"LITERTLM"
_PREFIX = struct.Struct("<8s3I4xQ")  # the magic, a version in three parts, and where the header ends
_MAJOR_VERSION = 1
_ALIGNMENT = 16 << 10
_MAX_HEADER_BYTES = 16 << 20  # real ones are under 16 KiB
_MAIN = "prefill_decode"  # what a section is for if it does not say

# The slots of the header's fields.
_SECTION_METADATA = 1  # of the root
_OBJECTS = 0  # of SectionMetadata
_ITEMS, _BEGIN, _END, _DATA_TYPE = range(4)  # of SectionObject
_KEY, _VALUE_TYPE, _VALUE = range(3)  # of KeyValuePair
_EXTERNAL_BUFFERS = 9  # of a .tflite model's root
# Tags and enumerations.
_STRING = 9
_TFLITE, _SENTENCEPIECE, _LLM_METADATA, _HUGGING_FACE, _WEIGHTS = range(3, 8)


@dataclass(frozen=True, eq=False)
class _Section:
    table: Table
    kind: int
    role: str
    backends: tuple[str, ...]
    start: int
    stop: int


class LiteRTLM:
    """A .litertlm file. Only its header's offsets are ever changed, so whatever else that holds stays as it is."""

    suffix = ".litertlm"

    def __init__(self, content: memoryview) -> None:
        self.content, self._header = content, _header(content)
        try:
            listing = Table.root(self._header, _PREFIX.size).table(_SECTION_METADATA)
            self._sections = [_section(table) for table in listing.tables(_OBJECTS)] if listing else []
            self._list_start = listing.vector(_OBJECTS)[0] if listing else 0
        except ValueError as error:
            raise FormatError(f"its header is damaged: {error}") from error
        self._check_places()
        self._models: dict[Member, tuple[_Section, _Section | None]] = {}
        for section in sorted(self._sections, key=lambda section: section.role != _MAIN):
            if section.kind == _TFLITE:
                weights = next((x for x in self._sections if (x.kind, x.role) == (_WEIGHTS, section.role)), None)
                weights = weights if _has_external_buffers(self._view(section)) else None
                member = Member(
                    section.role, self._view(section), self._view(weights) if weights else None, section.backends
                )
                self._models[member] = section, weights
        self.members = list(self._models)

    def _view(self, section: _Section) -> memoryview:
        return self.content[section.start : section.stop]

    def _check_places(self) -> None:
        places = sorted((section.start, section.stop) for section in self._sections)
        if (needed := max((stop for _, stop in places), default=0)) > len(self.content):
            raise FormatError(f"it is truncated: it has {len(self.content):,} bytes, and its sections need {needed:,}")
        if any(
            not reached <= start <= stop for (_, reached), (start, stop) in pairwise([(0, len(self._header)), *places])
        ):
            raise FormatError("it is damaged: its sections overlap")

    def lay_out(self, replaced: Mapping[Member, Image], with_checksums: bool) -> Image:
        """Lay out the file with new models.

        They hold their own weights, so a section that no model reads is dropped.
        """
        images = {self._models[member][0]: image for member, image in replaced.items()}
        unread = {self._models[member][1] for member in replaced}
        unread -= {weights for member, (_, weights) in self._models.items() if member not in replaced}
        kept = [section for section in self._sections if section not in unread]
        header, size = bytearray(self._header), len(self._header)
        chunks: list[Chunk] = []
        for section in sorted(kept, key=lambda section: section.start):
            image = images.get(section) or as_image(self._view(section))
            start = size + -size % _ALIGNMENT
            chunks += [bytes(start - size), *image.chunks]
            size = start + image.size
            struct.pack_into("<Q", header, section.table.field(_BEGIN), start)
            struct.pack_into("<Q", header, section.table.field(_END), size)
        struct.pack_into("<I", header, self._list_start - 4, len(kept))
        for index, section in enumerate(kept):
            at = self._list_start + 4 * index
            struct.pack_into("<I", header, at, section.table.position - at)
        rest = as_image(self.content[max(section.stop for section in self._sections) :])
        return Image([bytes(header), *chunks, *rest.chunks], size + rest.size)

    def tokenizer(self) -> StoredTokenizer | None:
        from quantizer.formats.containers import start_token  # protobuf is slow to import

        found = [section for section in self._sections if section.kind in (_SENTENCEPIECE, _HUGGING_FACE)]
        if not found:
            return None
        section = min(found, key=lambda section: section.role != _MAIN)
        metadata = next((self._view(each) for each in self._sections if each.kind == _LLM_METADATA), memoryview(b""))
        content, start = loaded(self._view(section), "tokenizer"), start_token.of_litertlm(loaded(metadata, "metadata"))
        if section.kind == _SENTENCEPIECE:
            return StoredTokenizer("sentencepiece", content, start)
        return StoredTokenizer("huggingface", _inflated(content), start)


def open_litertlm(content: memoryview) -> LiteRTLM | None:
    return LiteRTLM(content) if content[: len(_MAGIC)] == _MAGIC else None


def _header(content: memoryview) -> bytes:
    if len(content) < _PREFIX.size:
        raise FormatError(f"it is truncated: it has only {len(content)} bytes")
    _, major, minor, _, end = _PREFIX.unpack_from(content)
    if major != _MAJOR_VERSION:
        raise FormatError(f"it is a .litertlm of version {major}.{minor}, and only version {_MAJOR_VERSION} is known")
    if not _PREFIX.size < end <= min(len(content), _MAX_HEADER_BYTES):
        raise FormatError(f"it is truncated or damaged: it has {len(content):,} bytes, and claims a header of {end:,}")
    return bytes(content[:end])


def _section(table: Table) -> _Section:
    items = {
        key: value.text(0).lower()
        for item in table.tables(_ITEMS)
        if (key := item.text(_KEY)) in ("model_type", "backend_constraint")
        and item.number(_VALUE_TYPE, "B") == _STRING
        and (value := item.table(_VALUE))
    }
    role = items.get("model_type", _MAIN).removeprefix("tf_lite_")
    # Only the hand-written GPU engine reads this kind of decoder, whether or not the section says so.
    constraint = items.get("backend_constraint", "gpu_artisan" if role == "artisan_text_decoder" else "")
    backends = tuple(printable(name) for name in constraint.replace(",", " ").split())
    kind, start, stop = table.number(_DATA_TYPE, "B"), table.number(_BEGIN, "Q"), table.number(_END, "Q")
    return _Section(table, kind, role, backends, start, stop)


def _has_external_buffers(model: memoryview) -> bool:
    try:
        return Table.root(model).vector(_EXTERNAL_BUFFERS, len(model))[1] > 0
    except ValueError:  # the model's reader names the damage
        return False


def _inflated(content: bytes) -> bytes:
    """Decompress a tokenizer, which is stored as its length in 8 bytes and then a zlib stream."""
    length, inflater = int.from_bytes(content[:8], "little"), zlib.decompressobj()
    if length > MAX_LOADED_BYTES:
        raise FormatError(f"its tokenizer expands past {MAX_LOADED_BYTES >> 20} MiB, which is the limit")
    try:
        text = inflater.decompress(content[8:], length + 1)
    except zlib.error as error:
        raise FormatError(f"its tokenizer is damaged ({error})") from error
    if len(text) != length or not inflater.eof:
        raise FormatError(f"its tokenizer is damaged: it does not expand to the {length:,} bytes that it claims")
    return text

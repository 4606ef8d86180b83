"""Decodes flatbuffer bytes into records, with every offset checked."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_schema.graph import FormatError, UnknownFormat
from tflite_schema.pages import release
from tflite_schema.tables import SCALARS, TABLES, UNIONS, Field, Record, fields

MAX_TABLES = 2_000_000
#: Many tables can point at one name or list, so a tiny file could decode to gigabytes. Real files share little, and
#: one is refused if it decodes to more than this many times its size, plus a megabyte.
MAX_EXPANSION = 8
_TABLE_COST = 16  # the bytes that a table counts for in that sum
_TABLES_BETWEEN_RELEASES = 512

_u32 = struct.Struct("<I").unpack_from
_i32 = struct.Struct("<i").unpack_from
_u16 = struct.Struct("<H").unpack_from

# How to read the tables that share a vtable: one unpacking, the names it fills, and the offsets to follow.
_TableReader = tuple[struct.Struct, tuple[str, ...], tuple[tuple[str, int, Callable[[int, Record], Any]], ...]]


class TableDecoder:
    """Reads one file. Vectors of numbers are views of it, and one that is stored once is returned as one object."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self._bytes = np.frombuffer(buffer, np.uint8)
        self._layouts: dict[tuple[str, int], _TableReader] = {}
        self._spans: dict[tuple[int, int], NDArray[np.uint8]] = {}
        self._unclaimed = len(self._bytes)
        self._budget = MAX_EXPANSION * len(self._bytes) + (1 << 20)
        self._tables = 0
        #: Where the last thing read so far ends.
        self.end = 0

    def root(self) -> Record:
        try:
            return self._table("Model", _u32(self._buffer, 0)[0])
        except struct.error as error:
            raise self._truncated() from error
        finally:
            release(self._bytes)

    def span(self, start: int, length: int) -> NDArray[np.uint8]:
        if (start, length) not in self._spans:
            self._reach(start + length)
            self._unclaimed -= length
            if self._unclaimed < 0:
                raise FormatError("it is damaged: its vectors overlap, and claim more bytes than it has")
            self._spans[start, length] = self._bytes[start : start + length]
        return self._spans[start, length]

    def _truncated(self) -> FormatError:
        return FormatError(f"it is truncated or damaged: it points past its end, at {len(self._bytes):,} bytes")

    def _reach(self, end: int) -> None:
        if end > self.end:
            if end > len(self._bytes):
                raise self._truncated()
            self.end = end

    def _spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise FormatError("it is damaged: it points at the same contents far more often than a model does")

    def _table(self, name: str, position: int) -> Record:
        self._tables += 1
        if not self._tables % _TABLES_BETWEEN_RELEASES:
            if self._tables > MAX_TABLES:
                raise FormatError(f"it has more than {MAX_TABLES:,} tables, which is the limit")
            self._spend(_TABLE_COST * _TABLES_BETWEEN_RELEASES)
            release(self._bytes)
        vtable = position - _i32(self._buffer, position)[0]
        unpacker, names, offsets = self._layouts.get((name, vtable)) or self._layout(name, vtable)
        record = Record(name)
        record.update(zip(names, unpacker.unpack_from(self._buffer, position), strict=True))
        if position + unpacker.size > self.end:
            self.end = position + unpacker.size
        for field_name, offset, follow in offsets:
            record[field_name] = follow(position + offset + record[field_name], record)
        return record

    def _layout(self, name: str, vtable: int) -> _TableReader:
        if vtable < 0:
            raise FormatError(f"it is damaged: a {name} table points before the start of the file")
        count = max(_u16(self._buffer, vtable)[0] // 2 - 2, 0)
        self._spend(count)
        self._reach(vtable + 4 + 2 * count)
        present = {slot: at for slot, at in enumerate(struct.unpack_from(f"<{count}H", self._buffer, vtable + 4)) if at}
        placed, offsets = [], []
        for field in fields(name):
            tag_at = present.pop(field.slot - 1, 0) if field.type in UNIONS else 0
            at = present.pop(field.slot, 0)
            if at:
                placed.append((at, field.name, SCALARS[field.type] if field.is_scalar else "I"))
            if at and not field.is_scalar:
                offsets.append((field.name, at, self._follower(field)))
            if at and tag_at:
                placed.append((tag_at, f"{field.name} tag", "B"))
        if present:
            raise UnknownFormat(
                f"field {min(present)} of its {name} table is newer than this version of quantize-model, and would be "
                "lost (or the file is damaged)"
            )
        placed.sort()
        form, reached = "<4x", 4
        for at, _, letter in placed:
            if at < reached:
                raise FormatError(f"it is damaged: the fields of a {name} table overlap")
            form += f"{at - reached}x{letter}"
            reached = at + struct.calcsize(f"<{letter}")
        layout = self._layouts[name, vtable] = struct.Struct(form), tuple(n for _, n, _ in placed), tuple(offsets)
        return layout

    def _follower(self, field: Field) -> Callable[[int, Record], Any]:
        kind = field.type
        if kind in UNIONS:
            return lambda at, parent: self._member(kind, parent.pop(f"{field.name} tag", 0), at)
        if kind in TABLES:
            return lambda at, _: self._table_vector(kind, at) if field.is_vector else self._table(kind, at)
        if kind == "str":
            return self._string
        if kind == "i32":
            return self._integers
        dtype = np.dtype(f"<{SCALARS[kind]}")
        return lambda at, _: self._array(dtype, at)

    def _member(self, union: str, tag: int, position: int) -> Record | None:
        if tag > len(UNIONS[union]):
            raise UnknownFormat(
                f"member {tag} of its {union} union is newer than this version of quantize-model, and would be lost "
                "(or the file is damaged)"
            )
        return self._table(UNIONS[union][tag - 1], position) if tag else None

    def _integers(self, position: int, _: Record | None = None, letter: str = "i") -> tuple[int, ...]:
        count = _u32(self._buffer, position)[0]
        self._reach(position + 4 + 4 * count)
        self._spend(count)
        return struct.unpack_from(f"<{count}{letter}", self._buffer, position + 4)

    def _table_vector(self, name: str, position: int) -> list[Record]:
        offsets = self._integers(position, letter="I")
        return [self._table(name, position + 4 * index + offset) for index, offset in enumerate(offsets, 1)]

    def _string(self, position: int, _: Record) -> str:
        length = _u32(self._buffer, position)[0]
        self._reach(position + 5 + length)
        self._spend(length)
        return str(self._buffer[position + 4 : position + 4 + length], "utf-8", "surrogateescape")

    def _array(self, dtype: np.dtype[Any], position: int) -> NDArray[Any]:
        span = self.span(position + 4, _u32(self._buffer, position)[0] * dtype.itemsize)
        return span if dtype == span.dtype else span.view(dtype)

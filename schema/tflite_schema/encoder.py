"""Encodes records as flatbuffer bytes. Equal tables, vectors and strings are stored once; large ones are not copied."""

import hashlib
import struct
from collections.abc import Callable, Reversible
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_schema.computed import Computed, Data, send
from tflite_schema.pages import PIECE_BYTES, DeferredRelease, release
from tflite_schema.tables import SCALARS, TABLES, UNIONS, Field, Record, defaults, fields

IDENTIFIER = b"TFL3"
ALIGNMENT = 16
_SMALL_BYTES = 1024  # up to here a buffer is its own key, which is quicker than hashing it
_SAMPLE_BYTES = 128  # from the middle of a larger one: 32 floats seldom match by chance
_UNIQUE_TABLES = ("Tensor", "Operator", "Buffer")  # seldom alike, so not searched for duplicates
_UNION_TAGS = {member: tag for members in UNIONS.values() for tag, member in enumerate(members, 1)}

Chunk = bytes | Data


class Contents:
    """Finds duplicate buffers. A large one is read whole only if its length and middle bytes match another's."""

    def __init__(self) -> None:
        self._by_identity: dict[int, tuple[Data, Data]] = {}
        self._by_sample: dict[tuple[int, bytes], Data] = {}
        self._by_digest: dict[bytes, Data] = {}
        self._digested: set[int] = set()
        self._deferred = DeferredRelease()

    def first_like(self, data: Data) -> Data:
        if id(data) not in self._by_identity:
            self._by_identity[id(data)] = data, self._search(data)  # holding it keeps its id from being reused
        return self._by_identity[id(data)][1]

    def _search(self, data: Data) -> Data:
        if len(data) <= _SMALL_BYTES:
            return self._by_sample.setdefault((len(data), data[:].tobytes()), data)
        middle = len(data) // 2
        sample = data[middle : middle + _SAMPLE_BYTES]
        first = self._by_sample.setdefault((len(data), sample.tobytes()), data)
        if len(data) >= PIECE_BYTES:
            release(sample)
        else:
            self._deferred.add(sample)
        if first is data:
            return data
        if id(first) not in self._digested:
            self._digested.add(id(first))
            self._by_digest[_digest(first)] = first
        return self._by_digest.setdefault(_digest(data), data)


def _digest(data: Data) -> bytes:
    digest = hashlib.sha256()
    send([data], digest.update)
    return digest.digest()


class _TableWriter:
    """How to write the tables of one type that hold the same fields."""

    def __init__(self, table: str, names: tuple[str, ...], writer: Callable[[Field], Callable[[Any], int]]) -> None:
        present = [field for field in fields(table) if field.name in names]
        cells = [(SCALARS[f.type] if f.is_scalar else "I", f.slot, f) for f in present]
        cells += [("B", f.slot - 1, f) for f in present if f.type in UNIONS]
        cells.sort(key=lambda cell: -struct.calcsize(cell[0]))
        slots = [0] * (max((f.slot for f in present), default=-1) + 1)
        self.sources: list[tuple[str, Callable[[Any], int] | None]] = []
        self.offsets: list[tuple[int, int]] = []  # which values are offsets, and where in the table each lies
        at = 4
        for index, (letter, slot, field) in enumerate(cells):
            slots[slot] = at
            if slot != field.slot:
                self.sources.append((field.name, lambda member: _UNION_TAGS[member.table]))
            elif field.is_scalar:
                self.sources.append((field.name, None))
            else:
                self.sources.append((field.name, writer(field)))
                self.offsets.append((index, at))
            at += struct.calcsize(letter)
        self.packer = struct.Struct("<i" + "".join(letter for letter, _, _ in cells) + "x" * (-at % 4))
        self.is_wide = bool(cells) and struct.calcsize(cells[0][0]) == 8
        self.vtable = struct.pack(f"<{len(slots) + 2}H", 2 * len(slots) + 4, at, *slots) + bytes(len(slots) % 2 * 2)
        self.written: dict[tuple[Any, ...] | None, int] = {}


class Encoder:
    """Builds one file from its end to its start, since offsets point forward. A place is a distance from the end.

    Every object is a multiple of 4 bytes long, so only wider alignments need padding.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._chunks: list[Chunk] = []
        self._loose: list[bytes] = []  # small ones, to be joined
        self._size = 0
        self._layouts: dict[tuple[str, tuple[str, ...]], _TableWriter] = {}
        self._places: dict[Any, int] = {}

    def encode(self, model: Record) -> list[Chunk]:
        """Return the file as chunks to write in order. Their total length is a multiple of ALIGNMENT."""
        root = self._table(model)
        self._pad(8, ALIGNMENT)
        self._put(struct.pack("<I", self._size + 8 - root) + IDENTIFIER)
        self._join_loose()
        return self._chunks[::-1]

    def _put(self, chunk: bytes) -> int:
        self._loose.append(chunk)
        self._size += len(chunk)
        return self._size

    def _join_loose(self) -> None:
        self._chunks.append(b"".join(reversed(self._loose)))
        self._loose.clear()

    def _pad(self, coming: int, alignment: int) -> None:
        if gap := -(self._size + coming) % alignment:
            self._put(bytes(gap))

    def _table(self, record: Record) -> int:
        absent = defaults(record.table)
        names = tuple([n for n, v in record.items() if v is not None and (absent[n] is None or v != absent[n])])
        layout = self._layouts.get((record.table, names))
        if layout is None:
            layout = self._layouts[record.table, names] = _TableWriter(record.table, names, self._writer)
        values = [write(record[name]) if write else record[name] for name, write in layout.sources]
        key = tuple(values) if record.table not in _UNIQUE_TABLES else None
        if key in layout.written:
            return layout.written[key]
        vtable = self._places.get(layout.vtable)
        if vtable is None:
            vtable = self._places[layout.vtable] = self._put(layout.vtable)
        if layout.is_wide:
            self._pad(layout.packer.size - 4, 8)
        if len(self._loose) > _SMALL_BYTES:
            self._join_loose()
        place = self._size + layout.packer.size
        for index, at in layout.offsets:
            values[index] = place - at - values[index]
        if key is not None:
            layout.written[key] = place
        return self._put(layout.packer.pack(vtable - place, *values))

    def _writer(self, field: Field) -> Callable[[Any], int]:
        if field.type in UNIONS or field.type in TABLES:
            return self._table_vector if field.is_vector else self._table
        if field.type == "str":
            return self._string
        if field.type == "i32":
            return self._integers
        if field.type == "u8":
            return self._bytes
        dtype = np.dtype(f"<{SCALARS[field.type]}")
        return lambda values: self._numbers(np.ascontiguousarray(values, dtype))

    def _vector(self, count: int, body: Chunk, alignment: int) -> int:
        self._pad(len(body), alignment)
        if isinstance(body, bytes):
            self._put(body)
        else:
            self._join_loose()
            self._chunks.append(body)
            self._size += len(body)
        return self._put(struct.pack("<I", count))

    def _table_vector(self, records: Reversible[Record]) -> int:
        places = [self._table(record) for record in reversed(records)][::-1]
        key = ("tables", *places)
        if key not in self._places:
            first = self._size + 4 * len(places)
            offsets = [first - 4 * index - place for index, place in enumerate(places)]
            self._places[key] = self._vector(len(places), struct.pack(f"<{len(places)}I", *offsets), 4)
        return self._places[key]

    def _string(self, text: str) -> int:
        if text not in self._places:
            body = text.encode("utf-8", "surrogateescape")
            self._places[text] = self._put(len(body).to_bytes(4, "little") + body + bytes(4 - len(body) % 4))
        return self._places[text]

    def _integers(self, values: Any) -> int:
        key = tuple(values)
        place = self._places.get(key)
        if place is None:
            place = self._places[key] = self._put(struct.pack(f"<I{len(key)}i", len(key), *key))
        return place

    def _bytes(self, values: Any) -> int:
        data = self._contents.first_like(
            values if isinstance(values, np.ndarray | Computed) else np.frombuffer(values, np.uint8)
        )
        if id(data) not in self._places:
            self._places[id(data)] = self._vector(len(data), data, ALIGNMENT)
        return self._places[id(data)]

    def _numbers(self, values: NDArray[Any]) -> int:
        body = values.tobytes()
        key = (values.itemsize, body)
        if key not in self._places:
            self._places[key] = self._vector(values.size, body, max(values.itemsize, 4))
        return self._places[key]

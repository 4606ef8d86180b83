"""Reads a few fields of a small flatbuffer, such as a header. Damage raises ValueError."""

import struct
from dataclasses import dataclass

_LONGEST_VECTOR = 256  # far above any real model's, and it bounds the work on a damaged one


@dataclass(frozen=True, slots=True)
class Table:
    """Reads only the fields that are asked for, so that those of a newer schema do no harm."""

    content: bytes | memoryview
    position: int

    @classmethod
    def root(cls, content: bytes | memoryview, start: int = 0) -> "Table":
        return cls(content, cls(content, 0)._follow(start))

    def number(self, slot: int, letter: str) -> int:
        return int(self._unpack(letter, at)[0]) if (at := self.field(slot)) else 0

    def table(self, slot: int) -> "Table | None":
        return Table(self.content, self._follow(at)) if (at := self.field(slot)) else None

    def tables(self, slot: int) -> list["Table"]:
        start, count = self.vector(slot)
        return [Table(self.content, self._follow(start + 4 * index)) for index in range(count)]

    def floats(self, slot: int) -> tuple[float, ...]:
        start, count = self.vector(slot)
        return self._unpack(f"{count}f", start)

    def text(self, slot: int) -> str:
        """Return a string field, cut short if it is long."""
        start, count = self.vector(slot, len(self.content))
        return str(self.content[start : start + min(count, _LONGEST_VECTOR)], errors="replace")

    def vector(self, slot: int, longest: int = _LONGEST_VECTOR) -> tuple[int, int]:
        """Return where a vector's items start, and how many there are."""
        if not (at := self.field(slot)):
            return 0, 0
        start = self._follow(at)
        if (count := int(self._unpack("I", start)[0])) > longest:
            raise ValueError(f"it claims a list of {count:,} items")
        return start + 4, count

    def field(self, slot: int) -> int:
        """Return where a field lies, or 0 if it is absent."""
        vtable = self.position - int(self._unpack("i", self.position)[0])
        entry = 4 + 2 * slot
        offset = int(self._unpack("H", vtable + entry)[0]) if entry < self._unpack("H", vtable)[0] else 0
        return offset and self.position + offset

    def _follow(self, at: int) -> int:
        return at + int(self._unpack("I", at)[0])

    def _unpack(self, letters: str, at: int) -> tuple[float, ...]:
        if not 0 <= at <= len(self.content) - struct.calcsize(f"<{letters}"):
            raise ValueError("it points outside itself")
        return struct.unpack_from(f"<{letters}", self.content, at)

"""Finds the tensors in a serialized model without parsing it, so that weights never pass through protobuf."""

from collections.abc import Callable, Iterator, Sized
from typing import Any

from quantizer.formats.onnx.file.protos import Damaged

#: For each message, the numbers of the fields that can lead to a tensor.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_MAX_DEPTH = 100  # protobuf's own limit
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def header(number: int, length: int) -> bytes:
    """Return what precedes the payload of a length-delimited field."""
    encoded = bytearray()
    for value in (number << 3 | _DELIMITED, length):
        while value > 127:
            encoded.append(value & 127 | 128)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def copied_without(message: Any, *names: str) -> Any:
    """Return a copy of the message that never holds the named fields, which may be large."""
    fields = {field: value for field, value in message.ListFields() if field.name not in names}
    copy = type(message)(**{field.name: value for field, value in fields.items() if not isinstance(value, bytes)})
    for field, value in fields.items():
        if isinstance(value, bytes):  # text that is not UTF-8 can be parsed, but not assigned
            copy.MergeFromString(header(field.number, len(value)) + value)
    return copy


def delimited_fields(buffer: Any, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each length-delimited field's number, where it starts, where its payload starts, and where it ends."""
    while position < end:
        start = position
        tag, position = _varint(buffer, position, end)
        kind, length = tag & 7, 0
        if kind == _DELIMITED:
            length, position = _varint(buffer, position, end)
        elif kind == _VARINT:
            _, position = _varint(buffer, position, end)
        elif kind in _FIXED_BYTES:
            length = _FIXED_BYTES[kind]
        if tag < 8 or kind not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise Damaged(f"it is damaged at byte {start:,}")
        if position + length > end:
            raise _overrun(buffer, end, position + length)
        if kind == _DELIMITED:
            yield tag >> 3, start, position, position + length
        position += length


def _varint(buffer: Any, position: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise _overrun(buffer, end, position + 1)
        byte = buffer[position]
        position += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, position
    raise Damaged(f"it is damaged at byte {position:,}")


def _overrun(buffer: Any, end: int, needed: int) -> Damaged:
    if end == len(buffer):
        return Damaged(f"it is truncated or damaged: it has {end:,} bytes, and needs at least {needed:,}")
    return Damaged(f"it is damaged before byte {end:,}")


def replace_tensors(
    buffer: Any, may_hold: Callable[[int, int], bool], replace: Callable[[int, int], list[Any]], message: str = "model"
) -> list[Any]:
    """Return the message in chunks, with what `replace` gives for each tensor's span.

    Only spans that `may_hold` one are looked into.
    """

    def visit(kind: str, start: int, end: int, depth: int) -> list[Sized]:
        if kind == "tensor":
            return replace(start, end)
        if depth > _MAX_DEPTH:
            raise Damaged("its subgraphs are nested too deeply")
        chunks: list[Sized] = []
        children, copied = _CHILDREN[kind], start
        for number, field, payload, stop in delimited_fields(buffer, start, end):
            if number in children and may_hold(payload, stop):
                inner = visit(children[number], payload, stop, depth + 1)
                chunks += [buffer[copied:field], header(number, sum(map(len, inner))), *inner]
                copied = stop
        return [*chunks, buffer[copied:end]]

    return visit(message, 0, len(buffer), 0)

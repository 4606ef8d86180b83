"""The metadata entry that orders operators with side effects, by their indices in each subgraph.

It is a run of varints: a version, the number of subgraphs, and for each a count and that many zigzagged pairs.
"""

from collections.abc import Iterator

from tflite_schema.graph import FormatError

METADATA_NAME = "model_control_dependencies"
_VERSION = 1

Edges = list[list[tuple[int, int]]]


def _varints(data: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 127) << shift, shift + 7
        if shift > 35:
            break
        if byte < 128:
            yield value
            value = shift = 0
    raise FormatError(f"it is damaged: its {METADATA_NAME} metadata cannot be read")


def decode(data: bytes) -> Edges:
    numbers = _varints(data)
    if next(numbers) != _VERSION:
        raise FormatError(f"its {METADATA_NAME} metadata is newer than this version of quantize-model")
    return [[(next(numbers) // 2, next(numbers) // 2) for _ in range(next(numbers))] for _ in range(next(numbers))]


def encode(edges: Edges) -> bytes:
    numbers = [_VERSION, len(edges)]
    for pairs in edges:
        numbers += [len(pairs), *(2 * index for pair in pairs for index in pair)]
    data = bytearray()
    for number in numbers:
        while number > 127:
            data.append(number & 127 | 128)
            number >>= 7
        data.append(number)
    return bytes(data)

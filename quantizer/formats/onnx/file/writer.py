"""Writes a model, with its weights streamed from wherever they are."""

import io
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from quantizer.core.errors import OutputError
from quantizer.core.files import is_stream, replacing, together
from quantizer.formats.onnx.file import wire
from quantizer.formats.onnx.file.protos import Type, pb
from quantizer.formats.onnx.file.stored import LOCATION, Blob, Stored, blob_index, is_reference

#: Protobuf's limit. A larger model keeps its weights in a second file.
MAX_INLINE_BYTES = 2**31 - 1
_MAPPED_BYTES = 1 << 20  # a runtime maps tensors this large, so they start on a boundary that suits any system
_ALIGNMENTS = (64, 1 << 16)
_LONGEST_NAME = "x" * 255

Chunks = list[bytes | Blob]


def inline(stored: Stored) -> Chunks:
    def with_data(tensor: pb.TensorProto, blob: Blob) -> Chunks:
        tensor.ClearField("data_location")
        return [tensor.SerializeToString(), wire.header(Type.RAW_DATA_FIELD_NUMBER, len(blob)), blob]

    return _resolved(stored, with_data)


def external(stored: Stored, location: str) -> tuple[Chunks, Chunks]:
    """Return the chunks of the model, and those of its data file."""
    data: Chunks = []
    length = 0

    def with_address(tensor: pb.TensorProto, blob: Blob) -> Chunks:
        nonlocal length
        padding = -length % _ALIGNMENTS[len(blob) >= _MAPPED_BYTES]
        for key, value in ((LOCATION, location), ("offset", length + padding), ("length", len(blob))):
            tensor.external_data.add(key=key, value=str(value))
        data.extend([bytes(padding), blob])
        length += padding + len(blob)
        return [tensor.SerializeToString()]

    return _resolved(stored, with_address), data


def _resolved(stored: Stored, resolve: Callable[[pb.TensorProto, Blob], Chunks]) -> Chunks:
    buffer, marker = stored.proto.SerializeToString(), LOCATION.encode()

    def replace(start: int, end: int) -> Chunks:
        tensor = pb.TensorProto.FromString(buffer[start:end])
        if not is_reference(tensor):
            return [buffer[start:end]]
        blob = stored.blobs[blob_index(tensor)]
        tensor.ClearField("external_data")
        return resolve(tensor, blob)

    return wire.replace_tensors(buffer, lambda start, end: buffer.find(marker, start, end) >= 0, replace)


def length(chunks: Iterable[bytes | Blob]) -> int:
    return sum(map(len, chunks))


def size(stored: Stored) -> int:
    """Return the bytes that `save` writes.

    With two files it allows for any name of the second, which the first repeats.
    """
    whole = length(inline(stored))
    return whole if whole <= MAX_INLINE_BYTES else sum(map(length, external(stored, _LONGEST_NAME)))


def write(chunks: Chunks, file: BinaryIO) -> None:
    for chunk in chunks:
        if isinstance(chunk, Blob):
            chunk.send(file.write)
        else:
            file.write(chunk)


def joined(chunks: Chunks) -> bytes:
    file = io.BytesIO()
    write(chunks, file)
    return file.getvalue()


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def save(stored: Stored, path: Path) -> None:
    files = {path: inline(stored)}
    if length(files[path]) > MAX_INLINE_BYTES:
        if is_stream(path):
            raise OutputError(f"cannot write {path}: an ONNX model past 2 GiB is two files, so it needs a file's name")
        files[path], files[data_path(path)] = external(stored, data_path(path).name)
    with together():
        for each, chunks in files.items():
            with replacing(each) as file:
                write(chunks, file)

"""Reads a model, with its weights left in the file that holds them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from quantizer.core.ledger import current
from quantizer.formats.data_files import DataFiles
from quantizer.formats.onnx.file import wire, writer
from quantizer.formats.onnx.file.protos import BITS, Damaged, Type, pb
from quantizer.formats.onnx.file.stored import (
    BLOB_BYTES,
    LOCATION,
    Blob,
    Stored,
    byte_count,
    check_length,
    described,
    inline_bytes,
    is_reference,
    refer,
)
from quantizer.formats.onnx.file.wire import copied_without
from quantizer.numerics import Array
from tflite_schema.graph import printable
from tflite_schema.pages import release

# A packed run of floats or doubles has the same bytes as `raw_data`.
_PAYLOADS = (Type.RAW_DATA_FIELD_NUMBER, Type.FLOAT_DATA_FIELD_NUMBER, Type.DOUBLE_DATA_FIELD_NUMBER)
_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")


def read(content: Any, path: Path | None, blobs: Sequence[Blob] = ()) -> Stored:
    """Read a model from bytes, a mapped file or a ModelProto, which is left as it is.

    Its blobs are numbered after `blobs`, so that its graph can join the model that has those.
    """
    reader = _Reader(path)
    reader.blobs += blobs
    try:
        if hasattr(content, "SerializeToString"):
            proto = reader.from_proto(content)
        else:
            proto = pb.ModelProto.FromString(reader.strip_tensors(content, "model"))
    except DecodeError as error:
        raise Damaged("it is damaged: its bytes are not an ONNX message") from error
    if not proto.graph.output:
        raise Damaged("it is truncated or empty: it has no graph with an output")
    if not proto.opset_import:
        raise Damaged("it is truncated or incomplete: it names no opset")
    if (output := current().model_output) and writer.length(reader.blobs) > writer.MAX_INLINE_BYTES:
        current().expect(writer.data_path(output))  # whether it is needed is known only after the work
    return Stored(proto, reader.blobs, tuple(reader.files.opened))


class _Reader:
    def __init__(self, path: Path | None) -> None:
        self.blobs: list[Blob] = []
        self.files = DataFiles(path, Damaged)

    def from_proto(self, model: pb.ModelProto) -> pb.ModelProto:
        """Copy the model without its weights, a part at a time, since protobuf cannot serialize more than 2 GiB."""
        proto = pb.ModelProto()
        proto.ParseFromString(self.strip_tensors(copied_without(model, "graph").SerializeToString(), "model"))
        proto.graph.MergeFromString(
            self.strip_tensors(copied_without(model.graph, "initializer").SerializeToString(), "graph")
        )
        for tensor in model.graph.initializer:
            proto.graph.initializer.add().ParseFromString(self.strip_tensors(tensor.SerializeToString(), "tensor"))
        return proto

    def strip_tensors(self, buffer: Any, message: str) -> bytes:
        view, marker = np.frombuffer(buffer, np.uint8), LOCATION.encode()

        def replace(start: int, end: int) -> list[bytes]:
            tensor = self._tensor(buffer, view, start, end)
            release(view[start:end])
            return [tensor.SerializeToString()]

        def may_hold(start: int, end: int) -> bool:
            return end - start >= BLOB_BYTES or buffer.find(marker, start, end) >= 0

        return b"".join(wire.replace_tensors(buffer, may_hold, replace, message))

    def _tensor(self, buffer: Any, view: Array, start: int, end: int) -> pb.TensorProto:
        runs = [span for number, *span in wire.delimited_fields(buffer, start, end) if number in _PAYLOADS]
        field, payload, stop = runs[0] if len(runs) == 1 else (end, end, end)
        tensor: pb.TensorProto = pb.TensorProto.FromString(buffer[start:field] + buffer[stop:end])
        if is_reference(tensor):
            data = self._external(tensor)
        elif stop > payload:
            data = view[payload:stop]
        elif tensor.data_type in BITS:
            data = inline_bytes(tensor)
        else:
            return tensor
        check_length(tensor, len(data))
        for name in _DATA_FIELDS:
            tensor.ClearField(name)
        return refer(tensor, Blob.of(data), self.blobs)

    def _external(self, tensor: pb.TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get(LOCATION)
        if not location or not isinstance(location, str) or "\0" in location:
            raise Damaged(f"{described(tensor)} is marked as external data, but names no file")
        whole = self.files.open(location)
        try:
            offset = int(entries.get("offset") or 0)
            length = int(entries.get("length") or 0) or byte_count(tensor)
        except ValueError:
            offset = length = -1
        length = len(whole) - offset if length is None else length
        if offset < 0 or length < 0:
            raise Damaged(f"{described(tensor)} has no valid offset and length in {printable(location)}")
        if offset + length > len(whole):
            raise Damaged(
                f"its data file {printable(location)} is truncated: it has {len(whole):,} bytes, "
                f"and {described(tensor)} ends at {offset + length:,}"
            )
        return whole[offset : offset + length]

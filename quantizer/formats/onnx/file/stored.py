"""A model as a light protobuf message, whose large tensors are references to bytes kept elsewhere."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import helper

from quantizer.formats.onnx.file.protos import BITS, DTYPES, Damaged, Type, pb
from quantizer.numerics import Array
from tflite_schema.computed import Data, Write, send
from tflite_schema.graph import printable
from tflite_schema.values import unpack

#: Smaller tensors stay in the message, where shape inference can read them.
BLOB_BYTES = 1024
#: Marks a reference in a serialized message: to a data file on disk, and to a blob in memory.
LOCATION = "location"


@dataclass(frozen=True, slots=True, eq=False)
class Blob:
    """A tensor's bytes, made when they are wanted. Each is XORed with `flip`, which turns signed codes unsigned."""

    size: int
    load: Callable[[], Data]
    flip: int = 0

    @classmethod
    def of(cls, values: Array) -> "Blob":
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        return cls(len(data), lambda: data)

    def __len__(self) -> int:
        return self.size

    def whole(self) -> Array:
        return self._flipped(self.load()[:])

    def send(self, write: Write) -> None:
        send([self.load()], lambda piece: write(self._flipped(np.frombuffer(piece, np.uint8)).data))

    def _flipped(self, data: Array) -> Array:
        return data ^ np.uint8(self.flip) if self.flip else data


@dataclass(frozen=True, slots=True, eq=False)
class Stored:
    proto: pb.ModelProto
    blobs: Sequence[Blob]
    data_files: tuple[Path, ...] = ()  # those that blobs were read from
    namespace: str = ""  # tells its labels from those of the other models in a folder; never written

    def qualified(self, name: str) -> str:
        return f"{self.namespace}/{name}" if self.namespace else name

    def values(self, tensor: pb.TensorProto) -> Array:
        """Return a tensor's values: a view of the file, unless NumPy lacks the type."""
        data = self.blobs[blob_index(tensor)].whole() if is_reference(tensor) else inline_bytes(tensor)
        check_length(tensor, len(data))
        if tensor.data_type == Type.BFLOAT16:
            flat = (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        elif BITS[tensor.data_type] == 4:
            flat = unpack(data, math.prod(tensor.dims), signed=tensor.data_type == Type.INT4)
        else:
            flat = data.view(DTYPES[tensor.data_type])
        return flat.reshape(tuple(tensor.dims))


def is_reference(tensor: pb.TensorProto) -> bool:
    return tensor.data_location == Type.EXTERNAL


def blob_index(tensor: pb.TensorProto) -> int:
    return int(tensor.external_data[0].value)


def refer(tensor: pb.TensorProto, blob: Blob, blobs: list[Blob]) -> pb.TensorProto:
    """Give a tensor that has no data these bytes."""
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    if len(blob) < BLOB_BYTES:
        tensor.raw_data = blob.whole().tobytes()
    else:
        tensor.data_location = Type.EXTERNAL
        tensor.external_data.add(key=LOCATION, value=str(len(blobs)))
        blobs.append(blob)
    return tensor


def inline_bytes(tensor: pb.TensorProto) -> Array:
    """Return a tensor's elements as `raw_data` would hold them."""
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, np.uint8)
    field = helper.tensor_dtype_to_field(tensor.data_type)
    if field != "int32_data":
        return np.array(getattr(tensor, field)).astype(DTYPES[tensor.data_type]).view(np.uint8)
    width = max(BITS[tensor.data_type] // 8, 1)
    return np.array(tensor.int32_data, np.int32).astype(f"u{width}").view(np.uint8)


def byte_count(tensor: pb.TensorProto) -> int | None:
    """Return the bytes that a tensor's shape and type take, or None for strings and rare types."""
    return -(-math.prod(tensor.dims) * BITS[tensor.data_type] // 8) if tensor.data_type in BITS else None


def check_length(tensor: pb.TensorProto, length: int) -> None:
    if min(tensor.dims, default=0) < 0 or byte_count(tensor) not in (None, length):
        raise Damaged(f"{described(tensor)} has {length:,} bytes, which do not fit its shape {list(tensor.dims)}")


def described(tensor: pb.TensorProto) -> str:
    return f"tensor '{printable(str(tensor.name))}'" if tensor.name else "a constant"

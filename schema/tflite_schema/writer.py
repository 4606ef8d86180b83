"""Writes a graph as a .tflite file, streamed."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Generic, NamedTuple, TypeVar

import numpy as np

from tflite_schema import control_edges, dispatch
from tflite_schema.computed import Data, send
from tflite_schema.encoder import ALIGNMENT, Chunk, Contents, Encoder
from tflite_schema.enums import Op
from tflite_schema.graph import Model, Operator, Signature, Subgraph, Tensor
from tflite_schema.pages import PIECE_BYTES
from tflite_schema.tables import UNIONS, Record
from tflite_schema.trailer import moved

#: A flatbuffer cannot pass 2 GiB. With more data than this, the data follows it instead.
MAX_INLINE_BYTES = (2 << 30) - (256 << 20)
_SECOND_OPTIONS = frozenset(UNIONS["BuiltinOptions2"])
_LARGEST_OLD_CODE = Op.PLACEHOLDER_FOR_GREATER_OP_CODES.value

T = TypeVar("T")


@dataclass(frozen=True)
class Image:
    """A file that is laid out but not yet written. Its weights are still wherever the graph had them."""

    chunks: list[Chunk]
    size: int

    def write(self, file: BinaryIO) -> None:
        send(self.chunks, file.write)

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        self.write(file)
        return file.getvalue()


def to_bytes(model: Model) -> bytes:
    return lay_out(model).to_bytes()


def lay_out(model: Model, max_inline_bytes: int = MAX_INLINE_BYTES) -> Image:
    contents = Contents()
    tables = _Tables(model, contents)
    outside = list(tables.compiled)
    if sum(len(record[field]) for record, field in tables.movable) > max_inline_bytes:
        outside += [_moved_outside(record, field, contents) for record, field in tables.movable]
    chunks = Encoder(contents).encode(tables.root)
    size = sum(map(len, chunks))
    if outside:  # the flatbuffer's length does not depend on the offsets that it holds, so the first try measured it
        starts: dict[int, int] = {}
        following: list[Chunk] = []
        for data, alignment, point_at in outside:
            if id(data) not in starts:
                starts[id(data)] = size + -size % alignment
                following += [bytes(starts[id(data)] - size), data]
                size = starts[id(data)] + len(data)
            point_at(starts[id(data)])
        chunks = Encoder(contents).encode(tables.root) + following
    trailer = moved(model.trailer, size)
    return Image([*chunks, trailer], size + len(trailer))


class _Outside(NamedTuple):
    """Data that follows the flatbuffer, with a function that writes its offset into the record that refers to it."""

    data: Data
    alignment: int
    point_at: Callable[[int], None]


def _moved_outside(record: Record, field: str, contents: Contents) -> _Outside:
    data = contents.first_like(record.pop(field))
    prefix = "" if field == "data" else "large_custom_options_"
    record.update({f"{prefix}size": len(data), f"{prefix}offset": ALIGNMENT})  # an offset of 0 would take no room
    return _Outside(data, ALIGNMENT, lambda offset: record.update({f"{prefix}offset": offset}))


@dataclass(frozen=True)
class _Deferred(Generic[T]):
    """Records that are made only as they are written, since a large graph's would double its memory."""

    items: list[T]
    record: Callable[[T], Record]

    def __iter__(self) -> Iterator[Record]:
        return map(self.record, self.items)

    def __reversed__(self) -> Iterator[Record]:
        return map(self.record, reversed(self.items))


class _Tables:
    """The model as records, with its objects numbered."""

    def __init__(self, model: Model, contents: Contents) -> None:
        self._contents = contents
        self._buffers = [Record("Buffer")]
        self._buffer_indices: dict[int, int] = {}
        self._codes: dict[tuple[int, int, str | None], int] = {}
        self._indices: dict[Tensor | Subgraph | None, int] = {None: -1}
        #: The fields whose bytes may follow the flatbuffer. Metadata never does, since not every reader looks there.
        self.movable: list[tuple[Record, str]] = []
        self.compiled: list[_Outside] = []

        metadata = [
            Record("Metadata", name=name, buffer=self._buffer(_metadata(model, name, data)))
            for name, data in model.metadata
        ]
        unnamed = [self._buffer(data) for data in model.unnamed_metadata]
        inline = len(self._buffers)
        self._indices |= {graph: index for index, graph in enumerate(model.subgraphs)}
        subgraphs = [self._subgraph(graph) for graph in model.subgraphs]
        self.movable += [(record, "data") for record in self._buffers[inline:]]
        self.root = model.rest.replace(
            operator_codes=[
                Record(
                    "OperatorCode",
                    deprecated_builtin_code=min(code, _LARGEST_OLD_CODE),
                    custom_code=custom_code,
                    version=version,
                    builtin_code=code,
                )
                for code, version, custom_code in self._codes
            ],
            subgraphs=subgraphs,
            buffers=self._buffers,
            metadata_buffer=unnamed or None,
            metadata=metadata or None,
            signature_defs=[self._signature(signature) for signature in model.signatures] or None,
        )

    def _buffer(self, data: Data | None) -> int:
        if data is None or not len(data):
            return 0
        data = self._contents.first_like(data)
        if id(data) not in self._buffer_indices:
            self._buffer_indices[id(data)] = len(self._buffers)
            self._buffers.append(Record("Buffer", data=data))
        return self._buffer_indices[id(data)]

    def _numbered(self, tensors: list[Tensor] | list[Tensor | None]) -> list[int]:
        return [self._indices[tensor] for tensor in tensors]

    def _subgraph(self, graph: Subgraph) -> Record:
        self._indices |= {tensor: index for index, tensor in enumerate(graph.tensors)}
        for tensor in graph.tensors:
            self._buffer(tensor.data)
        return graph.rest.replace(
            tensors=_Deferred(graph.tensors, self._tensor),
            inputs=self._numbered(graph.inputs),
            outputs=self._numbered(graph.outputs),
            operators=[self._operator(operator) for operator in graph.operators],
        )

    def _tensor(self, tensor: Tensor) -> Record:
        rest = tensor.rest
        return rest.replace(
            name=tensor.name if tensor.name or "name" in rest else None,
            # A new scalar gets an empty shape, since TFLite Micro reads the vector without checking for it.
            shape=tensor.shape if tensor.shape or "shape" in rest or not rest else None,
            type=tensor.type,
            buffer=self._buffer(tensor.data),
            quantization=self._quantization(tensor),
            is_variable=tensor.is_variable,
            sparsity=tensor.sparsity,
            shape_signature=tensor.shape_signature,
        )

    def _quantization(self, tensor: Tensor) -> Record | None:
        found: Record | None = tensor.rest.get("quantization")
        if found is None and tensor.quantization is None and tensor.blocks is None:
            return None
        record = Record("QuantizationParameters") if found is None else found.replace()
        if quantization := tensor.quantization:
            zero_point = quantization.zero_point if len(quantization.zero_point) else record["zero_point"]
            record.update(scale=quantization.scale, zero_point=zero_point, quantized_dimension=quantization.axis)
        elif record["scale"] is not None and len(record["scale"]):
            record.update(scale=None, zero_point=None, quantized_dimension=0)
        if blocks := tensor.blocks:
            scales, zero_points = self._indices[blocks.scales], self._indices[blocks.zero_points]
            record["details"] = blocks.details.replace(scales=scales, zero_points=zero_points, block_size=blocks.size)
        return record

    def _operator(self, operator: Operator) -> Record:
        code = (int(operator.code), operator.version, operator.custom_code)
        record = operator.rest.replace(
            opcode_index=self._codes.setdefault(code, len(self._codes)),
            inputs=self._numbered(operator.inputs),
            outputs=self._numbered(operator.outputs),
        )
        if operator.intermediates or "intermediates" in record:
            record["intermediates"] = self._numbered(operator.intermediates)
        if operator.options is not None:
            is_second = operator.options.table in _SECOND_OPTIONS
            record["builtin_options_2" if is_second else "builtin_options"] = operator.options
        if (options := operator.custom_options) is not None:
            record["custom_options"] = options

            def point_at(offset: int) -> None:
                record["custom_options"] = dispatch.pointing_at(options, offset)

            if bytecode := operator.bytecode:
                self.compiled.append(_Outside(bytecode.data, max(bytecode.alignment, ALIGNMENT), point_at))
            elif len(options) > PIECE_BYTES:
                self.movable.append((record, "custom_options"))
        return record

    def _signature(self, signature: Signature) -> Record:
        inputs, outputs = (
            [Record("TensorMap", name=name, tensor_index=self._indices[tensor]) for name, tensor in end]
            for end in (signature.inputs, signature.outputs)
        )
        return signature.rest.replace(
            inputs=inputs,
            outputs=outputs,
            signature_key=signature.key,
            subgraph_index=self._indices[signature.subgraph],
        )


def _metadata(model: Model, name: str, data: Data | None) -> Data | None:
    if name != control_edges.METADATA_NAME:
        return data
    edges = []
    for graph in model.subgraphs:
        indices = {operator: index for index, operator in enumerate(graph.operators)}
        edges.append([(indices[a], indices[b]) for a, b in graph.control_edges if a in indices and b in indices])
    return np.frombuffer(control_edges.encode(edges), np.uint8)

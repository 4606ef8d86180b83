"""Reads a .tflite file into a graph. Weights stay views of the file."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tflite_schema import control_edges, dispatch
from tflite_schema.decoder import TableDecoder
from tflite_schema.encoder import IDENTIFIER
from tflite_schema.external import ExternalBuffers, OpenGroup
from tflite_schema.graph import (
    BITS,
    Blocks,
    FormatError,
    Model,
    Operator,
    Quantization,
    Signature,
    Subgraph,
    Tensor,
    UnknownFormat,
)
from tflite_schema.graph import printable as shown
from tflite_schema.tables import Record
from tflite_schema.trailer import MAX_EXPANDED_BYTES, moved

SCHEMA_VERSION = 3
MAX_RANK = 32
MAX_ELEMENTS = 1 << 40

T = TypeVar("T")
Data = NDArray[np.uint8] | None


def is_tflite(head: bytes) -> bool:
    return head[4:8] == IDENTIFIER


def read_model(buffer: Any, open_group: OpenGroup | None = None, namespace: str = "") -> Model:
    """Read bytes or a memory map. Raises FormatError, whose message completes "cannot read FILE: ".

    External buffers become ordinary data, so the model that is written back needs no other file.
    """
    if not is_tflite(bytes(buffer[:8])):
        raise FormatError("it is not a .tflite model")
    decoder = TableDecoder(buffer)
    root = decoder.root()
    if root["version"] > SCHEMA_VERSION:
        raise UnknownFormat(f"its format version is {root['version']}, and the newest known is {SCHEMA_VERSION}")
    buffers = [_buffer(record, decoder) for record in root.pop("buffers", None) or ()] or [None]
    codes = root.pop("operator_codes", None) or []
    external = ExternalBuffers(root, open_group)
    subgraphs = [_subgraph(record, buffers, external, codes, decoder) for record in root.pop("subgraphs", None) or ()]
    if not subgraphs:
        raise FormatError("it is damaged: it has no subgraph")
    model = Model(
        subgraphs,
        [_signature(record, subgraphs) for record in root.pop("signature_defs", None) or ()],
        [(m["name"] or "", _item(buffers, m["buffer"], "buffer")) for m in root.pop("metadata", None) or ()],
        # No runtime reads this deprecated list, and other tools leave stale indices in it.
        [buffers[index] for index in root.pop("metadata_buffer", ()) if 0 <= index < len(buffers)],
        _trailer(buffer, decoder.end),
        root,
        namespace,
    )
    _attach_control_edges(model)
    return model.link()


def _item(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise FormatError(f"it is damaged: it refers to {what} {index}, but has only {len(items)}")
    return items[index]


def _items(items: Sequence[T], indices: Sequence[int], what: str = "tensor") -> list[T]:
    return [_item(items, index, what) for index in indices]


def _buffer(record: Record, decoder: TableDecoder) -> Data:
    # An offset of 1 is the converter's placeholder for an empty buffer.
    data: Data = decoder.span(record["offset"], record["size"]) if record["offset"] > 1 else record["data"]
    return data if data is not None and len(data) else None


def _subgraph(
    record: Record, buffers: list[Data], external: ExternalBuffers, codes: list[Record], decoder: TableDecoder
) -> Subgraph:
    tensors = [_tensor(tensor, buffers, external) for tensor in record.pop("tensors", ())]
    for tensor in tensors:
        if "quantization" in tensor.rest:
            _attach_quantization(tensor, tensors)
    inputs, outputs = (_items(tensors, record.pop(end, ())) for end in ("inputs", "outputs"))
    operators = [_operator(operator, tensors, codes, decoder) for operator in record.pop("operators", ())]
    return Subgraph(tensors, inputs, outputs, operators, rest=record)


def _tensor(record: Record, buffers: list[Data], external: ExternalBuffers) -> Tensor:
    outside = record.pop("external_buffer", 0)
    # The name and the shape stay in the record as well, which tells the writer an empty one from an absent one.
    tensor = Tensor(
        record.get("name", ""),
        record.get("shape", ()),
        record.get("type", 0),
        external.data(outside) if outside else _item(buffers, record.get("buffer", 0), "buffer"),
        shape_signature=record.get("shape_signature"),
        is_variable=record.get("is_variable", False),
        sparsity=record.get("sparsity"),
        rest=record,
    )
    if len(tensor.shape) > MAX_RANK or abs(tensor.size) > MAX_ELEMENTS:
        raise FormatError(f"tensor '{shown(tensor.name)}' is past the limits of {MAX_RANK} axes and 2^40 elements")
    if tensor.data is not None and tensor.sparsity is None and tensor.type in BITS:
        needed = -(-tensor.size * BITS[tensor.type] // 8)
        if needed > len(tensor.data) or min(tensor.shape, default=0) < 0:
            raise FormatError(
                f"it is damaged: tensor '{shown(tensor.name)}' is {tensor.type_name} {list(tensor.shape)}, but has "
                f"{len(tensor.data):,} bytes"
            )
    return tensor


def _attach_quantization(tensor: Tensor, tensors: list[Tensor]) -> None:
    record = tensor.rest["quantization"]
    scale, zero_point, details = record.get("scale"), record.get("zero_point"), record.get("details")
    if scale is not None and len(scale):
        zero_point = np.zeros(0, np.int64) if zero_point is None else zero_point
        tensor.quantization = Quantization(scale, zero_point, record["quantized_dimension"])
    if details is not None and details.table != "CustomQuantization":
        zero_points = _item(tensors, details["zero_points"], "tensor") if details["zero_points"] >= 0 else None
        tensor.blocks = Blocks(_item(tensors, details["scales"], "tensor"), zero_points, details["block_size"], details)


def _operator(record: Record, tensors: list[Tensor], codes: list[Record], decoder: TableDecoder) -> Operator:
    code = _item(codes, record.get("opcode_index", 0), "operator code")
    custom_options = record.pop("custom_options", None)
    offset, size = record.pop("large_custom_options_offset", 0), record.pop("large_custom_options_size", 0)
    first, second = record.pop("builtin_options", None), record.pop("builtin_options_2", None)
    if first is not None and second is not None:
        raise FormatError("it is damaged: an operator has two tables of options")
    custom_options = decoder.span(offset, size) if offset > 1 else custom_options
    is_compiled = code.get("custom_code") == dispatch.CUSTOM_CODE and custom_options is not None and len(custom_options)
    return Operator(
        max(code.get("deprecated_builtin_code", 0), code.get("builtin_code", 0)),
        [None if index == -1 else _item(tensors, index, "tensor") for index in record.get("inputs", ())],
        _items(tensors, record.get("outputs", ())),
        second if first is None else first,
        code.get("version", 1),
        code.get("custom_code"),
        custom_options,
        _items(tensors, record.get("intermediates", ())),
        record,
        dispatch.read_bytecode(custom_options, decoder) if is_compiled else None,
    )


def _signature(record: Record, subgraphs: list[Subgraph]) -> Signature:
    subgraph = _item(subgraphs, record["subgraph_index"], "subgraph")
    inputs, outputs = (
        [(entry["name"] or "", _item(subgraph.tensors, entry["tensor_index"], "tensor")) for entry in record[end] or ()]
        for end in ("inputs", "outputs")
    )
    return Signature(record["signature_key"] or "", subgraph, inputs, outputs, record)


def _trailer(buffer: Any, start: int) -> bytes:
    if len(buffer) - start > MAX_EXPANDED_BYTES:
        raise FormatError(f"more than {MAX_EXPANDED_BYTES >> 20} MiB follow the model, which is the limit")
    trailer = bytes(buffer[start:])
    moved(trailer, start)  # a damaged ZIP is found now, not after the work
    return trailer if trailer.strip(b"\0") else b""


def _attach_control_edges(model: Model) -> None:
    data = dict(model.metadata).get(control_edges.METADATA_NAME)
    if data is not None:
        for index, pairs in enumerate(control_edges.decode(data.tobytes())):
            graph = _item(model.subgraphs, index, "subgraph")
            graph.control_edges = [
                (_item(graph.operators, first, "operator"), _item(graph.operators, second, "operator"))
                for first, second in pairs
            ]

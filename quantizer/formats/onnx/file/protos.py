"""ONNX's protobuf messages, and the few helpers that reading and building them takes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import helper
from onnx import onnx_ml_pb2 as pb

__all__ = ["pb"]

Type = pb.TensorProto
MICROSOFT = "com.microsoft"
FLOATS = (Type.FLOAT, Type.FLOAT16, Type.BFLOAT16, Type.DOUBLE)
_INTEGERS = [getattr(Type, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)]
DTYPES: dict[int, np.dtype[Any]] = {
    code: helper.tensor_dtype_to_np_dtype(code) for code in (*FLOATS, Type.BOOL, *_INTEGERS) if code != Type.BFLOAT16
}
TYPES = {dtype: code for code, dtype in DTYPES.items()}
BITS = {code: 8 * dtype.itemsize for code, dtype in DTYPES.items()} | {Type.BFLOAT16: 16, Type.INT4: 4, Type.UINT4: 4}

_Kind = pb.AttributeProto
_FIELDS = {_Kind.INT: "i", _Kind.FLOAT: "f", _Kind.STRING: "s", _Kind.INTS: "ints", _Kind.FLOATS: "floats"}


class Damaged(Exception):
    """The file is not a valid model. The message is the cause."""


def attribute(node: pb.NodeProto, name: str, default: Any = None) -> Any:
    """Return an attribute's value, or `default` if it is absent or of another kind than `default`."""
    for found in node.attribute:
        if found.name == name and found.type in _FIELDS:
            value = getattr(found, _FIELDS[found.type])
            value = tuple(value) if found.type in (_Kind.INTS, _Kind.FLOATS) else value
            return value if default is None or type(value) is type(default) else default
    return default


def set_attributes(node: pb.NodeProto, **values: int | float | bytes | Sequence[int]) -> None:
    for name, value in values.items():
        kind = None if isinstance(value, int | float | bytes) else _Kind.INTS  # an empty list would not tell its kind
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))


def subgraphs(node: pb.NodeProto) -> list[pb.GraphProto]:
    return [graph for found in node.attribute for graph in ([found.g] if found.HasField("g") else found.graphs)]


def all_nodes(nodes: Sequence[pb.NodeProto]) -> Iterator[pb.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def opset_of(model: pb.ModelProto) -> int:
    """Return the model's standard opset, or 0 if it uses no standard operator."""
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)

"""ONNX's protobuf messages, and the few helpers that reading and building them takes."""

import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np


def _load_messages() -> Any:
    """The generated module alone: importing its package takes longer than quantizing most models. Protobuf keeps
    one class for each message, so these are the very classes that `onnx` has."""
    package = importlib.util.find_spec("onnx")
    assert package and package.origin
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", Path(package.origin).with_name("onnx_ml_pb2.py"))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _load_messages()

__all__ = ["pb"]

Type = pb.TensorProto
MICROSOFT = "com.microsoft"
FLOATS = (Type.FLOAT, Type.FLOAT16, Type.BFLOAT16, Type.DOUBLE)
DTYPES: dict[int, np.dtype[Any]] = {
    Type.FLOAT: np.dtype("float32"),
    Type.FLOAT16: np.dtype("float16"),
    Type.DOUBLE: np.dtype("float64"),
    Type.BOOL: np.dtype("bool"),
    **{
        getattr(Type, f"{sign}INT{n}"): np.dtype(f"{sign}int{n}".lower()) for sign in ("", "U") for n in (8, 16, 32, 64)
    },
}
TYPES = {dtype: code for code, dtype in DTYPES.items()}
BITS = {code: 8 * dtype.itemsize for code, dtype in DTYPES.items()} | {Type.BFLOAT16: 16, Type.INT4: 4, Type.UINT4: 4}

_Kind = pb.AttributeProto
_FIELDS = {_Kind.INT: "i", _Kind.FLOAT: "f", _Kind.STRING: "s", _Kind.INTS: "ints"}


class Damaged(Exception):
    """The file is not a valid model. The message is the cause."""


def attribute(node: pb.NodeProto, name: str, default: Any = None) -> Any:
    """Its value, or `default` if it is absent or of another kind than `default`."""
    for found in node.attribute:
        if found.name == name and found.type in _FIELDS:
            value = getattr(found, _FIELDS[found.type])
            value = tuple(value) if found.type == _Kind.INTS else value
            return value if default is None or type(value) is type(default) else default
    return default


def set_attributes(node: pb.NodeProto, **values: int | float | bytes | Sequence[int]) -> None:
    for name, value in values.items():
        if isinstance(value, int):
            node.attribute.add(name=name, type=_Kind.INT, i=value)
        elif isinstance(value, float):
            node.attribute.add(name=name, type=_Kind.FLOAT, f=value)
        elif isinstance(value, bytes):
            node.attribute.add(name=name, type=_Kind.STRING, s=value)
        else:
            node.attribute.add(name=name, type=_Kind.INTS, ints=value)


def subgraphs(node: pb.NodeProto) -> list[pb.GraphProto]:
    return [graph for found in node.attribute for graph in ([found.g] if found.HasField("g") else found.graphs)]


def all_nodes(nodes: Sequence[pb.NodeProto]) -> Iterator[pb.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def opset_of(model: pb.ModelProto) -> int:
    """0 for a model that uses no standard operator."""
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)

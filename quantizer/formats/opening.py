"""Opening a model. Its format is told by its content, not its name."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from quantizer.core.errors import ModelError, OptionError
from quantizer.core.layers import CustomOperator
from quantizer.core.ledger import current
from quantizer.core.model import EntryPoint, Model
from quantizer.formats.containers.container import Container
from quantizer.formats.containers.plain import open_plain
from tflite_schema.graph import printable

if TYPE_CHECKING:
    from onnx import ModelProto

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto"

_CONVERT = "convert it with tf.lite.TFLiteConverter first"
_SAVED_MODEL = f"it is a TensorFlow SavedModel; {_CONVERT}"
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the model; run `git lfs pull` to fetch that",
    b"\x89HDF": f"it is a Keras (HDF5) file; {_CONVERT}",
    b"\x08\x01\x12": _SAVED_MODEL,
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"\x80": "it looks like a pickle, such as a PyTorch checkpoint; export it to .tflite or ONNX first",
    b"GGUF": "it is a GGUF file, not a .tflite or ONNX model",
}
#: One for each kind of file. Each gives None for content that is not of its kind.
_OPENERS = (open_plain,)


def open_container(source: ModelSource, custom_operators: Sequence[CustomOperator] = ()) -> Container:
    content: Any = source
    path, name = None, "the model"
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        name = printable(str(path))
        if os.path.exists(path / "saved_model.pb"):  # noqa: PTH110 (unlike Path's, it never raises)
            raise ModelError(f"cannot read {name}: {_SAVED_MODEL}")
        content = current().map_model(path)
    elif isinstance(source, bytes | bytearray | memoryview):
        content = bytes(source)
    elif type(source).__name__ != "ModelProto":
        raise ModelError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    for opener in _OPENERS:
        if container := opener(content, name, path, custom_operators):
            return container
    raise ModelError(f"cannot read {name}: {_what_it_is(content[:4096])}")


def open_model(source: ModelSource, custom_operators: Sequence[CustomOperator] = ()) -> Model:
    (model,) = open_container(source, custom_operators).models
    return model


def _what_it_is(head: bytes) -> str:
    if not head:
        return "it is empty"
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "it is a web page; download the raw file instead"
    if head.startswith(b"PK") and (b"metadata.json" in head or b"config.json" in head):
        return f"it is a Keras file; {_CONVERT}"
    if head.startswith(b"PK") or head[2:].startswith(b"\0\0PK"):
        return "it is a ZIP archive, such as a .keras file, a PyTorch checkpoint or a .task bundle, not a model file"
    if len(head) < 8:
        return f"it is truncated, or not a model: it has only {len(head)} bytes"
    known = (cause for start, cause in _LOOKALIKES.items() if head.startswith(start))
    return next(known, "it is not a .tflite or ONNX model, or its first bytes are damaged")


def entry_point(model: Model, signature: str | None = None) -> EntryPoint:
    entries = {entry.signature: entry for entry in model.entry_points}
    if signature is None:
        return model.entry_points[0]
    if signature not in entries:
        names = ", ".join(printable(name) for name in entries if name) or "none"
        raise OptionError(f"{model.name} has no signature '{printable(signature)}'; it has: {names}")
    return entries[signature]

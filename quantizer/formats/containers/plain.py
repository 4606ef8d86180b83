"""A .tflite or ONNX file: the container of one model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantizer.core.layers import CustomOperator
from quantizer.core.ledger import current
from quantizer.core.model import Model
from quantizer.formats.tflite.model import open_tflite
from tflite_schema.reader import is_tflite


@dataclass(frozen=True)
class Plain:
    models: tuple[Model]

    def save(self, models: Sequence[Model], path: Path) -> None:
        (model,) = models
        model.save(path)


def open_plain(content: Any, name: str, path: Path | None, custom_operators: Sequence[CustomOperator]) -> Plain | None:
    """`content` is bytes, a mapped file or a ModelProto."""
    is_message = hasattr(content, "SerializeToString")
    if not is_message and is_tflite(content[:8]):
        model = open_tflite(content, name, custom_operators)
        for group in model.graph.rest["external_buffer_groups"] or ():  # each names a file of weights
            current().protect((path.parent if path else Path()) / (group["name"] or ""))
        return Plain((model,))
    # An ONNX file opens with its IR version, which has been 3 or more since the format's first release.
    if is_message or (len(content) > 2 and content[0] == 0x08 and 3 <= content[1] < 64):
        from quantizer.formats.onnx.model import open_onnx  # slow to import, and of no use for .tflite

        return Plain((open_onnx(content, name, path, custom_operators),))
    return None

"""A model's metadata, whatever its format."""

import importlib

from quantizer.core.metadata import Metadata, StoredTokenizer
from quantizer.core.model import Model
from quantizer.formats.opening import members_of
from quantizer.formats.tflite.layers import reading

# Imported on first use, since the onnx package is slow to load.
_READERS = {"tflite": "quantizer.formats.tflite.metadata", "onnx": "quantizer.formats.onnx.metadata"}


def read_metadata(model: Model) -> Metadata:
    """Return the model's metadata, which may be empty. Damage is a warning, since runtimes load such a model anyway.

    A bundle has the inputs of all its members. Labels are read from the member itself.
    """
    if parts := [read_metadata(member) for member in members_of(model).values()]:
        inputs = {port: recorded for part in parts for port, recorded in part.inputs.items()}
        return Metadata(inputs, (), tuple(warning for part in parts for warning in part.warnings))
    if model.format not in _READERS:
        return Metadata()
    try:
        metadata: Metadata = importlib.import_module(_READERS[model.format]).read(model)
    except ValueError as error:
        return Metadata(warnings=(f"the metadata of {model.name} is damaged, and was not used: {error}",))
    return metadata


def read_tokenizer(model: Model) -> StoredTokenizer | None:
    """Return the tokenizer that a bundle carries, if any. Raises ModelError if it is damaged or too large."""
    container = getattr(model, "container", None)
    with reading(model.name):
        return container.tokenizer() if container else None

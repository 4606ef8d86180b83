"""A model's metadata, whatever its format."""

import importlib

from quantizer.core.metadata import Metadata
from quantizer.core.model import Model

# Imported on first use, since the onnx package is slow to load.
_READERS = {"tflite": "quantizer.formats.tflite.metadata", "onnx": "quantizer.formats.onnx.metadata"}


def read_metadata(model: Model) -> Metadata:
    """Empty if there is none. Damage is a warning, since runtimes load such a model all the same."""
    if model.format not in _READERS:
        return Metadata()
    try:
        metadata: Metadata = importlib.import_module(_READERS[model.format]).read(model)
    except ValueError as error:
        return Metadata(warnings=(f"the metadata of {model.name} is damaged, and was not used: {error}",))
    return metadata

"""The TFLITE_METADATA flatbuffer, and the label file in the ZIP that follows the model."""

import io
import zipfile

from quantizer.core.metadata import InputMetadata, Metadata, Normalization
from quantizer.formats.flatbuffer import Table
from quantizer.formats.tflite.model import TfliteModel

METADATA_NAME = "TFLITE_METADATA"
_IDENTIFIER = b"M001"

# The slots of the few fields that are read. A union's tag has the slot before its value.
_SUBGRAPHS = 3  # of ModelMetadata
_INPUTS, _OUTPUTS = 2, 3  # of SubGraphMetadata
_CONTENT, _PROCESS_UNITS, _FILES = 3, 4, 6  # of TensorMetadata
_FILE_NAME, _FILE_TYPE = 0, 2  # of AssociatedFile
_MEAN, _STD = 0, 1  # of NormalizationOptions
_SAMPLE_RATE = 0  # of AudioProperties
_TAG, _VALUE = 0, 1  # of Content and of ProcessUnit, which each begin with a union
# Tags and enumerations.
_NORMALIZATION = 1
_IMAGE, _AUDIO = 2, 4
_LABEL_FILES = (2, 3)  # the labels of an axis, and those of a tensor's values


def read(model: TfliteModel) -> Metadata:
    """Return the model's metadata. Raises ValueError for damage."""
    stored = dict(model.graph.metadata).get(METADATA_NAME)
    inputs: list[Table] = []
    outputs: list[Table] = []
    if stored is not None:
        content = stored.tobytes()
        if content[4:8] != _IDENTIFIER:
            raise ValueError(f"{METADATA_NAME} lacks its identifier")
        for main in Table.root(content).tables(_SUBGRAPHS)[:1]:
            inputs, outputs = main.tables(_INPUTS), main.tables(_OUTPUTS)
    ports = model.entry_points[0].inputs
    if inputs and len(inputs) != len(ports):
        raise ValueError(f"it describes {len(inputs)} inputs, but the model has {len(ports)}")
    files = [file for output in outputs for file in output.tables(_FILES)]
    names = [file.text(_FILE_NAME) for file in files if file.number(_FILE_TYPE, "b") in _LABEL_FILES]
    return Metadata(dict(zip(ports, map(_input, inputs), strict=False)), _labels(model.graph.trailer, names))


def _input(tensor: Table) -> InputMetadata:
    content = tensor.table(_CONTENT)
    kind = content.number(_TAG, "B") if content else 0
    if content and kind == _AUDIO and (audio := content.table(_VALUE)):
        return InputMetadata(sample_rate=audio.number(_SAMPLE_RATE, "I") or None)
    for unit in tensor.tables(_PROCESS_UNITS) if kind == _IMAGE else ():
        if unit.number(_TAG, "B") == _NORMALIZATION and (options := unit.table(_VALUE)):
            return InputMetadata(Normalization(options.floats(_MEAN), options.floats(_STD)))
    return InputMetadata()


def _labels(trailer: bytes, named: list[str]) -> tuple[str, ...]:
    """Return the lines of the first label file that the metadata names, or else of one that is called so.

    The ZIP's size and soundness were checked when the model was opened.
    """
    if not zipfile.is_zipfile(io.BytesIO(trailer)):
        return ()
    with zipfile.ZipFile(io.BytesIO(trailer)) as archive:
        packed = archive.namelist()
        likely = [name for name in packed if "label" in name.lower() and name.endswith(".txt")]
        name = next((name for name in named + likely if name in packed), None)
        return tuple(archive.read(name).decode("utf-8-sig", "replace").splitlines()) if name else ()

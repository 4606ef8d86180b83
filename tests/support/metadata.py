"""Small models that carry TFLITE_METADATA and a label file."""

import io
import zipfile

import flatbuffers
import numpy as np

from support.builder import Builder
from tflite_schema.enums import Op
from tflite_schema.writer import to_bytes


def _write(builder, value):
    """A dict from slot to value is a table, in which an int is one byte and a 1-tuple is a uint32."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        items = [_write(builder, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    offsets = {slot: _write(builder, item) for slot, item in value.items() if not isinstance(item, int | tuple)}
    builder.StartObject(12)
    for slot, item in value.items():
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        elif isinstance(item, tuple):
            builder.PrependUint32Slot(slot, item[0], 0)
        else:
            builder.PrependUint8Slot(slot, item, 0)
    return builder.EndObject()


def picture(mean, std):
    return {3: {0: 2, 1: {0: 1}}, 4: [{0: 1, 1: {0: np.float32(mean).reshape(-1), 1: np.float32(std).reshape(-1)}}]}


def audio(rate):
    return {3: {0: 4, 1: {0: (rate,), 1: (1,)}}}


def metadata_bytes(*inputs):
    """The output names a file of notes, and then "classes.txt" as its labels."""
    builder = flatbuffers.Builder()
    output = {6: [{0: "notes.txt", 2: 1}, {0: "classes.txt", 2: 2}]}
    root = {0: "a model", 3: [{2: list(inputs), 3: [output]}], 11: "a field of a later schema"}
    builder.Finish(_write(builder, root), b"M001")
    return bytes(builder.Output())


def classifier(shape=(1, 8, 8, 3), classes=3, metadata=None, labels=None, **port):
    """Class n's score is the input's nth value."""
    builder = Builder()
    x = builder.input(shape, name="x", **port)
    if port:
        x = builder.op(Op.DEQUANTIZE, [x], shape)
    weights = builder.constant(np.eye(classes, x.size, dtype=np.float32))
    model = builder.finish(builder.dense(x, weights, name="scores", bias=False))
    if metadata is not None:
        model.metadata.append(("TFLITE_METADATA", np.frombuffer(metadata, np.uint8)))
    if labels is not None:
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            archive.writestr("notes.txt", "not labels")
            archive.writestr("classes.txt", "\n".join(labels))
        model.trailer = file.getvalue()
    return to_bytes(model)

"""Bundles of small models. Google's litert-lm-builder writes and reads the .litertlm ones, and zipfile the others."""

import io
import re
import tempfile
import zipfile
from pathlib import Path

import litert_lm_builder as lm
from litert_lm_builder import litertlm_header_schema_py_generated as header_schema
from litert_lm_builder.runtime.proto import llm_metadata_pb2

from tflite_schema.reader import read_model
from tflite_schema.tables import Record
from tflite_schema.writer import to_bytes

TFLITE, WEIGHTS = header_schema.AnySectionDataType.TFLiteModel, header_schema.AnySectionDataType.TFLiteWeights


def litertlm(models, weights=None, tokenizer=None, sentencepiece=None, backends=None, **metadata):
    """`models`, `weights` and `backends` are by role, such as "prefill_decode". `tokenizer` is a tokenizer.json."""
    builder, stream = lm.LitertLmFileBuilder(), tempfile.TemporaryFile()  # noqa: SIM115
    with tempfile.TemporaryDirectory() as folder, stream:

        def saved(name, content):
            Path(folder, name).write_bytes(content)
            return str(Path(folder, name))

        builder.add_system_metadata(lm.Metadata("uuid", "0", lm.DType.STRING))
        settings = llm_metadata_pb2.LlmMetadata(**{"max_num_tokens": 64, **metadata})
        builder.add_llm_metadata(saved("metadata.pb", settings.SerializeToString()))
        for role, model in models.items():
            kind = lm.TfLiteModelType(f"tf_lite_{role}")
            builder.add_tflite_model(saved(f"{role}.tflite", model), kind, (backends or {}).get(role))
            if role in (weights or {}):
                builder.add_tflite_weights(saved(f"{role}.weights", weights[role]), kind)
        if tokenizer is not None:
            builder.add_hf_tokenizer(saved("tokenizer.json", tokenizer))
        if sentencepiece is not None:
            builder.add_sentencepiece_tokenizer(saved("tokenizer.model", sentencepiece))
        builder.build(stream)
        stream.seek(0)
        # The builder always writes the time, and seeded tests need the same bytes.
        return re.sub(rb"\d{4}-\d\d-\d\dT[\d:.]+", lambda time: b"0" * len(time[0]), stream.read(), count=1)


def _strings(item, count):
    found = {}
    for pair in map(item, range(count)):
        value = header_schema.StringValue()
        value.Init(pair.Value().Bytes, pair.Value().Pos)
        found[pair.Key()] = value.Value()
    return found


def system_metadata(content):
    system = header_schema.LiteRTLMMetaData.GetRootAs(content, 32).SystemMetadata()
    return _strings(system.Entries, system.EntriesLength())


def sections(content):
    """Each section's type, items and bytes. They must be aligned."""
    listed = header_schema.LiteRTLMMetaData.GetRootAs(content, 32).SectionMetadata()
    objects = [listed.Objects(index) for index in range(listed.ObjectsLength())]
    assert all(each.BeginOffset() % (16 << 10) == 0 for each in objects)
    return [
        (x.DataType(), _strings(x.Items, x.ItemsLength()), content[x.BeginOffset() : x.EndOffset()]) for x in objects
    ]


def models_in(content):
    found = {items.get(b"model_type"): data for kind, items, data in sections(content) if kind == TFLITE}
    return {role.decode().removeprefix("tf_lite_"): data for role, data in found.items()}


def task(files, compression=zipfile.ZIP_STORED, padding=0):
    file = io.BytesIO(bytes(padding))
    file.seek(padding)
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name, (2024, 5, 6, 7, 8, 10)), content, compression)
    return file.getvalue()


def files_in(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def with_external_weights(content, group="weights.bin", packing="unpacked"):
    """The model without its constants of 1 KiB or more, and the bytes that it now refers to."""
    model, weights, buffers = read_model(content), bytearray(), []
    for tensor in model.tensors():
        if tensor.data is not None and len(tensor.data) >= 1024:
            place = {"id": len(buffers) + 1, "offset": len(weights), "length": len(tensor.data)}
            buffers.append(Record("ExternalBuffer", group=0, packing=packing, **place))
            weights += tensor.data.tobytes()
            tensor.data, tensor.rest = None, tensor.rest.replace(external_buffer=place["id"])
    model.rest.update(external_buffer_groups=[Record("ExternalBufferGroup", name=group)], external_buffers=buffers)
    return to_bytes(model), bytes(weights)

"""Small files that claim a great deal."""

import io
import struct
import zipfile

import numpy as np
import pytest

import quantizer
from support.builder import Builder
from support.networks import perceptron
from tflite_schema import decoder, tables
from tflite_schema.encoder import Contents, Encoder
from tflite_schema.enums import Op
from tflite_schema.tables import Record


def encoded(**model):
    return b"".join(map(bytes, Encoder(Contents()).encode(Record("Model", **{"version": 3, **model}))))


def refused(model, cause):
    with pytest.raises(quantizer.ModelError, match=cause):
        quantizer.quantize(model, min_elements=0)


def test_a_tensor_cannot_claim_more_than_its_bytes_or_the_limit():
    for shape, cause in (((4096, 4096), "has 64 bytes"), ((1 << 30, 1 << 30), "2\\^40 elements")):
        b = Builder()
        refused(b.build(b.dense(b.input((1, 4)), b.tensor(shape, data=np.ones(64, np.uint8)), bias=None)), cause)


def test_one_large_vector_cannot_be_pointed_at_many_times():
    operator = Record("Operator", inputs=[0] * 3000)
    graph = Record("SubGraph", tensors=[Record("Tensor")], operators=[operator] * 3000)
    refused(encoded(subgraphs=[graph], operator_codes=[Record("OperatorCode")]), "same contents")


def test_one_table_cannot_be_pointed_at_many_times():
    signature = Record("SignatureDef", inputs=[Record("TensorMap")] * 500)
    refused(encoded(subgraphs=[Record("SubGraph")], signature_defs=[signature] * 500), "same contents")


def test_buffers_cannot_overlap_to_more_than_the_file():
    buffers = [Record("Buffer", offset=2 + index, size=4000) for index in range(200)]
    refused(encoded(subgraphs=[Record("SubGraph")], buffers=buffers), "overlap")


def test_one_buffer_cannot_be_a_weight_in_many_shapes():
    b = Builder()
    data, x = b.random((256, 256)).data, b.input((1, 256))
    refused(b.build(*(b.dense(x, b.tensor((n, 256), data=data), bias=None) for n in range(200, 256))), "so many shapes")


def test_the_number_of_tables_is_limited(monkeypatch):
    monkeypatch.setattr(decoder, "MAX_TABLES", 1000)
    b = Builder()
    refused(b.build(*(b.op(Op.ABS, [b.input((1,))], (1,)) for _ in range(600))), "more than 1,000 tables")


def test_what_an_appended_zip_expands_to_is_limited():
    file = io.BytesIO(perceptron())
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(257 << 20), compresslevel=1)
    refused(file.getvalue(), "expands past 256 MiB")


def test_a_field_newer_than_the_tables_is_refused_by_name(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(tables.TABLES, "SoftmaxOptions", "beta:f32 novelty")
        for cache in (tables.fields, tables.defaults):
            cache.cache_clear()
        b = Builder()
        model = b.build(b.op(Op.SOFTMAX, [b.input((4,))], (4,), "Softmax", beta=1.0, novelty=7))
    for cache in (tables.fields, tables.defaults):
        cache.cache_clear()
    assert struct.pack("<i", 7) in model
    refused(model, "field 1 of its SoftmaxOptions table is newer")

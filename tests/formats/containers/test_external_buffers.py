from pathlib import Path

import pytest

import quantizer
from support import litert
from support.bundles import with_external_weights
from support.networks import perceptron, vectors
from tflite_schema.reader import read_model

MODEL, WEIGHTS = with_external_weights(perceptron())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("in/model.tflite").write_bytes(MODEL)
    Path("in/weights.bin").write_bytes(WEIGHTS)


@pytest.mark.parametrize("options", [{}, {"skip": "second"}, {"skip": "*"}, {"scheme": "int8", "data": vectors(16)}])
def test_the_output_holds_every_weight_itself(options):
    result = quantizer.quantize("in/model.tflite", **options)
    result.save("out.tflite")
    written = Path("out.tflite").read_bytes()
    assert (result.bytes_before, result.bytes_after) == (len(MODEL) + len(WEIGHTS), len(written))
    assert [x.encoding for x in result.plan] == [x.encoding for x in quantizer.quantize(perceptron(), **options).plan]
    assert read_model(written).rest["external_buffers"] is None
    assert litert.agreement(perceptron(), written, [vectors(1)[0]]) > 25


@pytest.mark.parametrize(
    ("options", "weights", "message"),
    [
        ({"group": "other.bin"}, WEIGHTS, r"other\.bin is missing"),
        ({"group": "../outside.bin"}, WEIGHTS, "outside the model's folder"),
        ({"group": ""}, WEIGHTS, "names no file"),
        ({"packing": "tiled"}, WEIGHTS, "unknown packing 'tiled'"),
        ({}, WEIGHTS[:-1], "are truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_weights_that_cannot_be_had_are_named(options, weights, message):
    Path("outside.bin").write_bytes(WEIGHTS)
    Path("in/model.tflite").write_bytes(with_external_weights(perceptron(), **options)[0])
    Path("in/weights.bin").write_bytes(weights)
    with pytest.raises(quantizer.ModelError, match=message):
        quantizer.quantize("in/model.tflite")


def test_bytes_alone_cannot_find_them():
    with pytest.raises(quantizer.ModelError, match="give the model's path"):
        quantizer.quantize(MODEL)

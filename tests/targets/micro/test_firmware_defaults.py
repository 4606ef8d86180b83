"""A file that reaches TFLite Micro is right there, or does not load."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import quantizer
from quantize_model.main import cli
from support import litert
from support.builder import Builder
from support.integer import on_micro, quantize, samples, worst_snr
from support.integer_cases import lstm
from tflite_schema.enums import Op


def uneven_channels():
    b = Builder()
    gains = b.rng.uniform(0.3, 3, (48, 1, 1, 1))
    filters = b.constant((b.rng.standard_normal((48, 3, 3, 8)) * gains / 8).astype(np.float32))
    return b.build(b.conv(b.conv(b.input((1, 8, 8, 8), name="x"), filters, name="first"), 32, size=1))


def table():
    b = Builder()
    return b.build(b.op(Op.EMBEDDING_LOOKUP, [b.input((4,), np.int32), b.random((64, 64))], (4, 64)))


def dense():
    b = Builder()
    return b.build(b.dense(b.input((1, 64)), 64))


WEIGHT_ONLY_FIRST = {"rules": [{"match": "first", "scheme": "weight-only"}]}
FOR_LITERT = {
    "int8 beside weight-only": lambda: (m := uneven_channels(), quantize(m, recipe=WEIGHT_ONLY_FIRST)),
    "weight-only": lambda: (m := uneven_channels(), quantizer.quantize(m, scheme="weight-only")),
    "float16": lambda: (m := uneven_channels(), quantizer.quantize(m, scheme="float16")),
    "hybrid convolutions": lambda: (m := uneven_channels(), quantizer.quantize(m)),
    "hybrid dense": lambda: (m := dense(), quantizer.quantize(m)),
    "hybrid table": lambda: (m := table(), quantizer.quantize(m)),
    "hybrid LSTM": lambda: (m := lstm().model([(2, 7, 10)]), quantizer.quantize(m, min_elements=0)),
}


@pytest.mark.parametrize("case", FOR_LITERT)
def test_micro_refuses_a_file_that_it_would_misread(case):
    model, result = FOR_LITERT[case]()
    assert result.bytes_after < len(model) and worst_snr(model, result) > 25
    with pytest.raises(RuntimeError, match="failed to allocate"):
        on_micro(result.to_bytes(), litert.random_inputs(model))


def test_weights_with_one_scale_stay_open_to_micro():
    result = quantizer.quantize(model := uneven_channels(), scheme="weight-only", granularity="tensor")
    assert worst_snr(model, result, kernel_sets=["micro"]) > 30


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(model := uneven_channels())
    np.save("samples.npy", np.array([each[0] for each in samples(model, 32)]))
    return lambda words: CliRunner().invoke(cli, ["model.tflite", *words.split()], catch_exceptions=False)


def test_a_c_array_is_made_for_micro(command):
    assert "TFLite Micro arena" in command("--data samples.npy --c-array model.c -o implied.tflite").output
    command("--data samples.npy --target micro -o named.tflite")
    assert Path("implied.tflite").read_bytes() == Path("named.tflite").read_bytes()


@pytest.mark.parametrize("words", ["", "--scheme hybrid"])
def test_a_c_array_that_micro_cannot_have_is_refused_with_the_way_out(command, words):
    result = command(f"--c-array model.c {words}")
    assert result.exit_code == 2 and "--target litert" in result.output and not Path("model.c").exists()


@pytest.mark.parametrize("words", ["--target litert", "--recipe recipe.toml"])
def test_a_named_target_holds_for_a_c_array(command, words):
    Path("recipe.toml").write_text('target = "litert"')
    assert command(f"--c-array model.c -o named.tflite {words}").exit_code == 0
    command("-o plain.tflite")
    assert Path("named.tflite").read_bytes() == Path("plain.tflite").read_bytes()

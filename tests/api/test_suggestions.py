"""What `inspect` says to run: each command works as printed, and gives the size that it names."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import quantizer
from quantize_model.main import cli
from quantizer.pipeline.encoding.encoder import WeightEncoder
from support import bundles, onnx_graphs, pictures
from support.builder import Builder
from support.decoders import TinyDecoder
from support.networks import FASHION_MODEL, FASHION_SAMPLES, perceptron
from tflite_schema.enums import Op

TINY = TinyDecoder(prefills=(16,))
VECTORS = np.random.default_rng(0).standard_normal((12, 1, 256), np.float32)


def dense(widths=(256, 256), finish=lambda b, x: x):
    b = Builder()
    x = b.input((1, 256))
    for width in widths:
        x = b.dense(x, width)
    return b.build(finish(b, x))


def attention(b, x):
    scores = b.op(Op.BATCH_MATMUL, [x, x], (1, 1), "BatchMatMul", adj_y=True)
    return b.op(Op.BATCH_MATMUL, [b.op(Op.SOFTMAX, [scores], (1, 1), "Softmax", beta=1.0), x], x.shape, "BatchMatMul")


def trained():
    b = Builder()

    def rounded(x, limit, narrow=False):
        return b.op(Op.FAKE_QUANT, [x], x.shape, "FakeQuant", min=-limit, max=limit, num_bits=8, narrow_range=narrow)

    weights = rounded(b.constant(onnx_graphs.normal(256, 256) / 16), 0.3, True)
    return b.build(rounded(b.dense(rounded(b.input((1, 256)), 4.0), weights), 4.0))


def onnx():
    feeds = {"x": VECTORS[0]}
    nodes = [onnx_graphs.node("MatMul", ["x", "w"], ["y"])]
    return onnx_graphs.model(nodes, feeds, w=onnx_graphs.normal(256, 256)).SerializeToString()


def written(model, **options):
    return quantizer.quantize(model, check=False, **options).to_bytes()


#: By name: the model, its kind, and options that must and must not be suggested.
CASES = {
    "convolutional": (FASHION_MODEL.read_bytes, "convolutional", "gpu micro int8 --min-snr float16", "--max-kl"),
    "float16": (lambda: written(dense(), scheme="float16"), "other", "--min-snr int8", "float16"),
    "onnx": (onnx, "other", "int8 float16", "gpu micro"),
    "transformer": (lambda: dense(finish=attention), "transformer", "block --min-snr", "int8 micro"),
    "decoder": (TINY.tflite, "decoder", "--max-kl block", "SAMPLES int8 --tokenizer"),
    "task": (lambda: bundles.task({"a.tflite": dense(), "b.tflite": dense([128])}), "bundle", "SAMPLES", "--synthetic"),
    "task of pictures": (
        lambda: bundles.task(dict.fromkeys(["a.tflite", "b.tflite"], pictures.network())),
        "bundle",
        "--synthetic",
        "micro",
    ),
    "trained": (trained, "trained", "int8", "SAMPLES"),
    "quantized": (lambda: written(dense()), "quantized", "diff", "--scheme"),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words):
    done = CliRunner().invoke(cli, words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.mark.parametrize("name", CASES)
def test_each_command_runs_as_printed_and_gives_its_size(name):
    make, kind, wanted, unwanted = CASES[name]
    Path("my model").write_bytes(make())
    Path("SAMPLES").mkdir()
    np.save("SAMPLES/a.npy", np.load(FASHION_SAMPLES)["image"][:12] if name == "convolutional" else VECTORS)
    Path("FLOAT").write_bytes(dense())
    if kind == "decoder":
        Path("TEXT.txt").write_text(TINY.text(400))
        Path("tokenizer.json").write_text(TINY.tokenizer())
    text = run("inspect", "my model", "--json", "found.json")
    found = json.loads(Path("found.json").read_text())
    commands = [shlex.split(line) for line in text.splitlines() if line.startswith("  quantize-model ")]
    words = {word for command in commands for word in command}
    assert found["kind"] == kind and words >= set(wanted.split()) and words.isdisjoint(unwanted.split())
    for command, suggestion in zip(commands, found["suggestions"], strict=True):
        run(*command[1:])
        if suggestion["bytes"]:
            ratio = suggestion["bytes"] / Path("my model.quantized").stat().st_size
            assert ratio < 1.05 and (ratio > 0.95 or suggestion["is_lower_bound"]), command


def commands_for(model):
    return " ".join(each["command"] for each in quantizer.inspect(model)["suggestions"])


def test_a_microcontroller_is_suggested_only_where_the_model_fits_and_runs():
    assert "micro" in commands_for(dense())
    assert "micro" not in commands_for(dense([256] * 8))
    assert "micro" not in commands_for(dense(finish=lambda b, x: b.op(Op.POW, [x, x], x.shape)))


def test_a_decoder_with_no_tokenizer_beside_it_is_asked_for_one():
    assert "--tokenizer tokenizer.json" in commands_for(TINY.tflite())


def test_a_bundle_with_a_tokenizer_is_not_asked_for_one():
    commands = commands_for(bundles.litertlm({"prefill_decode": TINY.tflite()}, tokenizer=TINY.tokenizer().encode()))
    assert "--data TEXT.txt --max-kl" in commands and "--tokenizer" not in commands


def test_an_unchecked_language_model_is_to_be_compared_on_text():
    Path("model.litertlm").write_bytes(bundles.litertlm({"prefill_decode": TINY.tflite()}))
    assert run("model.litertlm", "--no-check").splitlines()[-2].endswith("--data TEXT.txt")


def test_a_model_with_nothing_to_gain_gets_no_command():
    Path("model").write_bytes(dense([], lambda b, x: b.op(Op.RELU, [x], x.shape)))
    assert run("inspect", "model").splitlines()[-1].startswith("There is nothing to run")


def test_a_sample_of_very_many_layers_gives_their_size_without_encoding(monkeypatch):
    model = dense(np.random.default_rng(0).integers(8, 96, 1500).tolist())
    real = len(written(model))
    monkeypatch.delattr(WeightEncoder, "encode")
    assert quantizer.inspect(model)["suggestions"][0]["bytes"] == pytest.approx(real, rel=0.04)


@pytest.mark.skipif(os.name != "posix" or not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("name", ["it's $HOME; *.tflite", "-m.tflite", "run", "a\n\x1b[2J'b\\1\u202e.tflite"])
def test_a_shell_reads_the_printed_name_back(name):
    Path(name).write_bytes(perceptron())
    text = run("inspect", "--", name)
    assert text.replace("\n", "").isprintable()
    command = next(line for line in text.splitlines() if line.startswith("  quantize-model "))
    script = f'quantize-model() {{ printf "%s" "$*"; }}\n{command}'
    word = os.fsdecode(subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout)
    assert Path(word).samefile(name) and "Wrote" in run(word, "--no-check")

"""One verdict covers every signature, and never flatters."""

import json
import time

import numpy as np
import pytest
from click.testing import CliRunner

import quantizer
from quantize_model.main import cli
from quantize_model.terminal import Log
from support import onnx_graphs, pictures
from support.builder import Builder
from support.networks import WIDTH, perceptron, snr_on, vectors
from support.onnx_graphs import node, normal
from tflite_schema.enums import Op, TensorType


def test_the_evidence_is_that_of_the_samples():
    model = pictures.network()
    runs = {"measured": {"data": pictures.photographs(16)}, "estimated": {}, "none": {"check": False}}
    for evidence, options in runs.items():
        verdict = json.loads(quantizer.quantize(model, **options).to_json())["verdict"]
        assert (verdict["evidence"], verdict["quality"]) == (evidence, "unknown" if evidence == "none" else "good")
        assert (verdict["unjudged"], verdict["snr_db_lower_bound"] is None) == (
            (["main"], True) if evidence == "none" else ([], False)
        )


def test_noise_is_no_evidence_and_the_last_line_says_so(tmp_path):
    (tmp_path / "m.tflite").write_bytes(perceptron())
    done = CliRunner().invoke(cli, [str(tmp_path / "m.tflite")])
    assert done.exit_code == 0 and "no evidence for 'main'" in done.stdout.splitlines()[-1]
    assert CliRunner().invoke(cli, [str(tmp_path / "m.tflite"), "--strict"]).exit_code == 1


def with_a_ruinous_second_signature():
    """In `second`, large weights on an input that is always zero set each row's scale."""
    b = Builder()
    b.finish(b.dense(b.input((1, WIDTH), name="x"), WIDTH), signature="first")
    other, keep = b.subgraph(), np.float32(np.arange(WIDTH) > 0)
    hidden = other.op(Op.MUL, [other.dense(other.input((1, WIDTH), name="u"), WIDTH), keep], (1, WIDTH), "Mul")
    weights = other.constant(normal(WIDTH, WIDTH) * np.where(keep, 0.1, 1000).astype(np.float32))
    return other.build(other.dense(hidden, weights, name="guilty", bias=False), signature="second")


def test_a_second_signature_is_neither_ruined_nor_passed_over():
    model = with_a_ruinous_second_signature()
    ruined = quantizer.quantize(model, check=False).to_bytes()
    assert quantizer.compare(model, ruined, data=vectors(8), min_snr=30).passed is False
    assert quantizer.compare(model, ruined, data=vectors(8), min_snr=30, signature="first").passed
    for options in ({}, {"data": vectors(16)}):
        written = quantizer.quantize(model, **options).to_bytes()
        assert quantizer.compare(model, written, data=vectors(8), signature="second", engine="litert").snr_db > 30


def test_layers_after_a_top_k_are_judged():
    def routed(b, y):
        best = b.op(Op.ARG_MAX, [y, np.int32(1)], (1,), "ArgMax", dtype=np.int32, output_type=TensorType.INT32)
        gate = b.op(Op.GATHER, [b.constant(np.ones((32, 1), np.float32)), best], (1, 1), "Gather")
        return b.dense(b.op(Op.MUL, [y, gate], y.shape, "Mul"), 64, name="expert")

    model = pictures.network(finish=routed)
    recipe = {"scheme": "unchanged", "rules": [{"match": "expert", "scheme": "hybrid", "bits": 4}]}
    result = quantizer.quantize(model, recipe=recipe)
    assert result.check.snr_db == pytest.approx(snr_on(model, result.to_bytes(), pictures.photographs(16)), abs=3)


def test_a_classifier_that_keeps_its_top_1_is_not_poor_for_its_snr():
    b = Builder()
    weights = normal(32, WIDTH)
    model = b.build(b.dense(b.input((1, WIDTH), name="x"), b.constant(weights), name="logits", bias=False))
    labels = np.arange(64) % 32
    clear = {"x": (weights[labels] + normal(64, WIDTH) / 4)[:, None], "labels": labels}
    options = {"bits": 2, "rounding": "balanced", "rotation": "none"}
    kept, lost = (quantizer.quantize(model, eval_data=data, **options) for data in (clear, vectors(64)))
    assert max(kept.snr_db, lost.snr_db) < 15 and kept.outputs[0].top1_accuracy == 1
    assert (kept.verdict.quality, kept.warnings, lost.verdict.quality) == ("good", (), "poor")


def test_fresh_samples_clear_the_lower_bound_nine_times_in_ten():
    """A softmax's error sits in the few samples that are near a tie."""
    b = Builder()
    logits = b.dense(b.input((1, WIDTH), name="x"), b.random((32, WIDTH), 0.6))
    model = b.build(b.op(Op.SOFTMAX, [logits], logits.shape, "Softmax", beta=1.0))
    results = [quantizer.quantize(model, eval_data=vectors(24, seed), scheme="hybrid") for seed in range(1, 41)]
    true = snr_on(model, results[0].to_bytes(), vectors(2000))
    assert np.mean([each.snr_db > true for each in results]) > 0.3
    assert np.mean([each.verdict.snr_db_lower_bound <= true for each in results]) >= 0.9
    assert np.median([each.verdict.snr_db_lower_bound for each in results]) > true - 6


def test_a_score_that_stays_near_zero_is_allowed_to_read_low():
    def score(b, y):
        logit = b.dense(y, b.random((1, 32), 0.8), bias=b.constant(np.float32([-14])))
        return b.op(Op.LOGISTIC, [logit], (1, 1), name="score")

    result = quantizer.quantize(pictures.network(finish=score), bits=4, rounding="balanced")
    assert any("'score' stays near zero" in note for note in result.notes)
    assert result.verdict.quality == "good" and result.check.snr_db < 20


def test_open_channels_are_read_from_the_first_layer():
    nodes = [node("Conv", ["x", "w"], ["y"], strides=[16, 16])]
    model = onnx_graphs.model(nodes, {"x": normal(1, 3, 32, 32)}, w=normal(16, 3, 16, 16) / 30)
    model.graph.input[0].CopyFrom(onnx_graphs.info("x", ["batch", "channels", "height", "width"]))
    result = quantizer.quantize(model)
    assert result.verdict.evidence == "estimated" and result.check.inputs.startswith("generated pictures")


def test_a_convolution_over_mel_bands_gets_spectrograms():
    model = onnx_graphs.model([node("Conv", ["x", "w"], ["y"])], {"x": normal(1, 80, 300)}, w=normal(16, 80, 3) / 16)
    assert quantizer.quantize(model).check.inputs == "generated spectrograms"


def test_off_a_terminal_one_long_step_still_prints_lines(capsys):
    printed = ""
    with Log(seconds=0.01) as log:
        log("Calibrating", 1, 4)
        while printed.count("Calibrating 25%") < 2:
            time.sleep(0.01)
            printed += capsys.readouterr().err
    assert all(line.startswith("working: ") for line in printed.splitlines()) and "\x1b" not in printed

"""Without samples, a result is checked on generated ones, and repaired if it is poor."""

import json
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import quantizer
from quantize_model.main import cli
from quantizer.runtimes import dry_run
from quantizer.runtimes.onnxruntime import dry_run as onnx_dry_run
from quantizer.search.sensitivity import Noise
from support import onnx_graphs, pictures
from support.builder import Builder
from support.networks import snr_on
from support.onnx_graphs import constant, info, node, normal
from tflite_schema.enums import Op, TensorType

SOUND, FRAGILE = pictures.network(), pictures.network(outlier=1000)
PHOTOS = pictures.photographs(16, seed=1)


@pytest.fixture(scope="module")
def repaired():
    return quantizer.quantize(FRAGILE, threads=1)


def test_a_sound_result_is_checked_and_left_as_it_is():
    result = quantizer.quantize(SOUND)
    assert result.to_bytes() == quantizer.quantize(SOUND, check=False).to_bytes()
    assert result.check.snr_db == pytest.approx(snr_on(SOUND, result.to_bytes(), PHOTOS), abs=3)
    content = json.loads(result.to_json())
    assert (content["snr_db"], content["samples"], content["warnings"]) == (None, 0, [])
    assert content["check"]["samples"] >= 8 and content["check"]["repaired"] is False
    assert content["check"]["inputs"].startswith("generated pictures from 0 to 1 (inferred")


@pytest.mark.parametrize("options", [{"check": False}, {"no_check": True}, {"data": PHOTOS}, {"eval_data": PHOTOS}])
def test_there_is_no_check_when_it_is_declined_or_there_are_samples(options):
    assert quantizer.quantize(SOUND, **options).to_dict()["check"] is None


def test_a_ruined_result_is_repaired_for_few_bytes(repaired):
    plain = quantizer.quantize(FRAGILE, check=False)
    assert snr_on(FRAGILE, plain.to_bytes(), PHOTOS) < 20 < 28 < snr_on(FRAGILE, repaired.to_bytes(), PHOTOS)
    assert repaired.check.repaired and repaired.check.snr_db_before < 20 < 28 < repaired.check.snr_db
    assert repaired.bytes_after < 1.05 * plain.bytes_after and not repaired.warnings


def test_a_repair_whose_first_tries_all_fail_does_not_end_in_a_float_model(monkeypatch):
    """Only float weights repair this one, and its layers' noise is made to look far lower than it is."""
    feeds, gains = {"x": normal(4, 96)}, np.where(np.arange(64), 1, 3000).astype(np.float32)
    nodes = [node("MatMul", [x, w], [y]) for x, w, y in ("xah", "hbz", "zcy")]
    weights = {"a": normal(96, 64) / gains, "b": normal(64, 32) * gains[:, None], "c": normal(32, 2048)}
    model, total = onnx_graphs.model(nodes, feeds, **weights), Noise.total
    monkeypatch.setattr(Noise, "total", lambda *given: 1e-4 * total(*given))
    monkeypatch.setattr("quantizer.search.mixing._DEFAULT_TRIALS", 0)
    result = quantizer.quantize(model, data=normal(64, 4, 96), rounding="nearest")
    assert result.snr_db > 25 and result.bytes_after < 0.35 * result.bytes_before


def test_a_repair_does_not_depend_on_the_threads(repaired):
    assert quantizer.quantize(FRAGILE, threads=3).to_bytes() == repaired.to_bytes()


@pytest.mark.parametrize("name", ["recipe.toml", "recipe.json"])
def test_a_saved_recipe_gives_the_repaired_model_again(repaired, tmp_path, name):
    repaired.save_recipe(tmp_path / name)
    assert "generated_samples" in (tmp_path / name).read_text()
    assert quantizer.quantize(FRAGILE, recipe=tmp_path / name, check=False).to_bytes() == repaired.to_bytes()


def test_a_recipe_is_checked_but_never_repaired(tmp_path):
    plain = quantizer.quantize(FRAGILE, check=False)
    plain.save_recipe(tmp_path / "recipe.json")
    assert "generated" not in (tmp_path / "recipe.json").read_text()
    result = quantizer.quantize(FRAGILE, recipe=tmp_path / "recipe.json")
    assert result.to_bytes() == plain.to_bytes() and "poor on generated pictures" in result.warnings[0]


def test_only_the_guilty_layer_is_raised_when_the_rounding_is_set():
    result = quantizer.quantize(FRAGILE, rounding="nearest")
    assert {layer.rounding for layer in result.plan} <= {"nearest", None}
    assert [layer.name for layer in result.plan if "raised" in layer.reason] == ["fragile"]
    assert snr_on(FRAGILE, result.to_bytes(), PHOTOS) > 28


def test_what_the_user_set_stands_and_a_poor_result_is_a_warning():
    options = {"scheme": "hybrid", "rounding": "nearest"}
    result = quantizer.quantize(FRAGILE, **options)
    assert result.to_bytes() == quantizer.quantize(FRAGILE, check=False, **options).to_bytes()
    assert not result.check.repaired and "poor on generated pictures" in result.warnings[0]
    with pytest.raises(quantizer.BudgetError, match="--strict"):
        quantizer.quantize(FRAGILE, strict=True, **options)


@pytest.mark.parametrize("options", [{"bits": 4}, {"bits": 8}, {"granularity": "tensor"}, {"skip": "y"}], ids=str)
def test_a_repair_keeps_the_width_the_granularity_and_the_skipped_layers(options):
    plain, result = (quantizer.quantize(FRAGILE, check=each, **options) for each in (False, True))
    for before, after in zip(plain.plan, result.plan, strict=True):
        if "skip" not in options or before.name == "y":
            assert str(before.encoding).replace("weight-only", "hybrid") == str(after.encoding).replace(
                "weight-only", "hybrid"
            )


def test_weights_are_not_fitted_to_pictures_whose_range_is_in_doubt():
    b = Builder()
    model = b.build(b.conv(b.conv(b.input((1, 16, 16, 3)), 64, bias=False), 64, size=1, bias=False))
    doubted, told = (quantizer.quantize(model, bits=4, image_range=each) for each in (None, (0, 1)))
    assert "may be" in doubted.check.inputs and {layer.rounding for layer in doubted.plan} == {"balanced"}
    assert "calibrated" in {layer.rounding for layer in told.plan}


def test_weights_that_were_fitted_to_generated_samples_are_never_judged_by_them():
    fitted, plain = (quantizer.quantize(SOUND, bits=4, image_range=(0, 1), rounding=x) for x in (None, "balanced"))
    assert {layer.rounding for layer in fitted.plan} >= {"calibrated"}
    assert fitted.check.snr_db == pytest.approx(plain.check.snr_db, abs=1)
    assert quantizer.compare(SOUND, plain.to_bytes()).verdict.evidence == "estimated"
    assert quantizer.compare(SOUND, fitted.to_bytes()).verdict.evidence == "none"
    with pytest.raises(quantizer.OptionError, match=r"fitted to generated samples.*--data"):
        quantizer.compare(SOUND, fitted.to_bytes(), min_snr=5)
    assert quantizer.compare(SOUND, fitted.to_bytes(), data=PHOTOS, min_snr=5).passed


def test_an_onnx_model_is_repaired_too():
    gains = np.where(np.arange(64), 1, 1000).astype(np.float32)
    nodes = [
        node("MatMul", ["x", "a"], ["h"]),
        node("MatMul", ["h", "b"], ["z"], "fragile"),
        node("MatMul", ["z", "c"], ["y"]),
    ]
    feeds = {"x": normal(4, 96)}
    model = onnx_graphs.model(
        nodes, feeds, a=normal(96, 64) * gains, b=normal(64, 32) / gains[:, None], c=normal(32, 256)
    )
    plain, result = (quantizer.quantize(model, check=each) for each in (False, True))
    assert onnx_graphs.worst_snr(model, plain.to_bytes(), feeds) < 10
    assert onnx_graphs.worst_snr(model, result.to_bytes(), feeds) > 30
    assert [layer.name for layer in result.plan if "raised" in layer.reason] == ["fragile"]


def test_a_decision_is_judged_by_its_scores():
    def decided(b, y):
        return b.op(Op.ARG_MAX, [y, np.int32(1)], y.shape[:1], "ArgMax", dtype=np.int32, output_type=TensorType.INT32)

    assert quantizer.quantize(pictures.network(finish=decided)).check == quantizer.quantize(SOUND).check
    assert quantizer.quantize(pictures.network(outlier=300, finish=decided)).check.repaired


def test_state_is_fed_back_so_that_its_error_can_grow():
    b = Builder()
    x, h = b.input((1, 32), name="x"), b.input((1, 64), name="h_in")
    slow = b.constant(np.linalg.qr(b.rng.standard_normal((64, 64)))[0].astype(np.float32) * 0.998)
    parts = [b.dense(x, b.random((64, 32), 0.005), bias=False), b.dense(h, slow, bias=False)]
    h = b.op(Op.TANH, [b.op(Op.ADD, parts, (1, 64), "Add")], (1, 64), name="h_out")
    found = quantizer.quantize(b.build(b.dense(h, 32), h, signature="main"), scheme="hybrid").check
    assert "in a stream" in found.inputs and found.samples > 100 and found.snr_db < 30  # one step gives 40 dB


def assert_goes_on(model, cause):
    result = quantizer.quantize(model)
    assert result.check is None and result.to_bytes() == quantizer.quantize(model, check=False).to_bytes()
    assert (result.verdict.evidence, result.verdict.quality) == ("none", "unknown")
    assert cause in result.verdict.causes[0]
    with pytest.raises(quantizer.BudgetError, match="--strict needs evidence"):
        quantizer.quantize(model, strict=True)


def test_a_model_without_a_kernel_is_still_quantized():
    assert_goes_on(pictures.network(finish=lambda b, y: b.op("Mystery", [y], y.shape)), "Mystery")


def test_a_model_that_gives_nan_is_still_quantized():
    assert_goes_on(pictures.network(finish=lambda b, y: b.op(Op.SQRT, [y], y.shape)), "NaN")


def test_a_model_whose_input_would_not_fit_in_memory_is_still_quantized():
    b = Builder()
    assert_goes_on(b.build(b.conv(b.input((1, 1 << 17, 1 << 17, 3)), 64)), "more memory than this machine has")


def test_an_endless_loop_is_ended(monkeypatch):
    monkeypatch.setattr(dry_run, "SECONDS", 1)
    b = Builder()
    test, body = b.subgraph(), b.subgraph()
    test.finish(
        test.op(
            Op.LESS,
            [test.op(Op.SUM, [test.input((1, 64)), [0, 1]], (), "Reducer"), np.float32(1e9)],
            (),
            dtype=np.bool_,
        )
    )
    body.finish(body.op(Op.TANH, [body.input((1, 64))], (1, 64)))
    y = b.op(Op.WHILE, [b.dense(b.input((1, 64)), 64)], (1, 64), "While", cond_subgraph_index=1, body_subgraph_index=2)
    assert_goes_on(b.build(y), "over 1 seconds")


def test_an_endless_onnx_loop_is_ended(monkeypatch):
    monkeypatch.setattr(dry_run, "SECONDS", 1)
    model, _ = onnx_graphs.dense()
    ends = [info("i", (), np.int64), info("go", (), np.bool_), info("v", (5, 48))]
    steps = [node("Identity", ["go"], ["again"]), node("Tanh", ["v"], ["next"])]
    body = onnx_graphs.graph(steps, ends, [info("again", (), np.bool_), info("next", (5, 48))])
    model.graph.node.extend([constant("yes", True), node("Loop", ["", "yes", "y"], ["z"], body=body)])
    model.graph.output[0].name = "z"
    assert_goes_on(model, "over 1 seconds")


def stretched_tflite(count):
    """Repeats a layer's output as often as `count` says, which is given that output."""
    b = Builder()
    y = b.dense(b.input((1, 64)), 64)
    shape = b.op(Op.MAXIMUM, [count(b, y), np.int32([1, 64])], (2,), dtype=np.int32)
    return b.build(b.op(Op.BROADCAST_TO, [y, shape], (1, 64), name="stretch", version=2))


def test_values_that_set_a_size_are_not_made_up():
    def duration(b, y):
        total = b.op(Op.SUM, [b.op(Op.EXP, [y], y.shape), [0, 1]], (), "Reducer")
        return b.op(Op.MUL, [b.op(Op.CAST, [total], (), dtype=np.int32), np.int32([1, 0])], (2,), "Mul", dtype=np.int32)

    assert_goes_on(stretched_tflite(duration), "set the size of 'stretch'")
    with pytest.raises(quantizer.DataError, match=r"set the size of 'stretch'.*--data"):
        quantizer.quantize(stretched_tflite(duration), synthetic=True)
    assert quantizer.compare(stretched_tflite(duration), stretched_tflite(duration)).snr_db > 100


def test_a_size_that_follows_a_shape_is_checked():
    model = stretched_tflite(lambda b, y: b.op(Op.SHAPE, [y], (2,), "Shape", dtype=np.int32, out_type=TensorType.INT32))
    assert quantizer.quantize(model).check.snr_db > 30


@pytest.mark.parametrize(("measure", "is_bounded"), [(("Exp", ["h"]), False), (("Less", ["h", "zero"]), True)])
def test_an_onnx_size_may_follow_a_count_but_not_a_magnitude(measure, is_bounded):
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node(*measure, ["each"]),
        node("Cast", ["each"], ["real"], to=1),
        node("ReduceSum", ["real"], ["total"], keepdims=0),
        node("Range", ["zero", "total", "one"], ["steps"], "stretch"),
        node("ReduceMin", ["steps"], ["first"], keepdims=0),
        node("Add", ["h", "first"], ["y"]),
    ]
    weights = {"w": normal(64, 48) / 8, "zero": np.float32(0), "one": np.float32(1)}
    model = onnx_graphs.model(nodes, {"x": normal(5, 64)}, **weights)
    if is_bounded:
        assert quantizer.quantize(model).check.snr_db > 30
    else:
        assert_goes_on(model, "set the size of 'stretch'")


def test_a_crash_of_onnx_runtime_is_survived(monkeypatch):
    monkeypatch.setattr(onnx_dry_run, "_CHILD", "import os; os._exit(139)")
    assert_goes_on(onnx_graphs.dense()[0], "crashed")


def test_onnx_runtime_may_be_missing(monkeypatch):
    model, _ = onnx_graphs.dense()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert_goes_on(model, "pip install")


def test_the_command_and_the_page_label_the_figure(tmp_path):
    (tmp_path / "m.tflite").write_bytes(FRAGILE)
    run = CliRunner().invoke(cli, [str(tmp_path / "m.tflite"), "--html", str(tmp_path / "r.html")])
    (line,) = (line for line in run.stdout.splitlines() if " dB" in line)
    assert line.startswith("Checked on 32 generated pictures from 0 to 1 (inferred") and "repaired from" in line
    assert line in (tmp_path / "r.html").read_text()
    run = CliRunner().invoke(cli, [str(tmp_path / "m.tflite"), "--no-check"])
    assert " dB" not in run.stdout and "Accuracy was not measured" in run.stdout

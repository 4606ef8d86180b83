"""A decoder walked block by block: its statistics, its layers' sensitivities, and what calibrating gains."""

from contextlib import contextmanager

import numpy as np
import pytest

import quantizer
from quantizer.calibration.hessians import gather_hessians
from quantizer.core.encoding import UNCHANGED, Choice
from quantizer.core.progress import silent
from quantizer.formats.opening import open_model
from quantizer.numerics.divergence import divergences
from quantizer.pipeline.job import open_job
from quantizer.pipeline.stages import build
from quantizer.recipe.files import load_recipe
from quantizer.runtimes.engines import Runtime
from quantizer.search import decoder_sensitivity
from quantizer.workloads.decoder.driving import predict
from support import litert
from support.decoders import TinyDecoder, text_samples

TINY = TinyDecoder()
TEXT, FRESH = TINY.write(700), TINY.write(200, seed=1)
FORMS = {
    "tflite": TINY.tflite,
    "own mask": lambda: TINY.tflite(mask=False),
    "embedder": lambda: TINY.tflite(embedder=True),
    "onnx": TINY.onnx,
}


@contextmanager
def job_for(source, **options):
    model = open_model(source)
    samples = text_samples(model, TEXT)[0].spread(4)
    with open_job(model, load_recipe(options or None), samples, Runtime("reference"), silent) as job:
        yield job


def prompts_of(job):
    return [sample.tokens[: job.calibrator.samples.decoder.prompt] for sample in job.calibrator.samples]


@pytest.mark.parametrize("form", FORMS)
def test_a_walk_gives_the_head_what_it_gets_in_the_whole_model(form, monkeypatch):
    monkeypatch.setattr("quantizer.calibration.hessians._LOOKUP_SHARE", 0)
    monkeypatch.setattr("quantizer.calibration.calibrator.gather_hessians", lambda *_: ())
    with job_for(FORMS[form]()) as job:
        weights = list(job.calibrator.operands)
        found = {weight: each.hessian for each in job.calibrator.statistics(weights) for weight in each.corrects_bias}
        logits = np.concatenate([TINY.logits(prompt) for prompt in prompts_of(job)])
    assert found.keys() == set(weights) and len(set(map(id, found.values()))) == 4 * TINY.depth + 1
    hessian, table = next(x for w, x in found.items() if w.channels == TINY.vocabulary), TINY.weights["table"]
    assert hessian.rows == len(logits)
    assert litert.snr(np.cov(logits.T, bias=True), table @ hessian.covariance[0] @ table.T) > 80


def test_running_windows_whole_also_calibrates_weights_that_an_unused_signature_shares():
    with job_for(TINY.tflite()) as job:
        operands = job.calibrator.operands
        found = list(gather_hessians(job.reference, job.calibrator.samples, operands, operands, (), silent))
    assert len(found) == 4 * TINY.depth + 1 and all(each.hessian for each in found)


@pytest.mark.parametrize("form", ["tflite", "embedder", "onnx"])
def test_a_layers_sensitivity_is_the_divergence_with_only_it_quantized(form, monkeypatch):
    monkeypatch.setattr(decoder_sensitivity, "_TOKENS", 10**6)
    monkeypatch.setattr(decoder_sensitivity, "_PREDICTIONS", 10**6)
    with job_for(FORMS[form](), bits=4, rounding="nearest", granularity="block") as job:
        plan, decoder = job.default_choices, job.calibrator.samples.decoder
        build(job, plan)
        noise = decoder_sensitivity.decoder_noise(job, [plan], job.calibrator.samples)
        assert {layer for layer, _ in noise} == {x for x, choice in plan.items() if choice.encoding != UNCHANGED}
        for name in ("0.gate", "1.down", "table"):
            own = [layer for layer in plan if name in layer.weights[0].name]
            alone = build(job, {x: plan[x] if x in own else Choice(UNCHANGED) for x in plan}).model
            with Runtime().load(alone) as executor:
                runs = [(TINY.logits(x), predict(decoder, executor, x, 0)) for x in prompts_of(job)]
            true = np.mean([divergences(*run) for run in runs])
            assert sum(noise[x, plan[x].encoding][0] for x in own) == pytest.approx(true, rel=0.25)


@pytest.mark.parametrize("form", ["tflite", "onnx"])
def test_text_lowers_the_divergence_and_the_result_comes_back_from_its_recipe(form, tmp_path):
    model, options = FORMS[form](), {"bits": 4, "granularity": "block", "eval_data": FRESH}
    plain, calibrated = (quantizer.quantize(model, data=data, **options) for data in (None, TEXT))
    assert {layer.rounding for layer in calibrated.plan} == {"calibrated"}
    assert calibrated.metrics["kl"] < 0.8 * plain.metrics["kl"]
    calibrated.save_recipe(recipe := tmp_path / "plan.toml")
    assert 'statistics = "sequential"' in recipe.read_text()
    assert quantizer.quantize(model, data=TEXT, eval_data=FRESH, recipe=recipe).to_bytes() == calibrated.to_bytes()


def test_without_text_a_narrow_decoder_is_calibrated_on_its_own(tmp_path):
    model, engine = TinyDecoder(depth=1, prefills=(16,)).tflite(), "reference"
    result = quantizer.quantize(model, bits=4, engine=engine)
    assert result.check.repaired and result.check.kl < result.check.kl_before
    assert {layer.encoding.bits for layer in result.plan} == {4}
    result.save_recipe(tmp_path / "plan.toml")
    assert (
        quantizer.quantize(model, recipe=tmp_path / "plan.toml", check=False, engine=engine).to_bytes()
        == result.to_bytes()
    )
    assert not quantizer.quantize(model, bits=4, rounding="balanced", engine=engine).check.repaired

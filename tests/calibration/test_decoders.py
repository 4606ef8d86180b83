"""A decoder swept block by block: its statistics, its layers' sensitivities, and what calibrating gains."""

from contextlib import contextmanager

import numpy as np
import pytest

import quantizer
from quantizer.calibration.hessians import gather_hessians
from quantizer.core.encoding import UNCHANGED, Choice
from quantizer.core.progress import silent
from quantizer.formats.opening import open_model
from quantizer.numerics.divergence import divergences
from quantizer.pipeline.job import calibrated_on, open_job
from quantizer.pipeline.stages import build
from quantizer.recipe.files import load_recipe
from quantizer.runtimes.engines import Runtime
from quantizer.search.block_sensitivity import block_noise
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
    with open_job(model, load_recipe(options or None), Runtime("reference"), (), 0, silent) as job:
        yield calibrated_on(job, samples)


def prompts_of(job):
    return [
        sample.tokens[: job.calibrators[0].samples.workload.decoder.prompt] for sample in job.calibrators[0].samples
    ]


@pytest.mark.parametrize("form", FORMS)
def test_a_sweep_gives_the_head_what_it_gets_in_the_whole_model(form):
    with job_for(FORMS[form]()) as job:
        weights = dict.fromkeys(job.calibrators[0].operands, "covariance")
        found = {
            weight: each.hessian for each in job.calibrators[0].statistics(weights) for weight in each.corrects_bias
        }
        logits = np.concatenate([TINY.logits(prompt) for prompt in prompts_of(job)])
    assert found.keys() == set(weights) and len(set(map(id, found.values()))) == 4 * TINY.depth + 1
    hessian, table = next(x for w, x in found.items() if w.channels == TINY.vocabulary), TINY.weights["table"]
    assert hessian.rows == len(logits)
    # A tied table's diagonal is raised, for the sake of its lookups.
    inputs, apart = np.linalg.lstsq(table, logits.T)[0], ~np.eye(table.shape[1], dtype=bool)
    assert litert.snr(np.cov(inputs, bias=True)[apart], hessian.covariance[0][apart]) > 80


def test_running_windows_whole_also_calibrates_weights_that_an_unused_signature_shares():
    with job_for(TINY.tflite()) as job:
        operands = job.calibrators[0].operands
        found = list(
            gather_hessians(
                job.reference, job.calibrators[0].samples, dict.fromkeys(operands, "covariance"), operands, (), silent
            )
        )
    assert len(found) == 4 * TINY.depth + 1 and all(each.hessian for each in found)


@pytest.mark.parametrize("form", ["tflite", "embedder", "onnx"])
def test_a_layers_sensitivity_is_the_divergence_with_only_it_quantized(form):
    with job_for(FORMS[form](), bits=4, rounding="nearest", granularity="block") as job:
        plan, decoder = job.default_choices, job.calibrators[0].samples.workload.decoder
        build(job, plan)
        wanted = {(x, choice.encoding) for x, choice in plan.items() if choice.encoding != UNCHANGED}
        noise = block_noise(job, [plan], wanted, job.calibrators[0].samples, is_brief=False)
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
    plain = quantizer.quantize(model, rounding="balanced", **options)
    calibrated = quantizer.quantize(model, data=TEXT, **options)
    assert {layer.rounding for layer in calibrated.plan} == {"calibrated"}
    assert calibrated.metrics["kl"] < 0.8 * plain.metrics["kl"]
    calibrated.save_recipe(recipe := tmp_path / "plan.toml")
    assert 'statistics = "sequential"' in recipe.read_text()
    assert quantizer.quantize(model, data=TEXT, eval_data=FRESH, recipe=recipe).to_bytes() == calibrated.to_bytes()


def test_without_text_a_narrow_decoder_is_calibrated_on_its_own(tmp_path):
    model, engine = TinyDecoder(depth=1, prefills=(16,)).tflite(), "reference"
    result = quantizer.quantize(model, bits=4, engine=engine)
    assert result.check.repaired and {(x.encoding.bits, x.rounding) for x in result.plan} == {(4, "calibrated")}
    result.save_recipe(tmp_path / "plan.toml")
    assert (
        quantizer.quantize(model, recipe=tmp_path / "plan.toml", check=False, engine=engine).to_bytes()
        == result.to_bytes()
    )
    assert not quantizer.quantize(model, bits=4, rounding="balanced", engine=engine).check.repaired

"""A section's backend_constraint sets its target. tests/targets/gpu runs what that writes on the accelerator."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantizer
from support import bundles
from support.builder import Builder
from tflite_schema.enums import Op

MAIN = "prefill_decode"
OPTIONS = [{}, {"scheme": "weight-only"}, {"bits": 4}, {"bits": 4, "granularity": "block"}, {"scheme": "float16"}]
SAMPLES = [{"x": x} for x in np.random.default_rng(0).standard_normal((16, 1, 8, 8, 64), np.float32)]


def network():
    """Its depthwise layer is weight-only for a CPU, and its MUL can be folded."""
    b = Builder()
    x = b.conv(b.depthwise(b.input((1, 8, 8, 64), name="x"), size=5), 64)
    x = b.op(Op.MUL, [x, b.random((64,))], x.shape, "Mul")
    return b.build(b.dense(x, 256), signature="main")


MODEL = network()


def bundle(**backends):
    return bundles.litertlm(dict.fromkeys(backends, MODEL), backends=backends)


def models_from(source, **options):
    return bundles.models_in(quantizer.quantize(source, check=False, **options).to_bytes())


@functools.cache
def alone(target, **options):
    return quantizer.quantize(MODEL, check=False, target=target, **options).to_bytes()


TARGETS = {None: "litert", "cpu": "litert", "gpu": "gpu", "cpu,gpu": "gpu", "GPU, CPU": "gpu"}


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from([*TARGETS]), st.sampled_from([*TARGETS]), st.sampled_from(OPTIONS))
def test_each_model_gets_the_forms_of_its_own_backends(first, second, options):
    assert alone("gpu") != alone("litert")
    assert models_from(bundle(prefill_decode=first, embedder=second), **options) == {
        MAIN: alone(TARGETS[first], **options),
        "embedder": alone(TARGETS[second], **options),
    }


@pytest.mark.parametrize(("target", "other", "its_target"), [("litert", "gpu", "gpu"), ("gpu", "cpu", "litert")])
def test_a_target_picks_among_the_backends_that_a_model_allows(target, other, its_target):
    written = models_from(bundle(prefill_decode="cpu,gpu", embedder=other, aux=None), target=target)
    assert written == {MAIN: alone(target), "embedder": alone(its_target), "aux": alone(target)}
    assert len(models_from(bundle(prefill_decode="cpu,gpu,npu"), target=target)[MAIN]) < 0.3 * len(MODEL)


@pytest.mark.parametrize(("target", "backend"), [("litert", "gpu"), ("gpu", "cpu"), ("gpu", "npu")])
def test_a_target_that_the_main_model_rules_out_is_refused(target, backend):
    with pytest.raises(quantizer.OptionError, match=f"--target {target}.*backend_constraint.*'{backend}'"):
        quantizer.quantize(bundle(prefill_decode=backend, embedder=None), target=target)


@pytest.mark.parametrize("options", [{}, {"scheme": "int8", "data": SAMPLES}, {"max_size": 1 << 20}])
@pytest.mark.parametrize("backend", ["npu", "cpu,npu", "gpu_artisan"])
def test_a_model_for_a_backend_with_unknown_kernels_is_kept_or_the_run_refused(backend, options):
    result = quantizer.quantize(bundle(prefill_decode=backend, embedder="cpu"), bits=8, **options)
    assert bundles.models_in(result.to_bytes())[MAIN] == MODEL
    assert any(f"'{MAIN}' was kept" in warning for warning in result.warnings)
    with pytest.raises(quantizer.OptionError, match=f"backend_constraint of '{MAIN}' is '{backend}'"):
        quantizer.quantize(bundle(prefill_decode=backend), **options)
    assert not quantizer.inspect(bundle(prefill_decode=backend))["suggestions"]


def test_a_decoder_for_the_hand_written_engine_is_refused():
    with pytest.raises(quantizer.OptionError, match="gpu_artisan"):
        quantizer.quantize(bundle(artisan_text_decoder=None))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data": SAMPLES, "bits": 4},
        {"data": SAMPLES, "min_snr": 36},
        {"data": SAMPLES, "scheme": "int8"},
        {"max_size": 150_000},
        {"recipe": {"rules": [{"match": "*", "scheme": "weight-only", "bits": 4, "granularity": "block"}]}},
    ],
    ids=["check", "calibration", "accuracy", "integers", "size", "recipe"],
)
def test_every_way_to_a_plan_keeps_to_the_gpu(tmp_path, options):
    source = bundle(prefill_decode="gpu", embedder="cpu")
    result = quantizer.quantize(source, **options)
    encodings = [row.encoding for row in result.plan if row.name.startswith(MAIN) and row.elements]
    assert any(x.has_integer_weights for x in encodings)
    assert not any(x.scheme in ("weight-only", "int16x8") or x.granularity == "block" for x in encodings)
    assert not any(note.startswith(MAIN) and "GPU" in note for note in result.notes)
    result.save_recipe(tmp_path / "recipe.toml")
    again = quantizer.quantize(source, recipe=tmp_path / "recipe.toml", data=options.get("data"), check=False)
    assert [row.encoding for row in again.plan] == [row.encoding for row in result.plan]


def test_inspect_gives_the_sizes_for_the_backend():
    def sizes(**backends):
        return [
            each["bytes"] for each in quantizer.inspect(bundle(**backends))["suggestions"] if each["is_lower_bound"]
        ]

    written = quantizer.quantize(bundle(prefill_decode="gpu"), bits=4, check=False)
    assert sizes(prefill_decode="gpu") == [pytest.approx(written.bytes_after, rel=0.02)]
    assert sizes(prefill_decode="gpu") != sizes(prefill_decode="cpu")

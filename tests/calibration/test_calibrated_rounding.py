import numpy as np
import pytest

import quantizer
from quantizer.calibration import hessians
from quantizer.numerics import hessian
from support import litert, reading
from support.builder import Builder
from support.networks import FASHION_MODEL, FASHION_SAMPLES, WIDTH, perceptron, snr_on, vectors
from tflite_schema.enums import Op

MODEL, FRESH = perceptron(), vectors(300, seed=1)


def snr(**options):
    return snr_on(MODEL, quantizer.quantize(MODEL, bits=4, **options).to_bytes(), FRESH)


def test_calibrating_on_quantized_inputs_beats_the_float_models_statistics():
    model, data = perceptron([f"layer{n}" for n in range(8)]), vectors(1000)
    results = (quantizer.quantize(model, bits=4, data=data, recipe={"statistics": x}) for x in ("float", "sequential"))
    plain, sequential = (snr_on(model, result.to_bytes(), FRESH) for result in results)
    assert sequential > plain + 0.3


def test_balanced_rounding_beats_nearest_on_images():
    b = Builder()
    model = b.build(b.conv(b.input((1, 8, 8, 32)), 32))
    # Like real activations: positive, and alike in neighbouring pixels.
    images = (b.rng.random((10, 1, 1, 1, 32)) + 0.2 * b.rng.random((10, 1, 8, 8, 32))).astype(np.float32)
    nearest, auto = (quantizer.quantize(model, scheme="weight-only", rounding=x) for x in ("nearest", "auto"))
    assert auto.plan[0].rounding == "balanced"
    assert snr_on(model, auto.to_bytes(), images) > snr_on(model, nearest.to_bytes(), images) + 6


def test_a_sequentially_calibrated_model_comes_back_from_its_recipe(tmp_path):
    images = np.load(FASHION_SAMPLES)["image"][:24]
    result = quantizer.quantize(FASHION_MODEL, bits=4, data=images)
    result.save_recipe(tmp_path / "plan.toml")
    assert 'statistics = "sequential"' in (tmp_path / "plan.toml").read_text()
    assert quantizer.quantize(FASHION_MODEL, data=images, recipe=tmp_path / "plan.toml").to_bytes() == result.to_bytes()


def test_samples_improve_a_trained_model():
    images = np.load(FASHION_SAMPLES)["image"].astype(np.float32).reshape(-1, 1, 28, 28, 1)
    without, with_data = (quantizer.quantize(FASHION_MODEL, bits=4, data=x) for x in (None, images[:100]))
    assert with_data.plan[1].rounding == "calibrated"
    before, after = (snr_on(FASHION_MODEL, result.to_bytes(), images[100:]) for result in (without, with_data))
    assert after > before + 2


@pytest.mark.parametrize(
    "data",
    [
        vectors(1),
        vectors(3),
        vectors(16),
        np.zeros((40, WIDTH)),
        np.repeat(vectors(1), 40, 0),
        np.repeat(vectors(3), 20, 0),
    ],
    ids=["one", "three", "sixteen", "zeros", "constant", "rank two"],
)
def test_poor_samples_are_no_worse_than_nearest_rounding(data):
    assert snr(data=data) > snr(rounding="nearest")


@pytest.mark.parametrize("kind", ["dense", "matmul", "conv"])
def test_outlying_input_columns_are_folded_into_the_weights(kind):
    b = Builder()
    x, weights = (
        b.input((1, 1, 1, WIDTH) if kind == "conv" else (1, WIDTH)),
        b.rng.standard_normal((256, WIDTH)).astype(np.float32),
    )
    loudness = np.float32([60, 40, *[1] * (WIDTH - 2)])
    weights /= loudness
    matmul = kind == "matmul" and b.op(Op.BATCH_MATMUL, [x, weights.T], (1, 256), "BatchMatMul")
    conv = kind == "conv" and b.conv(x, b.constant(weights[:, None, None]))
    model = b.build(matmul or conv or b.dense(x, b.constant(weights)))
    samples = b.rng.standard_normal((400, *x.shape)).astype(np.float32)
    data, fresh = samples[:300] * loudness, samples[300:] * loudness
    hybrid = {"rules": [{"match": "*", "scheme": "hybrid"}]}  # by default, such a first layer would be float16
    plain, smoothed = (quantizer.quantize(model, recipe=hybrid, data=each) for each in (None, data))
    assert reading.kinds(smoothed.to_bytes())[0] == "MUL"
    assert snr_on(model, smoothed.to_bytes(), fresh) > snr_on(model, plain.to_bytes(), fresh) + 10
    assert litert.agreement(model, smoothed.to_bytes(), [fresh[0]]) > 35
    (layer,) = smoothed.report.layers
    assert min(layer.weight_snr_db, layer.local_snr_db) > 35
    # Neither even inputs nor float arithmetic have anything to gain.
    for options in (
        {"data": samples, "recipe": hybrid},
        {"data": data, "recipe": [{"match": "*", "scheme": "weight-only"}]},
    ):
        assert "MUL" not in reading.kinds(quantizer.quantize(model, **options).to_bytes())


def test_one_wild_sample_does_not_throw_the_calibration():
    data = vectors(100)
    clean = snr(data=data, eval_data=FRESH[:4])
    data[7] *= 1e6
    assert snr(data=data, eval_data=FRESH[:4]) > clean - 0.5


def test_the_memory_cap_costs_passes_and_not_accuracy(monkeypatch):
    whole = quantizer.quantize(MODEL, data=vectors(60)).to_bytes()
    monkeypatch.setattr(hessians, "MAX_BYTES", 1)
    assert quantizer.quantize(MODEL, data=vectors(60)).to_bytes() == whole


def test_a_layer_too_wide_for_a_covariance_still_gets_its_bias_corrected(monkeypatch):
    monkeypatch.setattr(hessian, "MAX_COLUMNS", WIDTH - 1)
    assert snr(data=vectors(200)) > snr() + 0.5


def test_held_out_samples_do_not_calibrate():
    first, second = (quantizer.quantize(MODEL, data=vectors(60), eval_data=vectors(20, seed)) for seed in (1, 2))
    assert first.to_bytes() == second.to_bytes()
    assert first.snr_db == pytest.approx(snr_on(MODEL, first.to_bytes(), vectors(20, 1)), abs=0.3)
    assert (first.samples, quantizer.quantize(MODEL, data=vectors(60)).samples) == (20, 15)


def test_a_poor_result_is_warned_of():
    result = quantizer.quantize(MODEL, bits=4, rounding="nearest", data=vectors(40))
    assert result.snr_db < 20
    assert "the result is poor" in result.warnings[0]

"""`--synthetic` calibrates, measures and searches on generated samples."""

import numpy as np
import pytest

import quantizer
from quantizer.calibration.widening import widened
from quantizer.formats.opening import open_model
from quantizer.numerics.ranges import Distribution
from support import pictures
from support.builder import Builder
from support.networks import perceptron, snr_on, vectors
from tflite_schema.enums import Op

MODEL, PHOTOS = pictures.network(-1, 1), pictures.photographs(48, -1, 1, seed=1)
SIGNED = {"synthetic": True, "image_range": (-1, 1)}


def test_full_integer_comes_near_what_real_samples_give(tmp_path):
    result = quantizer.quantize(MODEL, scheme="int8", **SIGNED)
    real = quantizer.quantize(MODEL, scheme="int8", data=PHOTOS[16:])
    # An untrained network has no use for the headroom, which costs its last layers a bit.
    assert snr_on(MODEL, result.to_bytes(), PHOTOS[:16]) > snr_on(MODEL, real.to_bytes(), PHOTOS[:16]) - 6
    assert (result.snr_db, result.outputs, result.warnings) == (None, (), ())
    assert result.check.inputs == "generated pictures from -1 to 1 (as given)" and not result.check.repaired
    result.save_recipe(tmp_path / "r.toml")
    assert quantizer.quantize(MODEL, recipe=tmp_path / "r.toml").to_bytes() == result.to_bytes()


def test_a_budget_gets_a_margin_and_holds_on_other_pictures():
    result = quantizer.quantize(MODEL, min_snr=20, **SIGNED)
    assert result.check.snr_db >= 26 and snr_on(MODEL, result.to_bytes(), PHOTOS) >= 20
    assert result.snr_db is None and "generated" in result.to_dict()["curve"]["measure"]
    assert "6 dB of margin" in " ".join(result.notes) and "generated pictures" in result.to_html()


def flattered():
    """A dense layer on pixels. Calibration moves its error into fine detail, which generated pictures lack."""
    b = Builder()
    model = b.build(b.dense(b.op(Op.RESHAPE, [b.input((1, 16, 16, 3)), np.int32([1, 768])], (1, 768)), 64))
    return model, np.random.default_rng(0).uniform(-1, 1, (16, 1, 16, 16, 3)).astype(np.float32)


def test_a_budget_does_not_count_on_what_calibration_gains_on_generated_samples(tmp_path):
    model, grainy = flattered()
    result = quantizer.quantize(model, min_snr=19, **SIGNED)
    assert snr_on(model, result.to_bytes(), grainy) >= 19 and not result.warnings
    result.save_recipe(tmp_path / "r.toml")
    assert quantizer.quantize(model, recipe=tmp_path / "r.toml").to_bytes() == result.to_bytes()
    fitted = quantizer.quantize(model, min_snr=19, rounding="calibrated", **SIGNED)
    assert snr_on(model, fitted.to_bytes(), grainy) >= 19


def test_a_check_leaves_out_what_calibration_gains_on_generated_samples():
    model, grainy = flattered()
    result = quantizer.quantize(model, bits=4, **SIGNED)
    assert result.check.snr_db < snr_on(model, result.to_bytes(), grainy) + 3
    assert quantizer.compare(model, result.to_bytes(), image_range=(-1, 1)).snr_db > result.check.snr_db + 3
    assert any("fitted to generated samples" in note for note in result.notes)


def test_noise_proves_no_budget():
    with pytest.raises(quantizer.OptionError, match=r"cannot prove a budget.*could only be noise; give --data"):
        quantizer.quantize(perceptron(), synthetic=True, min_snr=20)


def test_a_missed_budget_says_what_it_was_measured_on():
    with pytest.raises(quantizer.BudgetError, match="on generated samples and with 6 dB of margin"):
        quantizer.quantize(MODEL, min_snr=60, max_size=6000, **SIGNED)


def test_real_samples_can_measure_what_generated_ones_calibrated():
    result = quantizer.quantize(MODEL, bits=4, eval_data=PHOTOS, **SIGNED)
    assert result.check is None and "calibrated" in {layer.rounding for layer in result.plan}
    assert result.snr_db == pytest.approx(snr_on(MODEL, result.to_bytes(), PHOTOS), abs=0.5)


def test_guesses_that_could_spoil_the_calibration_are_warnings():
    b = Builder()
    unbiased = b.build(b.conv(b.conv(b.input((1, 8, 8, 3)), 48, bias=b.random((48,), 0)), 8))
    assert "give --image-range" in quantizer.quantize(unbiased, synthetic=True).warnings[0]
    noisy = quantizer.quantize(perceptron(), synthetic=True, rounding="calibrated")
    assert "nothing says what values input 'x' takes" in noisy.warnings[0]
    assert quantizer.quantize(perceptron(), synthetic=True).to_bytes() == quantizer.quantize(perceptron()).to_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"synthetic": True, "data": vectors(4)}, "takes the place of --data"),
        ({"recipe": {"generated_samples": 10**9}}, "over the limit"),
        ({"recipe": {"generated_black": 0, "generated_white": 1}}, "generated_samples must be a whole number"),
        ({"recipe": {"generated_samples": 4, "generated_black": 0}}, "as many values"),
        ({"recipe": {"generated_samples": 4, "generated_black": [0, 0], "generated_white": [1, 1]}}, "2 channels"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(quantizer.OptionError, match=message):
        quantizer.quantize(MODEL, **options)


def test_ranges_get_headroom_with_depth_unless_they_are_bounded():
    values = np.random.default_rng(0).standard_normal(1000).astype(np.float32)
    found = {"x": values, "first": values, "last": values.clip(-0.5, 0.5), "y": values}
    roomy = widened({label: Distribution.of(each) for label, each in found.items()}, open_model(MODEL).layers, 1)
    assert [round(float(roomy[label].high / each.max()), 2) for label, each in found.items()] == [1, 1.2, 1, 2]

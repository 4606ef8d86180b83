"""Checks, samples and budgets cover every model of a bundle."""

import numpy as np
import pytest
from PIL import Image

import quantizer
from support import litert, pictures
from support.builder import Builder
from support.bundles import files_in, task
from support.metadata import classifier, metadata_bytes, picture
from support.networks import perceptron, snr_on, vectors
from tflite_schema.enums import TensorType
from tflite_schema.reader import read_model

FRAGILE, PHOTOS = pictures.network(-1, 1, outlier=1000), pictures.photographs(16, -1, 1, seed=1)
BUNDLE = task({"dense.tflite": perceptron(), "fragile.tflite": FRAGILE})


def models(result):
    return list(files_in(result.to_bytes()).values())


def replayed(result, folder, **options):
    result.save_recipe(folder / "recipe.toml")
    return quantizer.quantize(BUNDLE, recipe=folder / "recipe.toml", check=False, **options).to_bytes()


def test_each_model_is_checked_and_repaired_as_it_would_be_alone(tmp_path):
    result, alone = quantizer.quantize(BUNDLE), [quantizer.quantize(each) for each in (perceptron(), FRAGILE)]
    assert models(result) == [each.to_bytes() for each in alone]
    assert [(x.encoding, x.reason) for x in result.plan] == [(x.encoding, x.reason) for y in alone for x in y.plan]
    # This ZIP leaves the float weights unaligned, so NumPy sums their products in another order.
    assert result.check.repaired and result.check.snr_db == pytest.approx(min(each.check.snr_db for each in alone))
    assert [note.partition(": Checked on")[0] for note in result.notes if "Checked" in note] == ["dense", "fragile"]
    assert replayed(result, tmp_path) == result.to_bytes()


def test_a_lone_check_is_told_once():
    result = quantizer.quantize(BUNDLE, skip="fragile/*")
    assert "'dense'" in result.check.inputs and not any("Checked" in note for note in result.notes)


def test_a_model_that_the_samples_do_not_feed_is_still_checked_and_repaired(tmp_path):
    result = quantizer.quantize(BUNDLE, data=vectors(16), min_snr=20)
    assert result.snr_db > 20 and result.check is None
    assert snr_on(FRAGILE, models(result)[1], PHOTOS) > 28
    assert replayed(result, tmp_path, data=vectors(16)) == result.to_bytes()


def test_a_poor_model_that_may_not_be_repaired_is_named():
    (warning,) = quantizer.quantize(BUNDLE, scheme="hybrid", rounding="nearest").warnings
    assert warning.startswith("fragile: the result is poor")


def test_a_model_that_does_not_run_is_quantized_and_named():
    b = Builder()
    odd = b.build(b.op("Unheard", [b.dense(b.input((1, 64)), 64)], (1, 64)))
    source = task({"odd.tflite": odd, "dense.tflite": perceptron()})
    result = quantizer.quantize(source)
    assert all(layer.encoding.scheme == "hybrid" for layer in result.plan)
    assert "Unheard" in dict(zip(result.verdict.unjudged, result.verdict.causes, strict=True))["odd"]
    assert result.verdict.evidence == "none" and result.check.snr_db > 30
    report = quantizer.compare(source, result.to_bytes())
    assert report.snr_db > 30 and "odd" in report.verdict.unjudged


def test_a_comparison_judges_the_models_that_its_samples_do_not_run():
    ruined = task({"dense.tflite": perceptron(), "fragile.tflite": quantizer.quantize(FRAGILE, check=False).to_bytes()})
    report = quantizer.compare(BUNDLE, ruined, data=vectors(2), min_snr=30)
    assert report.passed is False and (report.verdict.evidence, report.verdict.quality) == ("estimated", "poor")
    assert report.notes[0].startswith("'fragile' was given generated pictures")


def test_one_budget_covers_the_whole_file_and_the_samples_of_every_model():
    data = {"dense": vectors(32), "fragile": PHOTOS}
    size = quantizer.quantize(BUNDLE, check=False).bytes_after - 3000
    result = quantizer.quantize(BUNDLE, data=data, max_size=size, min_snr=18)
    assert len(result.to_bytes()) <= size
    assert [output.signature for output in result.outputs] == ["dense/main", "fragile/main"]
    assert snr_on(perceptron(), models(result)[0], vectors(16, 1)) > 17 < snr_on(FRAGILE, models(result)[1], PHOTOS)


def test_synthetic_makes_every_model_full_integer_with_float_ends(tmp_path):
    sound = pictures.network(-1, 1)
    source = task({"other.tflite": pictures.network(-1, 1, outlier=2), "sound.tflite": sound})
    result = quantizer.quantize(source, scheme="int8", synthetic=True, image_range=(-1, 1))
    assert {layer.encoding.scheme for layer in result.plan if layer.name.endswith(("second", "last"))} == {"int8"}
    for model in models(result):
        graph = read_model(model).subgraphs[0]
        assert {tensor.type for tensor in graph.inputs + graph.outputs} == {TensorType.FLOAT32}
    assert snr_on(sound, models(result)[1], PHOTOS) > 20
    assert sum("Checked on" in note for note in result.notes) == 2
    result.save_recipe(tmp_path / "recipe.json")
    assert quantizer.quantize(source, recipe=tmp_path / "recipe.json", check=False).to_bytes() == result.to_bytes()


def test_a_score_that_no_sample_made_positive_can_still_be():
    b = Builder()
    hidden = b.dense(b.input((1, 64)), b.constant(np.eye(64, dtype=np.float32)), bias=False)
    model = b.build(b.dense(hidden, b.constant(np.ones((1, 64), np.float32)), bias=b.constant([-50.0])))
    data = np.random.default_rng(0).uniform(-1, 1, (16, 1, 64)).astype(np.float32)
    (written,) = models(quantizer.quantize(task({"a.tflite": model}), scheme="int8", data=data))
    assert litert.run(written, [np.full((1, 64), 0.9, np.float32)])[0] == pytest.approx(0.9 * 64 - 50, abs=1)


def test_a_synthetic_budget_is_measured_on_every_model():
    options = {"synthetic": True, "min_snr": 25, "bits": 8, "rounding": "nearest"}
    result = quantizer.quantize(task({"sound.tflite": pictures.network(), "fragile.tflite": FRAGILE}), **options)
    assert [note.partition(":")[0] for note in result.notes if "Checked on" in note] == ["sound", "fragile"]
    assert snr_on(FRAGILE, models(result)[1], PHOTOS) > 25
    with pytest.raises(quantizer.OptionError, match="cannot prove a budget for 'dense'"):
        quantizer.quantize(BUNDLE, **options)


def test_each_model_reads_pictures_by_its_own_normalization_and_labels(tmp_path):
    """Class n's score is channel n of the first pixel, and a negative deviation makes the darkest channel win."""
    source = task(
        {
            "a.tflite": classifier(metadata=metadata_bytes(picture(0, 255)), labels=["red", "green", "blue"]),
            "b.tflite": classifier(metadata=metadata_bytes(picture(255, -255)), labels=["cyan", "magenta", "yellow"]),
        }
    )
    colours = {"a/red": (200, 0, 0), "a/blue": (0, 0, 200), "b/yellow": (200, 200, 0), "b/cyan": (0, 200, 200)}
    for folder, colour in colours.items():
        (tmp_path / folder).mkdir(parents=True)
        Image.fromarray(np.full((8, 8, 3), colour, np.uint8)).save(tmp_path / folder / "one.png")
    report = quantizer.compare(source, source, data=[f"a={tmp_path / 'a'}", f"b={tmp_path / 'b'}"])
    assert [output.float_top1_accuracy for output in report.outputs] == [1, 1]

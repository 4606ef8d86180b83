import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import quantizer
from quantizer.formats.metadata import read_metadata
from quantizer.formats.opening import open_model
from support.builder import quantization
from support.metadata import classifier, metadata_bytes, picture
from support.samples import load, paint, stacked

SIGNED = metadata_bytes(picture(127.5, 127.5))
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8)


def test_normalization_and_labels_are_read():
    model = open_model(classifier(metadata=metadata_bytes(picture([0, 51, 102], 51)), labels=["ant", "bee", "cat"]))
    metadata = read_metadata(model)
    assert metadata.of(model.entry_points[0].inputs[0]).normalization.range == (-2, 5)
    assert (metadata.labels, metadata.warnings) == (("ant", "bee", "cat"), ())


@pytest.mark.parametrize("content", [SIGNED[:40], b"text", metadata_bytes(picture(0, 0)), metadata_bytes({}, {})])
def test_damaged_metadata_is_a_warning(content):
    assert "metadata of the model is damaged" in load(PIXELS / 255, classifier(metadata=content)).warnings[0]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, len(SIGNED) - 1), st.integers(0, 255)), max_size=4))
def test_any_bytes_give_a_usable_normalization_or_none(edits):
    content = bytearray(SIGNED)
    for position, byte in edits:
        content[position] = byte
    for found in read_metadata(open_model(classifier(metadata=bytes(content)))).inputs.values():
        assert found.normalization is None or np.isfinite(found.normalization.range).all()


def test_images_follow_the_metadata_unless_options_are_given(tmp_path):
    paint(tmp_path / "a.png", PIXELS[0])
    samples = load(tmp_path, classifier(metadata=SIGNED))
    np.testing.assert_allclose(stacked(samples)[0], PIXELS[:1] / 127.5 - 1, atol=1e-6)
    assert not samples.warnings
    samples = load(tmp_path, classifier(metadata=SIGNED), image_range=(0, 255))
    np.testing.assert_array_equal(stacked(samples)[0], PIXELS[:1])
    assert "metadata says -1 to 1" in samples.warnings[0]


def test_onnx_properties_give_the_range_the_channels_and_the_classes(tmp_path):
    ends = ([helper.make_tensor_value_info(name, 1, (1, 3, 8, 8))] for name in "xy")
    model = helper.make_model(helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "main", *ends))
    names = {0: "person", 1: "potter's wheel"}
    props = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255", "names": str(names)}
    helper.set_model_props(model, props)
    paint(tmp_path / "potter's_wheel/a.png", PIXELS[0])
    (sample,) = load(tmp_path, model)
    np.testing.assert_array_equal(sample.feeds["x"][0], PIXELS[0].transpose(2, 0, 1)[::-1])
    assert sample.label == 1


UNIT_INT8 = {"dtype": np.int8, "quantization": quantization(1 / 255, -128)}


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ({"metadata": SIGNED}, PIXELS, "from 0 to 255, but the model's metadata says -1 to 1; give --image-range -1,1"),
        ({"metadata": SIGNED}, PIXELS / 255, "from 0 to 1, but the model's metadata says -1 to 1"),
        ({"metadata": metadata_bytes(picture(0, 1))}, PIXELS / 255, "metadata says 0 to 255"),
        ({"metadata": metadata_bytes(picture(0, 255))}, PIXELS / 127.5 - 1, "metadata says 0 to 1"),
        (UNIT_INT8, PIXELS, "it is quantized for 0 to 1; give --image-range 0,1"),
        ({}, PIXELS, "uint8 pixels, which were not rescaled"),
        ({}, list(PIXELS), "uint8 pixels, which were not rescaled"),
    ],
)
def test_samples_in_the_wrong_range_are_named(model, data, message):
    (warning,) = load(data, classifier(**model)).warnings
    assert message in warning


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ({"metadata": SIGNED}, PIXELS / 127.5 - 1),
        ({"metadata": SIGNED}, PIXELS / 600 - 1),
        ({"metadata": metadata_bytes(picture(0, 1))}, PIXELS),
        (UNIT_INT8, PIXELS / 240),
        (UNIT_INT8, PIXELS.view(np.int8)),
        ({}, PIXELS.astype(np.float32)),
    ],
)
def test_samples_in_the_right_range_pass(model, data):
    assert not load(data, classifier(**model)).warnings


def test_the_advice_for_uint8_pixels_works():
    samples = load(PIXELS, classifier(metadata=SIGNED), image_range=(-1, 1))
    np.testing.assert_allclose(stacked(samples)[:, 0], PIXELS / 127.5 - 1, atol=1e-6)
    assert not samples.warnings


def test_image_options_that_had_no_effect_are_named():
    (warning,) = load(PIXELS / 255, classifier(), image_fit="crop").warnings
    assert "--image-fit applies to image files only" in warning
    (warning,) = load(PIXELS / 255, classifier(), image_range=(-1, 1)).warnings
    assert "--image-range says -1 to 1; float arrays are not rescaled" in warning


@pytest.mark.parametrize(("mean", "std"), [(127.5, 127.5), (0, 255)])
def test_the_codes_of_a_uint8_picture_are_its_pixels_however_dull_the_samples(mean, std):
    model = classifier(metadata=metadata_bytes(picture(mean, std)))
    dull = (PIXELS / 2 + 64 - mean) / std
    result = quantizer.quantize(model, data=dull, scheme="int8", input_type="uint8")
    scale, zero_point = quantizer.Interpreter(result.to_bytes()).inputs[0].quantization
    np.testing.assert_allclose((np.array([0, 255]) - zero_point) * scale, (np.array([0, 255]) - mean) / std, atol=scale)

"""Pictures get the range that the model's first layer shows, and no full-integer model rests on a guess."""

import numpy as np
import pytest
from PIL import Image

import quantizer
from support import pictures
from support.builder import Builder
from support.integer import worst_snr

PIXELS = np.rint(pictures.photographs(24, 0, 255, seed=1)).astype(np.uint8)


@pytest.fixture
def folder(tmp_path):
    for number, picture in enumerate(PIXELS):
        Image.fromarray(picture[0]).save(tmp_path / f"{number}.png")
    return tmp_path


def real_snr(model, result, low, high):
    return worst_snr(model, result, [[each] for each in pictures.photographs(8, low, high, seed=2)])


def without_biases():
    b = Builder()
    x = b.conv(b.input((1, pictures.SIDE, pictures.SIDE, 3)), 48, bias=b.constant(np.zeros(48, np.float32)))
    return b.build(b.conv(x, 8))


@pytest.mark.parametrize("ends", [(0, 1), (-1, 1), (0, 255)])
def test_a_full_integer_model_from_picture_files_is_right_or_refused(folder, ends):
    model = pictures.network(*ends)
    try:
        result = quantizer.quantize(model, data=folder, target="micro")
    except quantizer.OptionError as error:
        assert "--image-range" in str(error) and "{} to {}".format(*ends) in str(error)
        result = quantizer.quantize(model, data=folder, target="micro", image_range=ends)
    assert real_snr(model, result, *ends) > 28 and not result.warnings


def test_picture_files_are_scaled_as_the_first_layer_shows(folder):
    model = pictures.network(0, 255)
    inferred, given = (quantizer.quantize(model, data=folder, image_range=each) for each in (None, (0, 255)))
    assert "from 0 to 255" in " ".join((*inferred.notes, *inferred.warnings))
    assert inferred.snr_db == pytest.approx(given.snr_db, abs=0.5) and real_snr(model, inferred, 0, 255) > 35


@pytest.mark.parametrize("source", [{"synthetic": True}, {"data": PIXELS}, {}])
def test_a_model_that_shows_no_range_needs_it_for_full_integer(folder, source):
    source = source or {"data": folder}
    with pytest.raises(quantizer.OptionError, match="--image-range"):
        quantizer.quantize(without_biases(), scheme="int8", **source)
    assert any("--image-range" in each for each in quantizer.quantize(without_biases(), **source).warnings)
    result = quantizer.quantize(without_biases(), scheme="int8", image_range=(0, 255), **source)
    assert real_snr(without_biases(), result, 0, 255) > 28


@pytest.mark.parametrize(("taken", "given"), [((0, 255), (0, 1)), ((0, 1), (0, 255)), ((-1, 1), (0, 255))])
def test_arrays_at_the_wrong_scale_are_doubted_until_the_user_vouches_for_them(taken, given):
    model, data = pictures.network(*taken), pictures.photographs(24, *given)
    with pytest.raises(quantizer.OptionError, match=r"first layer fits pixels from .*--image-range"):
        quantizer.quantize(model, data=data, scheme="int8")
    with pytest.raises(quantizer.OptionError, match="float arrays are not rescaled"):
        quantizer.quantize(model, data=data, scheme="int8", image_range=taken)
    assert any("first layer fits" in each for each in quantizer.quantize(model, data=data).warnings)
    vouched = quantizer.quantize(model, data=data, scheme="int8", image_range=given)
    assert not any("--image-range" in each for each in vouched.warnings)


@pytest.mark.parametrize("ends", [(0, 1), (-1, 1), (0, 255)])
def test_arrays_at_the_right_scale_pass(ends):
    assert not quantizer.quantize(pictures.network(*ends), data=pictures.photographs(24, *ends), scheme="int8").warnings


def test_generated_noise_sets_no_ranges():
    b = Builder()
    with pytest.raises(quantizer.OptionError, match=r"nothing says what values .* give --data"):
        quantizer.quantize(b.build(b.dense(b.input((1, 64)), 64)), scheme="int8", synthetic=True)

import io

import numpy as np
import pytest
from PIL import Image

from quantizer.core.errors import DataError, OptionError
from quantizer.core.model import Port
from quantizer.core.runner import Call
from quantizer.data.pictures import largest_picture, thumbnail
from quantizer.data.samples import Sample
from support.samples import samples_for, stacked


def read(folder, shape=(1, 4, 6, 3), dtype="float32", quantization=None, **options):
    port = Port("x", "x", tuple(n or 1 for n in shape), tuple(n is None for n in shape), np.dtype(dtype), quantization)
    return samples_for(folder, [port], **{f"image_{name}": value for name, value in options.items()})


def paint(path, colour=(255, 102, 0), mode="RGB", size=(20, 10)):
    path.parent.mkdir(exist_ok=True)
    Image.new(mode, size, colour).save(path)


@pytest.mark.parametrize(
    ("options", "pixel"),
    [
        ({}, (1, 0.4, 0)),
        ({"range": (-1, 1)}, (1, -0.2, -1)),
        ({"mean": (0.5, 0.4, 0.2), "std": 0.5}, (1, 0, -0.4)),
        ({"range": (0, 255), "mean": 127.5, "std": 127.5}, (1, -0.2, -1)),
        ({"dtype": "uint8"}, (255, 102, 0)),
        ({"dtype": "int8", "quantization": (0.5, -128)}, (127.5, 51, 0)),
        ({"dtype": "int8", "quantization": (0.5, 0), "range": (0, 10)}, (10, 4, 0)),
    ],
)
def test_pixels_are_resized_and_scaled(options, pixel, tmp_path):
    paint(tmp_path / "a.png")
    (sample,) = read(tmp_path, **options)
    np.testing.assert_allclose(sample.feeds["x"], np.broadcast_to(pixel, (1, 4, 6, 3)), atol=1e-6)


def test_an_assumed_range_is_told(tmp_path):
    paint(tmp_path / "a.png")
    assert "--image-range" in read(tmp_path).warnings[0]
    assert not read(tmp_path, range=(0, 1)).warnings


@pytest.mark.parametrize(
    ("shape", "fed"),
    [
        ((None, 3, 5, 7), (1, 3, 5, 7)),
        ((1, None, None, 3), (1, 10, 20, 3)),
        ((1, 5, 7), (1, 5, 7)),
        ((5, 7, 3), (5, 7, 3)),
        ((1, 5, 7, 1), (1, 5, 7, 1)),
        ((1, 5, 7, 4), (1, 5, 7, 4)),
    ],
)
def test_the_layout_follows_the_input(shape, fed, tmp_path):
    paint(tmp_path / "a.png")
    (sample,) = read(tmp_path, shape)
    assert sample.feeds["x"].shape == fed
    if fed[1] == 3:
        np.testing.assert_allclose(sample.feeds["x"][0, :, 2, 2], (1, 0.4, 0), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "mode", "colour"),
    [
        ("a.png", "L", 102),
        ("a.png", "LA", (102, 255)),
        ("a.PNG", "RGBA", (102, 102, 102, 255)),
        ("a.png", "I;16", 102 * 257),
        ("a.gif", "P", (102, 102, 102)),
        ("a.tiff", "CMYK", (0, 0, 0, 153)),
    ],
)
def test_every_mode_gives_the_same_grey(name, mode, colour, tmp_path):
    paint(tmp_path / name, colour, mode)
    (sample,) = read(tmp_path)
    np.testing.assert_allclose(sample.feeds["x"], 0.4, atol=1e-6)


def test_exif_rotation_is_applied(tmp_path):
    upright = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.png", exif=exif)
    (sample,) = read(tmp_path, dtype="uint8")
    np.testing.assert_array_equal(sample.feeds["x"][0], upright)


def test_sub_folders_are_classes_and_strays_are_passed_over(tmp_path):
    for name in ("dog/1.png", "ant/1.png", ".thumbnails/1.png"):
        paint(tmp_path / name)
    (tmp_path / "cat").mkdir()
    (tmp_path / "dog/again").symlink_to(tmp_path)
    for name in ("dog/Thumbs.db", "dog/._1.png", "dog/page.jpg", "labels.txt"):
        (tmp_path / name).write_text("<html>")
    samples = read(tmp_path, range=(0, 1))
    assert [(sample.name, sample.label) for sample in samples] == [("ant/1.png", 0), ("dog/1.png", 2)]
    assert "page.jpg" in samples.warnings[0]


def test_numbered_sub_folders_keep_their_numbers(tmp_path):
    for name in ("10/a.png", "2/a.png"):
        paint(tmp_path / name)
    assert [sample.label for sample in read(tmp_path)] == [2, 10]


def test_a_truncated_image_is_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:500])
    with pytest.raises(DataError, match=r"a\.png"):
        list(read(tmp_path))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shape": (1, 640)}, DataError, "is not one image"),
        ({"range": (255,)}, OptionError, "black and of white"),
        ({"mean": 127.5}, OptionError, "--image-range 0,255"),
        ({"mean": (0.1, 0.2)}, OptionError, "2 values for 3"),
        ({"std": 0}, OptionError, "above zero"),
        ({"fit": "pad"}, OptionError, "one of stretch, crop, letterbox"),
        ({"std": "wide"}, OptionError, "finite numbers"),
    ],
)
def test_what_cannot_work_is_refused(options, error, message, tmp_path):
    paint(tmp_path / "a.png")
    with pytest.raises(error, match=message):
        read(tmp_path, **options)


@pytest.mark.parametrize(
    ("dtype", "white"), [("f4", 1), ("f4", 255), ("i4", 255), ("i4", 65535), ("i4", 2**31 - 1), ("u2", 65535)]
)
def test_deep_tiffs_keep_their_greys_even_when_one_is_dark(dtype, white, tmp_path):
    greys = np.arange(24).reshape(4, 6) * 11
    for name, values in (("a.tif", greys), ("b.tif", greys // 200)):
        Image.fromarray((values / 255 * white + 1e-3 * (dtype != "f4")).astype(dtype)).save(tmp_path / name)
    samples = read(tmp_path, (1, 4, 6, 1), range=(0, 255))
    np.testing.assert_array_equal(stacked(samples)[:, 0, ..., 0], [greys, greys // 200])
    assert not samples.warnings


@pytest.mark.parametrize(("dtype", "low", "high"), [("u2", 0, 4095), ("f4", -1, 1), ("i4", -1000, 3000)])
def test_an_unusual_range_of_greys_is_stretched_and_named(dtype, low, high, tmp_path):
    Image.fromarray(np.linspace(low, high, 24).reshape(4, 6).astype(dtype)).save(tmp_path / "a.tif")
    samples = read(tmp_path, (1, 4, 6, 1), range=(0, 1))
    np.testing.assert_allclose(stacked(samples).ravel(), np.linspace(0, 1, 24), atol=0.003)
    assert f"from {low} to {high}" in samples.warnings[0]


def test_files_of_a_kind_that_is_not_read_are_named(tmp_path):
    for name in ("a.HEIC", "b.heic", "README", "boxes.json"):
        (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(DataError, match=r"2 file\(s\) of other kinds \(\.heic\)"):
        read(tmp_path)
    paint(tmp_path / "c.png")
    (warning,) = read(tmp_path, range=(0, 1)).warnings
    assert "passed over 2 file(s) of other kinds (.heic)" in warning


@pytest.mark.parametrize(
    ("fit", "rows"),
    [("crop", [[100] * 4] * 4), ("letterbox", [[0] * 4, [100] * 4, [100] * 4, [0] * 4])],
)
def test_crop_and_letterbox_keep_proportions(fit, rows, tmp_path):
    wide = np.full((40, 80), 100, np.uint8)
    if fit == "crop":
        wide[:, :10] = wide[:, -10:] = 255
    Image.fromarray(wide).save(tmp_path / "a.png")
    found = stacked(read(tmp_path, (1, 4, 4, 1), fit=fit, range=(-1, 254)))
    np.testing.assert_allclose(found.reshape(4, 4), np.array(rows) - 1, atol=1e-4)


def test_means_are_in_the_order_of_the_channels(tmp_path):
    paint(tmp_path / "a.png")
    found = stacked(read(tmp_path, (1, 3, 5, 7), channels="bgr", range=(0, 255), mean=(1, 2, 3)))
    np.testing.assert_array_equal(found[0, 0, :, 0, 0], (-1, 100, 252))


def test_a_thumbnail_shows_a_picture_of_any_layout_and_range():
    picture = np.zeros((1, 3, 200, 400), np.float32) - 1
    picture[:, 0] = 1
    shown = Image.open(io.BytesIO(thumbnail(largest_picture(Sample((Call(None, {"x": picture}),), None, "")))))
    assert (shown.size, shown.getpixel((5, 5))) == ((128, 64), (255, 0, 0))
    for shape in ((1, 640), (1, 16, 768), ()):
        assert largest_picture(Sample((Call(None, {"x": np.zeros(shape)}),), None, "")) is None

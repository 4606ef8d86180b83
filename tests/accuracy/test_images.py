import numpy as np
import pytest
from PIL import Image

from quantizer.core.errors import DataError, OptionError
from quantizer.core.model import Port
from support.samples import samples_for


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
        ({"std": "wide"}, OptionError, "finite numbers"),
    ],
)
def test_what_cannot_work_is_refused(options, error, message, tmp_path):
    paint(tmp_path / "a.png")
    with pytest.raises(error, match=message):
        read(tmp_path, **options)

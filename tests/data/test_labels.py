import numpy as np
import pytest

from quantizer.core.errors import DataError
from support.metadata import classifier, metadata_bytes
from support.samples import load, paint

SHAPE = (1, 4, 4, 1)
X = np.random.default_rng(0).random((6, *SHAPE), np.float32)
ANIMALS = ["zebra", "sea lion", "Émeu"]


def read(folder, pictures, classes=3, model=None, **options):
    """`pictures` has the class that the model sees in each folder's picture."""
    for name, number in pictures.items():
        paint(folder / name / "a.png", np.eye(16, dtype=np.uint8)[number].reshape(4, 4) * 255)
    samples = load(folder, model or classifier(SHAPE, classes), image_range=(0, 1), **options)
    return {sample.name.removesuffix("/a.png"): sample.label for sample in samples}, samples.warnings


def test_train_and_val_hold_the_classes(tmp_path):
    pictures = {"train/ant": 0, "train/bee": 1, "train/cat": 2, "Val/bee": 1, "test2017/cat": 2}
    assert read(tmp_path, pictures) == (pictures, ())


def test_train_and_val_are_no_classes_themselves(tmp_path):
    assert read(tmp_path, {"train": 0, "val": 1}) == ({"train": None, "val": None}, ())


def test_splits_beside_other_folders_are_named(tmp_path):
    labels, (warning,) = read(tmp_path, {"train/ant": 0, "extra": 1})
    assert set(labels.values()) == {None}
    assert "train/ beside other folders" in warning


def test_trains_may_be_a_class(tmp_path):
    pictures = {"bus": 0, "car": 1, "train": 2}
    assert read(tmp_path, pictures) == (pictures, ())


@pytest.mark.parametrize("prefix", ["class", ""])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("order", [list, sorted])
def test_the_float_model_settles_the_order_of_numbered_classes(prefix, first, order, tmp_path):
    pictures = {name: n for n, name in enumerate(order(f"{prefix}{first + n}" for n in range(12)))}
    assert read(tmp_path, pictures, 12) == (pictures, ())


def test_an_order_that_the_model_does_not_settle_is_named(tmp_path):
    labels, (warning,) = read(tmp_path, {f"class{n}": 0 for n in range(12)}, 12)
    assert labels["class10"] == 2
    assert "puts class10 before class2" in warning


@pytest.mark.parametrize(
    "text",
    [
        "zebra\nsea lion\nÉmeu",
        "\ufeffZebra \r\nsea-lion\r\nE\u0301meu\r\n\r\n",
        "# classes\n\nzebra\n\n'sea lion'\n\némeu\n",
        "0 zebra\n1 sea lion\n2 Émeu",
        "3: Émeu\n2: sea lion\n1: zebra",
        "n02391049 zebra\nn02077923 eared seal, sea lion\nn01519873 Émeu, emu",
    ],
)
def test_folders_are_matched_to_a_label_file_by_name(text, tmp_path):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    pictures = {"sea_lion": 1, "Émeu": 2}
    assert read(tmp_path, pictures, labels=tmp_path / "labels.txt") == (pictures, ())


def test_a_blank_line_may_hold_a_class(tmp_path):
    assert read(tmp_path, {"ant": 0, "bee": 2}, labels=["ant", "", "bee"]) == ({"ant": 0, "bee": 2}, ())


def test_the_models_own_label_file_is_the_default(tmp_path):
    model = classifier(SHAPE, metadata=metadata_bytes(), labels=ANIMALS)
    assert read(tmp_path, {"zebra": 0, "sea lion": 1}, model=model) == ({"zebra": 0, "sea lion": 1}, ())
    labels, (warning,) = read(tmp_path, {"yak": 2}, model=model)
    assert set(labels.values()) == {None}
    assert "'yak' is not in the model's label file" in warning


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"zebra\nant\nbee", "'zebras' is not in .*did you mean 'zebra'"),
        (b"zebras\nant\nzebras", "stands for classes 0 and 2"),
        (b"zebras\nant", "2 line.*scores 3 classes.*background"),
        (b"name\nzebras\nant\nbee", "4 line.*from 'name'.*scores 3 classes"),
        ("zebras\nant\nbee".encode("utf-16"), "not UTF-8"),
        (b"\n", "no class names"),
    ],
)
def test_a_label_file_that_does_not_fit_is_refused(content, message, tmp_path):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read(tmp_path, {"zebras": 0}, labels=tmp_path / "labels.txt")


@pytest.mark.parametrize("name", ["label", "y", "Y", "y_test", "targets", "class_ids"])
@pytest.mark.parametrize("form", ["dict", "iterable", "folder"])
def test_labels_are_found_under_their_usual_names(name, form, tmp_path):
    data = {"pictures": X, name: np.arange(6) % 3}
    for key, array in data.items():
        np.save(tmp_path / key, array)
    forms = {"dict": data, "folder": tmp_path, "iterable": [{"x": x, name: n % 3} for n, x in enumerate(X)]}
    assert [sample.label for sample in load(forms[form], classifier(SHAPE))] == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("data", [{"x": X, "y": np.arange(6) / 2}, [{"x": x, "y": n / 2} for n, x in enumerate(X)]])
def test_what_only_sounds_like_labels_is_named(data):
    samples = load(data, classifier(SHAPE))
    assert {sample.label for sample in samples} == {None}
    assert "'y' in data was not used as labels" in samples.warnings[0]


def test_an_array_may_hold_class_names():
    samples = load({"x": X[:2], "labels": ["Émeu", "zebra"]}, classifier(SHAPE), labels=ANIMALS)
    assert [sample.label for sample in samples] == [2, 0]

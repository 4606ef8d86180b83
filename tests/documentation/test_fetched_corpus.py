"""Fetching a corpus, from wheels made up here, and reading the part that came."""

import gzip
import importlib
import io
import sys

import numpy as np
import pytest
from PIL import Image

from benchmarks import corpus
from benchmarks.scorers.arrays import samples
from support.networks import perceptron


def read(requirement, name):
    """Each picture has one grey of its own, and the text's wheel is out of reach."""
    if name.endswith(".tflite"):
        return perceptron()
    if name.endswith(".csv.gz"):
        return gzip.compress("".join(f"{f'{digit},' * 784}{digit}\n" for digit in range(10)).encode())
    if name.endswith(".cor"):
        raise OSError("no network")
    Image.new("L", (40, 30), sum(name.encode()) % 256).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "FOLDER", tmp_path)
    # It is a script of its own, beside that module.
    monkeypatch.setitem(sys.modules, "corpus", corpus)
    fetching = importlib.import_module("benchmarks.fetch_corpus")
    monkeypatch.setattr(fetching, "SCORED", 5)
    return lambda: fetching.fetch(tmp_path, read)


def test_what_was_fetched_is_marked_and_what_was_not_is_named(fetch, capsys):
    assert not fetch()
    assert "data/sentences.npz: FAILED: no network" in capsys.readouterr().out
    assert corpus.is_stand_in("data/photos.zip") and corpus.file("real/iris_landmark.tflite").exists()
    with pytest.raises(corpus.Absent, match=r"data/sentences\.npz"):
        corpus.file("data/sentences.npz")


def test_the_scorers_read_it_and_score_no_picture_that_calibrated(fetch):
    fetch()
    (first, labels), (rest, _) = (samples("imagenet", split) for split in ("calibration", "evaluation"))
    assert labels is None and first["image"].shape == (128, 1, 224, 224, 3)
    assert set(first["image"][:, 0, 0, 0, 0]).isdisjoint(rest["image"][:, 0, 0, 0, 0])
    digits, labels = samples("mnist", "calibration")
    assert np.rint(255 * digits["fixed_input"][:, 0, 0, 0]).tolist() == labels.tolist() != sorted(labels)


def test_real_data_is_kept_and_not_called_a_stand_in(fetch, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "photos.zip").write_text("mine")
    fetch()
    assert (tmp_path / "data" / "photos.zip").read_text() == "mine"
    assert not corpus.is_stand_in("data/photos.zip")

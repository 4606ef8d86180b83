"""Fetching a corpus, from wheels made up here, and benchmarks' rows on the part that came."""

import gzip
import importlib
import io
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.networks import perceptron

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Imports one of the benchmarks' scripts, with an empty corpus."""
    monkeypatch.setenv("QUANTIZE_MODEL_CORPUS", str(tmp_path))
    monkeypatch.syspath_prepend(BENCHMARKS)
    yield importlib.import_module
    for path in BENCHMARKS.glob("*.py"):
        sys.modules.pop(path.stem, None)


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
def fetch(script, tmp_path, monkeypatch):
    fetching = script("fetch_corpus")
    monkeypatch.setattr(fetching, "SCORED", 5)
    return lambda: fetching.fetch(tmp_path, read)


def test_rows_are_run_labelled_or_skipped_by_what_was_fetched(script, fetch, capsys):
    assert not fetch()
    assert "data/sentences.npz: FAILED: no network" in capsys.readouterr().out
    rows = script("corpus").rows(["iris_landmark", "vww", "minilm", "wide"], lambda name: [len(name), "dB"])
    script("harness").print_table(("model", "a", "b"), rows)
    assert capsys.readouterr().out.splitlines()[3:] == [
        "| iris_landmark (stand-in data) | 13 | dB |",
        "| vww | skipped: the corpus has no real/vww.tflite | |",
        "| minilm | skipped: the corpus has no data/sentences.npz | |",
        "| wide | 4 | dB |",
    ]


def test_the_yardstick_reads_it_and_scores_no_picture_that_calibrated(script, fetch):
    fetch()
    yardstick = script("yardstick")
    (first, labels), (rest, _) = (yardstick.samples("resnet18", split) for split in ("calibration", "evaluation"))
    assert labels is None and first["image"].shape == (128, 1, 224, 224, 3)
    assert set(first["image"][:, 0, 0, 0, 0]).isdisjoint(rest["image"][:, 0, 0, 0, 0])
    digits, labels = yardstick.samples("mnist_lstm", "calibration")
    assert np.rint(255 * digits["fixed_input"][:, 0, 0, 0]).tolist() == labels.tolist() != sorted(labels)
    assert yardstick.INPUTS.keys() == script("corpus").DATA.keys()


def test_real_data_is_kept_and_not_called_a_stand_in(script, fetch, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "photos.zip").write_text("mine")
    fetch()
    assert (tmp_path / "data" / "photos.zip").read_text() == "mine"
    assert script("corpus").title("resnet18") == "resnet18"


def test_the_peer_is_not_credited_with_a_recipe_that_left_the_model_in_float(script):
    plain, better, untouched = ({"size_ratio": x, "snr_db": y} for x, y in [(0.16, 2), (0.17, 5), (0.99, 50)])
    assert script("accuracy").most_accurate([plain, better, untouched]) is better
    assert script("accuracy").most_accurate([]) is None

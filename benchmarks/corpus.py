"""Which of the corpus's files a benchmark's row needs, which are there, and which are stand-ins. See docs/corpus.md."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

FOLDER = Path(os.environ.get("QUANTIZE_MODEL_CORPUS") or "corpus")
#: By file, what fetch_corpus.py put in the place of data that it cannot get.
STAND_INS = "stand-ins.json"
MEDIAPIPE = (
    "face_detection_short_range",
    "face_landmark",
    "hand_landmark_lite",
    "iris_landmark",
    "palm_detection_lite",
    "pose_detection",
    "selfie_segmentation",
)
#: The models of real/. The benchmarks build all others themselves.
PUBLISHED = (*MEDIAPIPE, "anomaly", "mnist_lstm", "resnet8", "vww")
DATA = {
    **dict.fromkeys((*MEDIAPIPE, "vww", "resnet18"), "data/photos.zip"),
    **dict.fromkeys(("efficientnet_b0", "mobilenetv3_large", "mobilenetv3_small"), "data/photos.zip"),
    "anomaly": "data/toycar_spectrogram.npy",
    "minilm": "data/sentences.npz",
    "mnist_lstm": "data/mnist.npz",
    "resnet8": "data/cifar10.npz",
}


def file(name: str) -> Path:
    """For a benchmark that cannot go on without it."""
    if not (FOLDER / name).exists():
        sys.exit(f"QUANTIZE_MODEL_CORPUS names no folder that has {name}; see docs/corpus.md")
    return FOLDER / name


def is_stand_in(name: str) -> bool:
    """Whether that model's data is."""
    record = FOLDER / STAND_INS
    return record.exists() and DATA.get(name) in json.loads(record.read_text())


def skipped(name: str, with_data: bool = True) -> str:
    """Why that model's row cannot be run; empty if it can."""
    files = [f"real/{name}.tflite"] * (name in PUBLISHED) + ([DATA[name]] if with_data and name in DATA else [])
    absent = [file for file in files if not (FOLDER / file).exists()]
    return f"skipped: the corpus has no {' or '.join(absent)}" if absent else ""


def title(name: str) -> str:
    return f"{name} (stand-in data)" if is_stand_in(name) else name


def rows(
    names: Iterable[str], cells: Callable[[str], Iterable[object]], with_data: bool = True
) -> Iterator[list[object]]:
    """For each model, its name and its cells, or why it was skipped."""
    for name in names:
        if why := skipped(name, with_data):
            yield [name, why]
        else:
            yield [title(name) if with_data else name, *cells(name)]

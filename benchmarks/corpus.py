"""The corpus's files, and which of them are stand-ins. See docs/corpus.md."""

import json
import os
from pathlib import Path

FOLDER = Path(os.environ.get("QUANTIZE_MODEL_CORPUS") or "corpus").resolve()
#: By file, what fetch_corpus.py put in the place of data that it cannot get.
STAND_INS = "stand-ins.json"
MEDIAPIPE = (
    "iris_landmark",
    "face_detection_short_range",
    "face_landmark",
    "hand_landmark_lite",
    "palm_detection_lite",
    "selfie_segmentation",
    "pose_detection",
)


class Absent(Exception):
    """The corpus lacks a file that a job needs."""


def file(name: str) -> Path:
    if not (FOLDER / name).exists():
        raise Absent(f"QUANTIZE_MODEL_CORPUS names no folder that has {name}; see docs/corpus.md")
    return FOLDER / name


def is_stand_in(name: str) -> bool:
    record = FOLDER / STAND_INS
    return record.exists() and name in json.loads(record.read_text())

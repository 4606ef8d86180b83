"""Score a landmarker's .task file in MediaPipe, on all the photos: what it finds again, and how far the points move."""

import sys
import zipfile
from pathlib import Path

import mediapipe
import numpy as np
from mediapipe.tasks.python import BaseOptions, vision
from PIL import Image

from benchmarks import corpus
from benchmarks.scorers.figures import Array, report


def landmarks(bundle: str, kind: str) -> dict[str, Array]:
    """Return the points for each photo in which something is found."""
    options, found = getattr(vision, f"{kind.title()}LandmarkerOptions")(BaseOptions(bundle)), {}
    landmarker = getattr(vision, f"{kind.title()}Landmarker")
    with landmarker.create_from_options(options) as task, zipfile.ZipFile(corpus.file("data/photos.zip")) as photos:
        for name in photos.namelist():
            pixels = np.array(Image.open(photos.open(name)).convert("RGB"))
            result = task.detect(mediapipe.Image(mediapipe.ImageFormat.SRGB, pixels))
            for points in getattr(result, f"{kind}_landmarks")[:1]:
                found[name] = np.array([(point.x, point.y) for point in points])
    return found


def score(float_path: str, quantized_path: str) -> dict[str, float]:
    kind = Path(float_path).name.partition("_")[0]
    before, after = landmarks(float_path, kind), landmarks(quantized_path, kind)
    shifts = [
        np.linalg.norm(after[name] - before[name], axis=1).mean() / np.linalg.norm(np.ptp(before[name], axis=0))
        for name in before.keys() & after.keys()
    ]
    counts = {"found": len(before), "found_again": len(shifts), "newly_found": len(after.keys() - before)}
    return {**counts, "moved": float(np.median(shifts or [1]))}


if __name__ == "__main__":
    report(score(*sys.argv[1:3]))

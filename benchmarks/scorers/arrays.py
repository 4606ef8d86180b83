"""The samples of the models that take arrays: `arrays.py DATA OUT.npz` writes those that calibrate.

The first 128 items of a data set calibrate, and the rest are scored. Each sample has its input's whole shape.
"""

import sys
import zipfile
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image

from benchmarks import corpus
from benchmarks.scorers.figures import Array

CALIBRATION = 128
_CLIPS = 8
#: An array for each input, and the labels if there are any.
Items = tuple[dict[str, Array], Array | None]


def photos(name: str, side: int, low: float = 0, high: float = 1, is_labelled: bool = False) -> Items:
    with zipfile.ZipFile(corpus.file("data/photos.zip")) as archive:
        files = sorted(archive.namelist())
        pixels = np.stack([Image.open(archive.open(file)).resize((side, side), Image.BILINEAR) for file in files])
    has_labels = is_labelled and not corpus.is_stand_in("data/photos.zip")
    labels = np.array([int(file[4:-4]) for file in files]) if has_labels else None
    return {name: pixels.astype(np.float32) * np.float32((high - low) / 255) + np.float32(low)}, labels


def imagenet(channels_first: bool) -> Items:
    arrays, labels = photos("image", 224, high=255, is_labelled=True)
    return {"image": np.moveaxis(arrays["image"], -1, 1).copy()} if channels_first else arrays, labels


def images(file: str, name: str, gain: float) -> Items:
    stored = np.load(corpus.file(file))
    return {name: stored["images"].astype(np.float32) * np.float32(gain)}, stored["labels"]


def sentences(for_onnx: bool) -> Items:
    ids = np.load(corpus.file("data/sentences.npz"))["input_ids"].astype(np.int64 if for_onnx else np.int32)
    types = {"token_type_ids": 0 * ids} if for_onnx else {}
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(ids.dtype), **types}, None


def spectrogram() -> Items:
    frames = np.load(corpus.file("data/toycar_spectrogram.npy"))
    return {"input_1": np.stack([frames[at : at + 5].ravel() for at in range(len(frames) - 4)])}, None


def mels(split: str) -> Items:
    import soundfile
    from transformers import WhisperFeatureExtractor

    with zipfile.ZipFile(corpus.file("data/speech.zip")) as archive:
        files = sorted(name for name in archive.namelist() if name.startswith(split) and name.endswith(".flac"))
        sounds = [soundfile.read(archive.open(file))[0] for file in files[:_CLIPS]]
    return dict(WhisperFeatureExtractor()(sounds, sampling_rate=16000, return_tensors="np")), None


_SETS: dict[str, Callable[[], Items]] = {
    "anomaly": spectrogram,
    "cifar10": partial(images, "data/cifar10.npz", "input_1", 1),
    "face_detection_short_range": partial(photos, "input", 128, -1),
    "face_landmark": partial(photos, "input_1", 192),
    "hand_landmark_lite": partial(photos, "input_1", 224),
    "imagenet": partial(imagenet, channels_first=False),
    "imagenet-onnx": partial(imagenet, channels_first=True),
    "iris_landmark": partial(photos, "input_1", 64),
    "mnist": partial(images, "data/mnist.npz", "fixed_input", 1 / 255),
    "palm_detection_lite": partial(photos, "input_1", 192),
    "pose_detection": partial(photos, "input_1", 224, -1),
    "selfie_segmentation": partial(photos, "input_1", 256),
    "sentences": partial(sentences, for_onnx=False),
    "sentences-onnx": partial(sentences, for_onnx=True),
    "vww": partial(photos, "input_1", 96),
}


def samples(data: str, split: str) -> Items:
    """Return the items of a data set that are for "calibration" or for "evaluation"."""
    if data == "mels":
        (arrays, labels), part = mels(split), slice(None)
    else:
        arrays, labels = _SETS[data]()
        part = slice(CALIBRATION) if split == "calibration" else slice(CALIBRATION, None)
    return {name: values[part, None] for name, values in arrays.items()}, None if labels is None else labels[part]


if __name__ == "__main__":
    np.savez(sys.argv[2], **samples(sys.argv[1], "calibration")[0])

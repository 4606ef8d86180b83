"""Each data set as a user would have it: a part that calibrates, and another that only the scorers read."""

import zipfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import corpus
from benchmarks.workshop import Workshop

_PHOTOS, _REVIEWS = 128, 256  # that calibrate
#: The corpus's file behind each set, where that is not the photos.
_SOURCES = {
    "anomaly": "data/toycar_spectrogram.npy",
    "cifar10": "data/cifar10.npz",
    "mels": "data/speech.zip",
    "mnist": "data/mnist.npz",
    "reviews": "data/sst2.csv",
    "sentences": "data/sentences.npz",
    "speech": "data/speech.zip",
}


class Samples(NamedTuple):
    calibration: Path
    evaluation: Path | str  # for a set of arrays, its name
    is_stand_in: bool = False


def samples_of(shop: Workshop, data: str) -> Samples:
    if data == "text":
        return Samples(*(shop.built(f"{part}.txt", "language_model") for part in ("calibration", "evaluation")))
    name = _SOURCES.get(data.removesuffix("-onnx"), "data/photos.zip")
    source, is_stand_in = corpus.file(name), corpus.is_stand_in(name)
    folder = shop.folder / "samples" / (f"{data}.stand-in" if is_stand_in else data)
    suffix = {"speech": "", "photos": "", "reviews": ".csv"}.get(data, ".npz")
    calibration, evaluation = folder / f"calibration{suffix}", folder / f"evaluation{suffix}"
    if not calibration.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if data == "reviews":
            header, *rows = source.read_bytes().splitlines(keepends=True)
            evaluation.write_bytes(b"".join([header, *rows[_REVIEWS:]]))
            calibration.write_bytes(b"".join([header, *rows[:_REVIEWS]]))
        elif suffix:
            shop.run(shop.module("scorers", "scorers.arrays", data, calibration))
        else:
            with zipfile.ZipFile(source) as archive:
                for at, member in enumerate(sorted(archive.namelist())):
                    archive.extract(member, folder if data == "speech" else calibration if at < _PHOTOS else evaluation)
    return Samples(calibration, data if suffix == ".npz" else evaluation, is_stand_in)

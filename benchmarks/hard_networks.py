"""Full-integer accuracy of the mobile classifiers in both formats, on the stock runtimes.

uv run python benchmarks/hard_networks.py WORK_DIR [NAME...]
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import corpus
import numpy as np
import onnx_score
import yardstick
from harness import HERE, print_table

import quantizer

FORMATS = ("tflite", "onnx")
MOBILE = ("mobilenetv3_small", "mobilenetv3_large", "efficientnet_b0")
#: By label, what is given beside `--scheme int8 --data`.
ROWS = {name: (name, {}) for name in MOBILE} | {"mobilenetv3_small, `--min-snr 15`": (MOBILE[0], {"min_snr": 15})}


def photos(name: str, split: str, suffix: str) -> tuple[np.ndarray, np.ndarray]:
    arrays, labels = yardstick.samples(name, split)
    return np.ascontiguousarray(np.moveaxis(arrays["image"], -1, 2)) if suffix == "onnx" else arrays["image"], labels


def logits(model: Path, images: np.ndarray) -> np.ndarray:
    if model.suffix == ".tflite":
        return yardstick.run(model, {"image": images})[0][:, 0]
    session = onnx_score.load(model)
    return np.concatenate([session.run(None, {"image": image})[0] for image in images]).astype(np.float64)


def cells(folder: Path, name: str, options: dict[str, float]) -> Iterator[str]:
    for suffix in FORMATS:
        model = folder / f"{name}.{suffix}"
        if not model.exists():
            subprocess.run(["uv", "run", "--script", HERE / "build_mobile_models.py", folder, name], check=True)
        out = folder / f"{name}.{'budget' if options else 'int8'}.{suffix}"
        quantizer.quantize(model, scheme="int8", data=photos(name, "calibration", suffix)[0], **options).save(out)
        images, labels = photos(name, "evaluation", suffix)
        expected, actual = logits(model, images), logits(out, images)
        before, after = (
            "no labels" if labels is None else f"{np.mean(x.argmax(1) == labels):.1%}" for x in (expected, actual)
        )
        yield from [before] * (suffix == FORMATS[0])
        yield f"{out.stat().st_size / model.stat().st_size:.3f}, {yardstick.snr(expected, actual):.1f} dB, {after}"


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(MOBILE):
        sys.exit(__doc__)
    chosen = {label: row for label, row in ROWS.items() if row[0] in (sys.argv[2:] or MOBILE)}
    corpus.file("data/photos.zip")
    mark = " (stand-in data)" * corpus.is_stand_in(MOBILE[0])
    rows = ([label + mark, *cells(Path(sys.argv[1]), *row)] for label, row in chosen.items())
    print_table(("model", "float", ".tflite", "ONNX"), rows)

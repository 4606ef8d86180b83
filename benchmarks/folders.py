"""Hugging Face exports, each quantized whole and scored on stock ONNX Runtime.

uv run python benchmarks/folders.py WORK_DIR
"""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import corpus
from harness import HERE, Workshop, print_table, run_tables, timed

BLOCKS = "--bits 4 --granularity block"
JOBS = {
    "whisper-tiny": ["", "--data SPEECH --max-drop 1", "--data SPEECH --max-kl 0.03", f"--data SPEECH {BLOCKS}"],
    "t5-small": [""],
    "sst2": ["", "--data REVIEWS --max-drop 2"],
    "sst2-fused": [""],
    "dinov2-small": ["", "--data PHOTOS", "--data PHOTOS --scheme int8"],
    "smollm2": ["", f"--data TEXT {BLOCKS}"],
}
FIGURES = ["megabytes", "size_ratio", "time_ratio", "kl", "kl_last_64", "wer", "snr_db", "top1"]


def samples(folder: Path) -> dict[str, Path]:
    """Return what calibrates, by its placeholder. The scorer reads the other clips, rows and photos."""
    zipfile.ZipFile(corpus.file("data/speech.zip")).extractall(folder / "speech")
    photos = zipfile.ZipFile(corpus.file("data/photos.zip"))
    (folder / "photos").mkdir(exist_ok=True)
    for name in sorted(photos.namelist())[:128]:
        (folder / "photos" / Path(name).name).write_bytes(photos.read(name))
    rows = corpus.file("data/sst2.csv").read_text().splitlines(keepends=True)
    (folder / "reviews.csv").write_text("".join(rows[:257]))
    if not (folder / "calibration.txt").exists():
        subprocess.run(["uv", "run", "--script", HERE / "build_language_model.py", folder], check=True)
    places = {"SPEECH": "speech/calibration", "PHOTOS": "photos", "REVIEWS": "reviews.csv", "TEXT": "calibration.txt"}
    return {name: folder / place for name, place in places.items()}


def folders(shop: Workshop) -> None:
    given, out, exports = samples(shop.folder), shop.folder / "out", shop.folder / "exports"
    scored_on = {"whisper-tiny": [shop.folder / "speech/evaluation"], "smollm2": [shop.folder / "evaluation.txt"]}

    def row(name: str, options: str) -> tuple[object, ...]:
        if not (exports / name).exists():
            subprocess.run(
                ["uv", "run", "--script", HERE / "build_hub_models.py", exports, name.removesuffix("-fused")],
                check=True,
            )
        shutil.rmtree(out, ignore_errors=True)
        cost = timed(
            [shop.ours / "quantize-model", exports / name, "-o", out, *(given.get(x, x) for x in options.split())]
        )
        command = ["uv", "run", "--script", HERE / "score_hub_model.py", exports / name, out, *scored_on.get(name, ())]
        score = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        return name, f"`{options}`", *(score.get(figure, "") for figure in FIGURES), cost

    print_table(["model", "options", *FIGURES, "to quantize"], (row(x, y) for x, own in JOBS.items() for y in own))


if __name__ == "__main__":
    run_tables(__doc__, folders)

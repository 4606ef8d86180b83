"""Time on stock LiteRT over the float model's, with one thread.

uv run python benchmarks/latency.py WORK_DIR
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import corpus
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from harness import Workshop, print_table

MODELS = """anomaly resnet8 vww iris_landmark face_detection_short_range face_landmark hand_landmark_lite
    palm_detection_lite selfie_segmentation resnet18""".split()  # noqa: SIM905
COLUMNS = ("--scheme int8 --data", "--scheme hybrid", "--bits 4")
SECONDS, FEWEST_TURNS = 4, 9


def loaded(path: Path) -> Interpreter:
    interpreter = Interpreter(model_path=str(path), num_threads=1)
    interpreter.allocate_tensors()
    for port in interpreter.get_input_details():
        interpreter.set_tensor(port["index"], np.random.default_rng(0).random(port["shape"], np.float32))
    return interpreter


def seconds(interpreter: Interpreter) -> float:
    interpreter.invoke()  # fills the caches that the other models emptied
    start = time.thread_time()
    interpreter.invoke()
    return time.thread_time() - start


def ratios(paths: Sequence[Path]) -> list[float]:
    """Each model's time over the first's. They take turns, so that a busy spell slows them all."""
    interpreters, turns, end = list(map(loaded, paths)), list[list[float]](), time.monotonic() + SECONDS
    while len(turns) < FEWEST_TURNS or time.monotonic() < end:
        turns.append(list(map(seconds, interpreters)))
    return [statistics.median(turn[index] / turn[0] for turn in turns) for index in range(1, len(paths))]


def cells(shop: Workshop, name: str) -> Iterator[str]:
    model, paths = shop.model(name), [shop.folder / f"timed{index}.tflite" for index in range(len(COLUMNS))]
    for options, path in zip(COLUMNS, paths, strict=True):
        last = shop.samples(name) if options.endswith("--data") else "--no-check"
        command = [shop.ours / "quantize-model", model, "-o", path, *options.split(), last]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    yield from (f"{ratio:.2f}" for ratio in ratios([model, *paths]))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    workshop = Workshop(Path(sys.argv[1]))
    print_table(("model", *(f"`{options}`" for options in COLUMNS)), corpus.rows(MODELS, partial(cells, workshop)))

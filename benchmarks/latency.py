"""Time on stock LiteRT over the float model's, with one thread.

uv run python benchmarks/latency.py WORK_DIR [schemes] [budget]
"""

import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import corpus
import numpy as np
from accuracy import cell, score
from ai_edge_litert.interpreter import Interpreter
from harness import Workshop, print_table, run_tables

MODELS = """anomaly resnet8 vww iris_landmark face_detection_short_range face_landmark hand_landmark_lite
    palm_detection_lite selfie_segmentation resnet18""".split()  # noqa: SIM905
COLUMNS = ("--scheme int8 --data", "--scheme hybrid", "--bits 4")
BUDGET = "--min-snr 25 --max-latency 1.1"
BUDGET_MODELS = ("vww", "face_landmark", "hand_landmark_lite", "palm_detection_lite")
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


def schemes(shop: Workshop) -> None:
    print_table(("model", *(f"`{options}`" for options in COLUMNS)), corpus.rows(MODELS, partial(cells, shop)))


def budget(shop: Workshop) -> None:
    def row(name: str) -> tuple[str, ...]:
        model, options = shop.model(name), [*BUDGET.split(), "--data", shop.samples(name)]
        found = score(shop, name, [shop.ours / "quantize-model", model, "-o", shop.out, *options])
        return cell(found), f"{ratios([model, shop.out])[0]:.2f}" if found else ""

    print_table(("model", f"`{BUDGET}`", "time"), corpus.rows(BUDGET_MODELS, row))


if __name__ == "__main__":
    run_tables(__doc__, schemes, budget)

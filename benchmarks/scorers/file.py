"""Score a .tflite or ONNX file that takes arrays: its worst output's SNR, its top-1 accuracy and its time."""

import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.scorers.arrays import samples
from benchmarks.scorers.figures import Array, report, top1, worst_snr_db
from benchmarks.scorers.runtimes import Run, each_sample, load

_SECONDS, _FEWEST_TURNS = 0.5, 5


def float_outputs(run: Run, given: Sequence[Mapping[str, Array]], cache: Path) -> list[Sequence[Array]]:
    if not cache.exists():
        np.savez(cache, *zip(*map(run, given), strict=True))
    return list(zip(*np.load(cache).values(), strict=True))


def time_ratio(original: Run, quantized: Run, sample: Mapping[str, Array]) -> float:
    """Return the median of their ratios. They take turns, so that a busy spell slows both."""

    def seconds(run: Run) -> float:
        run(sample)  # fills the caches that the other model emptied
        start = time.thread_time()
        run(sample)
        return time.thread_time() - start

    ratios, end = list[float](), time.monotonic() + _SECONDS
    while len(ratios) < _FEWEST_TURNS or time.monotonic() < end:
        ratios.append(seconds(quantized) / seconds(original))
    return statistics.median(ratios)


def score(float_path: Path, quantized_path: Path, data: str) -> dict[str, float]:
    (arrays, labels), original, quantized = samples(data, "evaluation"), load(float_path), load(quantized_path)
    given = each_sample(arrays)
    expected = float_outputs(original, given, Path(f"{float_path.name}.outputs.npz"))
    actual = list(map(quantized, given))
    figures = {"snr_db": worst_snr_db(expected, actual), "time_ratio": time_ratio(original, quantized, given[0])}
    if labels is not None:
        figures |= {"float_top1": top1((x[0] for x in expected), labels), "top1": top1((x[0] for x in actual), labels)}
    return figures


if __name__ == "__main__":
    report(score(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]))

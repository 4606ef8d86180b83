"""Accuracy and latency of quantized ONNX models on stock ONNX Runtime, as JSON. It shares no code with the product.

python benchmarks/onnx_score.py SAMPLES_DIR FLOAT QUANTIZED...
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

ROUNDS = 15
FRAME, HOP = 1024, 256


def load(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def spectrogram(sound):
    frames = np.lib.stride_tricks.sliding_window_view(sound.reshape(-1), FRAME)[::HOP]
    return np.abs(np.fft.rfft(frames * np.hanning(FRAME)))


def aligned_error(first, second):
    """The least squared error between two spectrograms under dynamic time warping."""
    distances = (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T
    least = np.cumsum(distances[0])
    for row in distances[1:]:
        sums = np.cumsum(row)
        entered = np.minimum(least, np.append(np.inf, least[:-1])) + row
        least = sums + np.minimum.accumulate(entered - sums)
    return least[-1]


def snr(expected, actual, is_speech):
    """A voice that holds one sound a frame longer shifts all the rest, so speech is compared as aligned spectra."""
    if is_speech:
        expected, actual = (list(map(spectrogram, side)) for side in (expected, actual))
    errors = map(aligned_error if is_speech else lambda a, b: ((a - b) ** 2).sum(), expected, actual)
    return float(10 * np.log10(sum((each**2).sum() for each in expected) / sum(errors)))


def main(folder, *models):
    samples = [{key: x[0] for key, x in np.load(path).items()} for path in sorted(Path(folder).iterdir())]
    sessions = list(map(load, models))
    outputs = [[session.run(None, feeds)[0].astype(np.float64) for feeds in samples] for session in sessions]
    seconds = [[] for _ in sessions]
    for _ in range(ROUNDS):  # in turns, so that a busy moment slows them all
        for session, times in zip(sessions, seconds, strict=True):
            start = time.perf_counter()
            session.run(None, samples[0])
            times.append(time.perf_counter() - start)
    scores = [
        {
            "size": Path(model).stat().st_size / Path(models[0]).stat().st_size,
            "snr": snr(outputs[0], actual, "scales" in samples[0]),
            "latency": statistics.median(np.divide(times, seconds[0])),
        }
        for model, actual, times in zip(models[1:], outputs[1:], seconds[1:], strict=True)
    ]
    print(json.dumps(scores))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The values that a model's activations take on the calibration samples."""

from collections import defaultdict
from collections.abc import Collection
from functools import partial

import numpy as np

from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Executor
from quantizer.data.samples import Samples
from quantizer.numerics import Array
from quantizer.numerics.ranges import Distribution, HistogramObserver

#: Ranges have long settled by this many samples. Of more, this many are taken from all over.
MAX_RANGE_SAMPLES = 2048
_FEWEST_TO_JUDGE = 4
_OUTLIER_SHARE = 20  # at most one sample in this many is an outlier
_OUTLIER_FACTOR = 3


def collect_distributions(
    executor: Executor, samples: Samples, labels: Collection[str], progress: Progress = silent
) -> dict[str, Distribution]:
    """By label. A tensor that no sample reaches, as in a branch never taken, has no entry.

    Outlier samples are left out, and named in each distribution's `ignored`.
    """
    samples = samples.spread(MAX_RANGE_SAMPLES)
    observers, peaks = _observe(executor, samples, labels, progress, "Calibrating ranges")
    # A sample that stands out in a few tensors only is a rare event that the model is there to find, and counts.
    is_outlier = (2 * _stands_out(peaks).sum(0) > len(observers)) | _has_outlying_input(samples)
    ignored: tuple[str, ...] = ()
    if 0 < 2 * is_outlier.sum() <= len(samples):
        ignored = tuple(sample.name for sample in samples.select(np.flatnonzero(is_outlier).tolist()))
        samples = samples.select(np.flatnonzero(~is_outlier).tolist())
        observers, _ = _observe(executor, samples, labels, progress, "Calibrating without outliers")
    return {label: observer.distribution(len(samples), ignored) for label, observer in observers.items()}


def without_outliers(samples: Samples) -> Samples:
    """Without those whose inputs stand far above the rest, which would swamp any sum of squares. Runs no model."""
    if samples.workload.is_serial or samples.workload.logits:
        return samples
    kept = np.flatnonzero(~_has_outlying_input(samples))
    return samples if 2 * len(kept) < len(samples) else samples.select(kept.tolist())


def _observe(
    executor: Executor, samples: Samples, labels: Collection[str], progress: Progress, task: str
) -> tuple[dict[str, HistogramObserver], Array]:
    """An observer for each tensor that was computed, and the peaks as (tensors, samples)."""
    observers: dict[str, HistogramObserver] = defaultdict(HistogramObserver)
    rows = {label: row for row, label in enumerate(dict.fromkeys(labels))}
    peaks, done = np.zeros((len(rows), len(samples)), np.float32), 0

    def on_tap(label: str, values: Array) -> None:
        if values.dtype.kind in "fiub":
            peaks[rows[label], done] = max(peaks[rows[label], done], observers[label].add(values))

    for _ in samples.run(executor, progress, task, rows.keys(), on_tap):
        done += 1
    executor.reset()
    return observers, peaks


def _has_outlying_input(samples: Samples) -> Array:
    peaks: dict[str, Array] = defaultdict(partial(np.zeros, len(samples)))
    for index, sample in enumerate(samples):
        for name, values in sample.feeds.items():
            if values.dtype.kind == "f":
                peaks[name][index] = np.abs(values).max(initial=0, where=np.isfinite(values))
    return np.asarray(_stands_out(np.reshape([*peaks.values()], (len(peaks), len(samples)))).any(0))


def _stands_out(peaks: Array) -> Array:
    """Whether each peak is far above the tensor's usual ones. Where those vary much, it has to be further."""
    count = peaks.shape[1]
    if count < _FEWEST_TO_JUDGE:
        return np.zeros(peaks.shape, bool)
    ranked = np.sort(peaks).astype(np.float64)
    usual, middle = ranked[:, -1 - max(1, count // _OUTLIER_SHARE), None], ranked[:, (count - 1) // 2, None]
    spread = np.divide(usual, middle, out=np.full_like(usual, np.inf), where=middle > 0)
    result: Array = (usual > 0) & (peaks / np.maximum(spread, _OUTLIER_FACTOR) > usual)
    return result

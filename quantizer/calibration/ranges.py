"""The values that a model's activations take on the calibration samples."""

from collections import defaultdict
from collections.abc import Collection, Container
from functools import partial

import numpy as np

from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Runner
from quantizer.data.samples import Sample, Samples
from quantizer.numerics import Array
from quantizer.numerics.ranges import Distribution, HistogramObserver

#: Ranges have long settled by this many samples. Of more, this many are taken from all over.
MAX_RANGE_SAMPLES = 2048
_FEWEST_TO_JUDGE = 4
_OUTLIER_SHARE = 20  # at most one sample in this many is an outlier
_OUTLIER_FACTOR = 3


def collect_distributions(
    runner: Runner, samples: Samples, labels: Collection[str], progress: Progress = silent
) -> dict[str, Distribution]:
    """By label. A tensor that no sample reaches, as in a branch never taken, has no entry.

    Outlier samples are left out, and named in each distribution's `ignored`.
    """
    samples = samples.spread(MAX_RANGE_SAMPLES)
    observers = _Observers(labels, len(samples))
    observers.run(runner, samples, (), progress, "Calibrating ranges")
    outliers = observers.outliers()
    if outliers:
        observers = _Observers(labels, len(samples))
        observers.run(runner, samples, outliers, progress, "Calibrating without outliers")
    ignored = tuple(observers.names[index] for index in outliers)
    return {label: found.distribution(len(samples) - len(ignored), ignored) for label, found in observers.seen.items()}


def without_outliers(samples: Samples) -> Samples:
    """Without those whose inputs stand far above the rest, which would swamp any sum of squares. Runs no model."""
    if samples.stateful:
        return samples
    peaks = _InputPeaks(len(samples))
    for index, sample in enumerate(samples):
        peaks.add(index, sample)
    kept = np.flatnonzero(~peaks.stand_out())
    return samples if 2 * len(kept) < len(samples) else samples.select(kept.tolist())


class _InputPeaks:
    def __init__(self, count: int) -> None:
        self._count = count
        self._peaks: dict[str, Array] = defaultdict(partial(np.zeros, count))

    def add(self, index: int, sample: Sample) -> None:
        for name, values in sample.feeds.items():
            if values.dtype.kind == "f":
                self._peaks[name][index] = np.abs(values).max(initial=0, where=np.isfinite(values))

    def stand_out(self) -> Array:
        return np.asarray(_stands_out(np.reshape([*self._peaks.values()], (len(self._peaks), self._count))).any(0))


class _Observers:
    def __init__(self, labels: Collection[str], count: int) -> None:
        self.seen: dict[str, HistogramObserver] = defaultdict(HistogramObserver)
        self.names: list[str] = []
        self._rows = {label: row for row, label in enumerate(dict.fromkeys(labels))}
        self._peaks = np.zeros((len(self._rows), count), np.float32)
        self._inputs = _InputPeaks(count)

    def run(self, runner: Runner, samples: Samples, skipped: Container[int], progress: Progress, task: str) -> None:
        progress(task, 0, len(samples))
        for index, sample in enumerate(samples):
            self.names.append(sample.name)
            if not (index and samples.stateful):
                runner.reset()
            if index not in skipped:
                runner.run(sample.feeds, self._rows.keys(), partial(self._tap, index))
            self._inputs.add(index, sample)
            progress(task, index + 1, len(samples))
        runner.reset()

    def _tap(self, index: int, label: str, values: Array) -> None:
        if values.dtype.kind in "fiub":
            place = self._rows[label], index
            self._peaks[place] = max(self._peaks[place], self.seen[label].add(values))

    def outliers(self) -> list[int]:
        """Samples that stand far above the rest in an input, or in half of all tensors.

        One that stands out in a few tensors only is a rare event that the model is there to find, and counts.
        """
        is_outlier = (2 * _stands_out(self._peaks).sum(0) > len(self.seen)) | self._inputs.stand_out()
        return [] if 2 * is_outlier.sum() > len(is_outlier) else np.flatnonzero(is_outlier).tolist()


def _stands_out(peaks: Array) -> Array:
    """For each tensor and sample. The bar rises with the spread of the other samples, as among loud and quiet clips."""
    count = peaks.shape[1]
    if count < _FEWEST_TO_JUDGE:
        return np.zeros(peaks.shape, bool)
    ranked = np.sort(peaks).astype(np.float64)
    usual, middle = ranked[:, -1 - max(1, count // _OUTLIER_SHARE), None], ranked[:, (count - 1) // 2, None]
    spread = np.divide(usual, middle, out=np.full_like(usual, np.inf), where=middle > 0)
    result: Array = (usual > 0) & (peaks / np.maximum(spread, _OUTLIER_FACTOR) > usual)
    return result

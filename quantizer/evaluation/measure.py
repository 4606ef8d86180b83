"""A candidate's outputs against the float model's, a sample at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantizer.core.errors import OptionError
from quantizer.core.progress import Progress, silent
from quantizer.data.running import run_samples
from quantizer.data.samples import Samples
from quantizer.data.spool import Spool
from quantizer.evaluation.classes import Picks
from quantizer.evaluation.metrics.base import Metric
from quantizer.evaluation.metrics.snr import Snr
from quantizer.numerics import Array
from quantizer.numerics.snr import comparable, energy, snr_db
from quantizer.runtimes.engines import Executor

#: Those that every output is measured by.
METRICS: tuple[type[Metric], ...] = (Snr,)
WORST_SAMPLES = 5


@dataclass(frozen=True, slots=True, eq=False)
class Baseline:
    """The float model's outputs for each sample, computed once. Most of them wait on disk."""

    samples: Samples
    outputs: tuple[str, ...]
    values: Spool


def record_baseline(
    executor: Executor, samples: Samples, outputs: Sequence[str], progress: Progress = silent
) -> Baseline:
    values = Spool()
    for _, results in run_samples(executor, samples, progress, "Running the float model"):
        values.append({name: results[name] for name in outputs})
    return Baseline(samples, tuple(outputs), values)


class OutputMeasurement:
    """Accumulates one output over the samples."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.metrics = {kind.name: kind() for kind in METRICS}
        self.picks = Picks()
        self.max_error = 0.0
        self.broken = 0  # samples for which the quantized model gave NaN, infinity or another size
        self.float_nans = 0  # those for which the float model itself gave NaN
        self._product = self._actual_energy = 0.0

    def add(self, expected: Array, actual: Array) -> None:
        for metric in self.metrics.values():
            metric.add(expected, actual)
        first, second = comparable(expected, actual)
        self.picks.add(expected, None if second is None else actual)
        if second is None:
            self.max_error, self.broken = math.inf, self.broken + 1
            self.float_nans += expected.dtype.kind == "f" and bool(np.isnan(expected).any())
        else:
            self.max_error = max(self.max_error, float(np.abs(first - second).max(initial=0)))
            self._product += float(np.einsum("i,i", first, second))
            self._actual_energy += energy(second)

    @property
    def snr_db(self) -> float:
        return self.metrics["snr"].value

    @property
    def signal(self) -> float:
        return float(self.metrics["snr"].terms[:, 0].sum())

    @property
    def cosine(self) -> float:
        """Between all samples' values, taken as one vector."""
        lengths = math.sqrt(self.signal) * math.sqrt(self._actual_energy)
        if self.broken or not 0 < lengths < math.inf:
            return float(not self.max_error)
        return max(-1.0, min(1.0, self._product / lengths))

    def worst_samples(self) -> list[tuple[int, float]]:
        """The positions of those that add the most noise, each with its own SNR, the lowest first."""
        signal, noise = self.metrics["snr"].terms.T
        order = np.argsort(-noise, kind="stable")[:WORST_SAMPLES]
        found = [(int(i), snr_db(float(signal[i]), float(noise[i]))) for i in order if noise[i]]
        return sorted(found, key=lambda pair: pair[1])


@dataclass(frozen=True, slots=True, eq=False)
class Measurement:
    outputs: tuple[OutputMeasurement, ...]
    sample_names: tuple[str, ...]
    is_labelled: bool

    @property
    def worst(self) -> OutputMeasurement:
        return min(self.outputs, key=lambda output: output.snr_db)

    @property
    def snr_db(self) -> float:
        return self.worst.snr_db


def measure(
    baseline: Baseline, quantized: Executor, progress: Progress = silent, task: str = "Measuring"
) -> Measurement:
    if not baseline.outputs:
        raise OptionError("the model has no outputs to measure")
    outputs = tuple(map(OutputMeasurement, baseline.outputs))
    names, labels = [], []
    for index, (sample, results) in enumerate(run_samples(quantized, baseline.samples, progress, task)):
        expected = baseline.values[index]
        for output in outputs:
            output.add(expected[output.name], results[output.name])
        names.append(sample.name)
        labels.append(sample.label)
    if is_labelled := None not in labels:
        # Labels describe one thing. Among several outputs, it is the one that the float model gets most right.
        hits = [output.picks.float_hits(np.array(labels)) for output in outputs]
        for output, count in zip(outputs, hits, strict=True):
            output.picks.labels = np.array(labels) if count == max(hits) >= 0 else None
    return Measurement(outputs, tuple(names), is_labelled)

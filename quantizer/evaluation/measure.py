"""A candidate's outputs against the float model's, a sample at a time."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer.core.errors import OptionError
from quantizer.core.model import EntryPoint
from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Runner, Tap
from quantizer.data.samples import Sample, Samples
from quantizer.data.spool import Spool
from quantizer.numerics import Array, snr

WORST_SAMPLES = 5


def judged_outputs(entry: EntryPoint, names: str | Sequence[str] | None = None) -> tuple[str, ...]:
    """The port names of the outputs that `--output-name` selects, in the model's order; all if it names none."""
    wanted = [names] if isinstance(names, str) else list(names or ())
    for name in wanted:
        if not any(name in (port.name, port.label) for port in entry.outputs):
            raise OptionError(f"no output is named {name!r}; there are: {', '.join(p.name for p in entry.outputs)}")
    return tuple(port.name for port in entry.outputs if not wanted or port.name in wanted or port.label in wanted)


def run_samples(
    runner: Runner,
    samples: Samples,
    progress: Progress = silent,
    task: str = "Running",
    taps: Collection[str] = (),
    on_tap: Tap | None = None,
) -> Iterator[tuple[Sample, dict[str, Array]]]:
    """Each sample with its outputs, from a fresh state each time unless the samples are stateful."""
    progress(task, 0, len(samples))
    for done, sample in enumerate(samples):
        if not (done and samples.stateful):
            runner.reset()
        yield sample, runner.run(sample.feeds, taps, on_tap)
        progress(task, done + 1, len(samples))


@dataclass(frozen=True, slots=True, eq=False)
class Baseline:
    """The float model's outputs, computed once. `baseline[i]` gives sample i's; most of them wait on disk."""

    samples: Samples
    outputs: tuple[str, ...]
    values: Spool

    def __getitem__(self, index: int) -> dict[str, Array]:
        return self.values[index]


def record_baseline(runner: Runner, samples: Samples, outputs: Sequence[str], progress: Progress = silent) -> Baseline:
    values = Spool()
    for _, results in run_samples(runner, samples, progress, "Running the float model"):
        values.append({name: results[name] for name in outputs})
    return Baseline(samples, tuple(outputs), values)


@dataclass(frozen=True, slots=True, eq=False)
class OutputMeasurement:
    """Arrays have an element for each sample."""

    name: str
    signal: Array
    noise: Array  # infinite where the candidate gave NaN, infinity or another size
    cosine: float
    max_error: float
    agrees: Array | None  # picks the float model's class; for outputs that are one row of scores
    correct: Array | None  # picks the label; for the output that the labels describe
    float_correct: Array | None
    is_classifier: bool  # known to be one, from the labels or from rows that sum to 1
    float_nans: int  # samples for which the float model itself gave NaN

    @property
    def snr_db(self) -> float:
        return snr.snr_db(float(self.signal.sum()), float(self.noise.sum()))

    @property
    def broken(self) -> int:
        return int(np.isinf(self.noise).sum())

    @property
    def top1_agreement(self) -> float | None:
        return _share(self.agrees)

    @property
    def top1_accuracy(self) -> float | None:
        return _share(self.correct)

    @property
    def float_top1_accuracy(self) -> float | None:
        return _share(self.float_correct)

    def worst_samples(self) -> list[tuple[int, float]]:
        """The positions of those that add the most noise, each with its own SNR, the lowest first."""
        order = np.argsort(-self.noise, kind="stable")[:WORST_SAMPLES]
        found = [(int(i), snr.snr_db(float(self.signal[i]), float(self.noise[i]))) for i in order if self.noise[i]]
        return sorted(found, key=lambda pair: pair[1])


def _share(hits: Array | None) -> float | None:
    return None if hits is None else float(hits.mean())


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


def measure(baseline: Baseline, candidate: Runner, progress: Progress = silent, task: str = "Measuring") -> Measurement:
    if not baseline.outputs:
        raise OptionError("the model has no outputs to measure")
    tallies = [_Tally(name) for name in baseline.outputs]
    names, labels = [], []
    for index, (sample, results) in enumerate(run_samples(candidate, baseline.samples, progress, task)):
        expected = baseline[index]
        for tally in tallies:
            tally.add(expected[tally.name], results[tally.name])
        names.append(sample.name)
        labels.append(sample.label)
    truth = None if None in labels or not labels else np.array(labels)
    # Labels describe one thing. Among several outputs, it is the one that the float model gets most right.
    scores = [tally.float_score(truth) for tally in tallies]
    best = max((score for score in scores if score is not None), default=-1)
    outputs = (tally.result(truth if score == best else None) for tally, score in zip(tallies, scores, strict=True))
    return Measurement(tuple(outputs), tuple(names), truth is not None)


class _Tally:
    def __init__(self, name: str) -> None:
        self.name = name
        self._energies: list[tuple[float, float]] = []
        self._product = self._candidate_energy = self._max_error = 0.0
        self._float_nans = 0
        self._picks: list[tuple[int, int]] | None = []  # the float model's class, and the candidate's
        self._classes = math.inf
        self._is_row = self._sums_to_one = True

    def add(self, expected: Array, actual: Array) -> None:
        first, second = snr.comparable(expected, actual)
        if second is None:
            self._energies.append((snr.energy(first), math.inf))
            self._max_error = math.inf
            self._float_nans += expected.dtype.kind == "f" and bool(np.isnan(expected).any())
        else:
            error = first - second
            self._energies.append((snr.energy(first), snr.energy(error)))
            self._max_error = max(self._max_error, float(np.abs(error).max(initial=0)))
            self._product += float(np.einsum("i,i", first, second))
            self._candidate_energy += snr.energy(second)
        classes = _class_count(expected)
        if classes is None or self._picks is None:
            self._picks = None
            return
        self._classes = min(self._classes, classes)
        self._is_row &= expected.size > 1
        self._sums_to_one &= bool(first.min(initial=0) >= 0 and abs(first.sum() - 1) < 0.02)
        self._picks.append((_pick(expected, expected), -1 if second is None else _pick(actual, expected)))

    def float_score(self, labels: Array | None) -> int | None:
        if labels is None or not self._picks or labels.max() >= self._classes:
            return None
        return int((np.array(self._picks)[:, 0] == labels).sum())

    def result(self, labels: Array | None) -> OutputMeasurement:
        signal, noise = np.array(self._energies).reshape(-1, 2).T
        lengths = math.sqrt(signal.sum()) * math.sqrt(self._candidate_energy)
        cosine = (
            self._product / lengths if 0 < lengths < math.inf and self._max_error < math.inf else float(not noise.any())
        )
        agrees = correct = float_correct = None
        if self._picks and (self._is_row or labels is not None):
            theirs, ours = np.array(self._picks).T
            agrees = theirs == ours
            if labels is not None:
                correct, float_correct = ours == labels, theirs == labels
        is_classifier = agrees is not None and (labels is not None or self._sums_to_one)
        return OutputMeasurement(
            self.name, signal, noise, max(-1.0, min(1.0, cosine)), self._max_error,
            agrees, correct, float_correct, is_classifier, self._float_nans,
        )  # fmt: skip


def _class_count(output: Array) -> float | None:
    """How many classes an output could tell apart: as a row of scores, one probability, or a class number."""
    if output.size == 1 and output.dtype.kind in "biu":
        return math.inf
    if output.dtype.kind not in "fiu" or not output.size:
        return None
    if output.size == 1:
        return 2 if 0 <= output.item() <= 1 else None
    return output.size if output.size in output.shape[1:] or output.ndim == 1 else None


def _pick(output: Array, like: Array) -> int:
    if like.size > 1:
        return int(output.argmax())
    return int(output.item() > 0.5 if like.dtype.kind == "f" else output.item())

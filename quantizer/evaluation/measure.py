"""A candidate's outputs against the float model's, a sample at a time."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Executor, Outputs
from quantizer.data.samples import WRITTEN, Sample, Samples, joined
from quantizer.data.spool import Spool
from quantizer.evaluation.classes import ChosenClasses, assign_labels
from quantizer.evaluation.metrics.kl import Kl, mean_and_error
from quantizer.evaluation.metrics.paired import PairedDetections
from quantizer.evaluation.outputs import Criterion, Output
from quantizer.evaluation.predictions import Predictions
from quantizer.evaluation.transcripts import Transcripts
from quantizer.numerics import Array
from quantizer.numerics.snr import comparable, energy, snr_db

WORST_SAMPLES = 5
#: A stream's steps are not independent, so for a margin it counts as this many samples, each a run of steps.
_STREAM_RUNS = 8


@dataclass(frozen=True, slots=True, eq=False)
class Baseline:
    """The float model's outputs for each sample, computed once. Most of them wait on disk."""

    samples: Samples
    outputs: tuple[Output, ...]
    values: Spool
    #: The start of a stream. It is run but not judged, so that the samples meet the error that the state has gathered.
    lead_in: Samples | None = None

    #: Tensors that are judged as if they were outputs, by label.
    taps: frozenset[str] = frozenset()

    def run(self, executor: Executor, progress: Progress, task: str) -> Iterator[tuple[Sample, Outputs]]:
        tapped, samples = Outputs(), joined([self.lead_in, self.samples]) if self.lead_in else self.samples
        on_tap = (lambda label, value: tapped.update({label: value.copy()})) if self.taps else None
        steps = samples.run(executor, progress, task, self.taps, on_tap)
        for sample, outputs in itertools.islice(steps, len(self.lead_in or ()), None):
            yield sample, outputs | tapped

    @property
    def groups(self) -> Array:
        """For each sample, a number that it shares with those that are not independent of it."""
        count = len(self.samples)
        return np.arange(count) * _STREAM_RUNS // count if self.samples.workload.is_serial else self.samples.groups()

    @property
    def independent_count(self) -> int:
        return len(np.unique(self.groups))


def record_baseline(
    executor: Executor,
    samples: Samples,
    outputs: Sequence[Output],
    progress: Progress = silent,
    lead_in: Samples | None = None,
    taps: Collection[str] = (),
) -> Baseline:
    """Run the float model, and keep what it gives for `outputs`, or for all of its outputs if that names none."""
    taps = {*taps, *(each.label for each in outputs if each.is_tap)}
    baseline = Baseline(samples, tuple(outputs), Spool(), lead_in, frozenset(taps))
    results: Iterator[tuple[Sample, Outputs]]
    if next(iter(samples)).expected:
        results = ((sample, sample.expected()) for sample in samples if sample.expected)
    else:
        results = baseline.run(executor, progress, "Running the float model")
    for sample, values in results:
        own = [each for each in outputs if each.signature == sample.calls[-1].signature]
        names = [name for each in own for name in (each.lists.names if each.lists else [each.name])] or values
        baseline.values.append({name: values[name] for name in names if name in values})
    if samples.workload.logits:  # the largest of models must make room for the quantized one
        executor.release()
    return baseline


class Score(NamedTuple):
    """A criterion's terms, with a row and a group for each sample."""

    criterion: Criterion
    terms: Array
    groups: Array
    tolerance_db: float = 0.0

    @property
    def value(self) -> float:
        return self.criterion.metric.estimate(self.terms)

    @property
    def lower_bound(self) -> float:
        return min(self.value, self.criterion.metric.lower_bound(self.independent_terms))

    @property
    def independent_terms(self) -> Array:
        """The mean of each group's, so that duplicates count once."""
        _, places, counts = np.unique(self.groups, return_inverse=True, return_counts=True)
        return np.column_stack([np.bincount(places, column) / counts for column in self.terms.T])


class OutputMeasurement:
    """Accumulates one output over the samples of its signature."""

    def __init__(self, output: Output, samples: Samples | None = None) -> None:
        self.samples = samples
        self.output, self.name, self.picks = output, output.name, ChosenClasses()
        self.positions: list[int] = []  # of those samples, among all
        self.sample_names: dict[int, str] = {}  # by position
        self.max_error = 0.0
        self.broken = 0  # samples for which the quantized model gave NaN, infinity or another size
        self.float_nans = 0  # those for which the float model itself gave NaN
        self._whole = output.snrs[0]._replace(part=None)
        self._terms = {each: list[tuple[float, float]]() for each in (self._whole, *output.snrs, *output.tasks)}
        self.detections: dict[int, tuple[Array, Array]] = {}  # by position, each model's that pass the threshold
        self._groups: list[int] = []
        self._product = self._actual_energy = 0.0

    def add(self, expected: Array, actual: Array, position: int, group: int) -> None:
        self.positions.append(position)
        self._groups.append(group)
        is_plain = not (self.output.lists or self.output.holds_ids)
        actual = actual.reshape(expected.shape) if actual.size == expected.size else actual
        for criterion, terms in self._terms.items():
            other = criterion.pick(actual) if actual.shape == expected.shape or not is_plain else np.full(1, np.nan)
            terms.append(criterion.metric.compare(criterion.pick(expected), other))
            if isinstance(criterion.metric, PairedDetections):
                self.detections[position] = criterion.metric.passing(expected), criterion.metric.passing(other)
        first, second = comparable(*self._whole.metric.aligned(expected, actual))
        is_class = is_plain or (self.output.holds_ids and expected.size == 1)
        self.picks.add(expected if is_class else np.zeros(0), None if second is None else actual)
        if second is None:
            self.max_error, self.broken = math.inf, self.broken + 1
            self.float_nans += expected.dtype.kind == "f" and bool(np.isnan(expected).any())
        else:
            self.max_error = max(self.max_error, float(np.abs(first - second).max(initial=0)))
            self._product += float(np.einsum("i,i", first, second))
            self._actual_energy += energy(second)

    def score(self, criterion: Criterion) -> Score:
        terms = np.array(self._terms[criterion], np.float64).reshape(-1, 2)
        return Score(criterion, terms, np.array(self._groups), self.output.tolerances_db.get(criterion.part, 0.0))

    def scores(self, metric: str) -> list[Score]:
        return [self.score(each) for each in (*self.output.snrs, *self.output.tasks) if each.metric.name == metric]

    @property
    def whole(self) -> Score:
        """Its SNR with all parts taken together."""
        return self.score(self._whole)

    @property
    def worst(self) -> Score:
        return min(self.scores("snr"), key=lambda score: score.value)

    @property
    def snr_db(self) -> float:
        return self.worst.value

    @property
    def signal(self) -> float:
        return float(self.whole.terms[:, 0].sum())

    @property
    def cosine(self) -> float:
        """Between all samples' values, taken as one vector."""
        lengths = math.sqrt(self.signal) * math.sqrt(self._actual_energy)
        if self.broken or not 0 < lengths < math.inf:
            return float(not self.max_error)
        return max(-1.0, min(1.0, self._product / lengths))

    def worst_samples(self) -> list[tuple[int, float]]:
        """The positions of those that add the most noise to its worst part, each with its own SNR, the lowest first."""
        signal, noise = self.worst.terms.T
        missed = sum(
            (np.diff(each.terms)[:, 0] for each in self.scores(PairedDetections.name) if self.detections), 0 * signal
        )
        order = np.lexsort((-noise, -missed))[:WORST_SAMPLES]  # a detector's are those that lose most detections
        found = [(self.positions[i], snr_db(float(signal[i]), float(noise[i]))) for i in order if noise[i] or missed[i]]
        return sorted(found, key=lambda pair: pair[1])


@dataclass(frozen=True, slots=True, eq=False)
class Measurement:
    outputs: tuple[OutputMeasurement, ...]
    is_labelled: bool = False
    predictions: Predictions | None = None  # of a decoder
    transcripts: Transcripts | None = None  # of an encoder-decoder, on the user's samples

    @property
    def worst(self) -> OutputMeasurement:
        return min(self.outputs, key=lambda output: output.snr_db)

    @property
    def snr_db(self) -> float:
        return self.worst.snr_db

    def scores(self, metric: str) -> list[Score]:
        found: dict[object, Score] = {}
        for score in (score for output in self.outputs for score in output.scores(metric)):
            key = score.criterion.signature if score.criterion.metric.pools_outputs else score.criterion
            found[key] = found[key]._replace(terms=found[key].terms + score.terms) if key in found else score
        return list(found.values())

    def value(self, metric: str) -> float:
        """The worst of the outputs and parts that the metric applies to."""
        return min((score.value for score in self.scores(metric)), default=1.0)

    @property
    def kl(self) -> float | None:
        """Of a decoder, in nats a token."""
        return next((mean_and_error(score.terms)[0] for score in self.scores(Kl.name)), None)

    def lower_bound(self, metric: str, calibrating: "Measurement | None" = None) -> float:
        """Return the value that fresh samples should reach nine times in ten.

        The error of a softmax or a detector sits in rare samples, which a few dozen can miss. A measurement on samples
        that calibrated shows those. It flatters the model, so it can only lower the bound.
        """
        others = {score.criterion: score for score in calibrating.scores(metric)} if calibrating else {}
        bounds = []
        for score in self.scores(metric):
            bounds.append(score.lower_bound)
            if other := others.get(score.criterion):
                both = np.concatenate([score.independent_terms, other.independent_terms])
                bounds.append(score.criterion.metric.lower_bound(both))
        return min(bounds, default=1.0)


def merged(measurements: Sequence[Measurement]) -> Measurement:
    """Return the measurements of different signatures as one."""
    outputs = tuple(output for each in measurements for output in each.outputs)
    return replace(measurements[0], outputs=outputs, is_labelled=any(each.is_labelled for each in measurements))


def measure(
    baseline: Baseline, quantized: Executor, progress: Progress = silent, task: str = "Measuring"
) -> Measurement:
    outputs, groups = [OutputMeasurement(each, baseline.samples) for each in baseline.outputs], baseline.groups
    labels, predictions = [], Predictions(baseline.samples) if baseline.samples.workload.logits else None
    transcripts = Transcripts(baseline.samples) if baseline.samples.workload.writes_text else None
    for index, (sample, results) in enumerate(baseline.run(quantized, progress, task)):
        expected = baseline.values[index]
        for each in outputs:
            is_own = each.output.signature == sample.calls[-1].signature
            ours, theirs = map(each.output.snrs[0].values, (expected, results)) if is_own else (None, None)
            if ours is not None and theirs is not None:
                each.add(ours, theirs, index, int(groups[index]))
                each.sample_names[index] = sample.name
                if predictions and sample.tokens is not None:
                    predictions.add(sample.name, sample.tokens, expected[each.name], results[each.name])
                if transcripts:
                    transcripts.add(sample, results[WRITTEN], len(expected[each.name]))
        labels.append(sample.label)
    outputs = [each for each in outputs if each.positions]
    is_labelled = False
    for signature in dict.fromkeys(each.output.signature for each in outputs):
        own = [each for each in outputs if each.output.signature == signature]
        truth = [labels[position] for position in own[0].positions]
        if None not in truth:
            assign_labels([each.picks for each in own], np.array(truth))
            is_labelled = True
    return Measurement(tuple(outputs), is_labelled, predictions, transcripts)

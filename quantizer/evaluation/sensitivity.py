"""What each layer's quantization costs: at its own output, and at the model's.

Noise is relative: the error's sum of squares over the signal's. `metrics.decibels` makes it an SNR.
"""

import bisect
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer.core.layers import Layer
from quantizer.core.model import EntryPoint
from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Runner
from quantizer.data.samples import Samples
from quantizer.evaluation.clipping import DEPTH, Readers
from quantizer.numerics import Array
from quantizer.numerics.snr import energies, relative_noise

SAMPLES = 8
#: Resuming from every layer is quadratic, so it gets the work of this many runs of the model, or `_SMALL_WORK`.
RUNS = 64
# Work is counted in multiply-adds, never by the clock, so that the same input gives the same result.
_SMALL_WORK = 1.5e11
_OPERATOR_WORK = 1e6
_ELEMENT_WORK = 60
_FEWEST_SAMPLES = 2
_MOST_SAMPLES = 128
_NEIGHBOURS = 3
# Two engines differ by this much in float32 rounding alone.
_ROUNDING_NOISE = 1e-12
# Noise that falls this many times in a tensor's readers was clipping that they do not see.
_UNSEEN = 10


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """A quantized model that knows tensors by the float model's labels, and the names of its layers to measure."""

    runner: Runner
    layers: Collection[str]
    clipping: Collection[str] = frozenset()  # those of them whose outputs may be clipped for their readers


@dataclass(frozen=True, slots=True)
class Sensitivity:
    local: float | None  # that layer alone, fed float inputs; None if it cannot be run alone
    cumulative: float | None  # with every layer before it quantized too
    outputs: Mapping[str, float] | None  # on each output, were this the only quantized layer
    is_measured: bool  # otherwise `outputs` is estimated from `local` and from the layers that were measured

    @property
    def worst(self) -> float | None:
        return max(self.outputs.values()) if self.outputs else None


_Job = tuple[int, int]  # a candidate's position and a layer's


def layer_sensitivities(
    reference: Runner,
    entry: EntryPoint,
    layers: Sequence[Layer],
    candidates: Sequence[Candidate],
    samples: Samples,
    outputs: Sequence[str],
    *,
    cumulative: bool = True,
    count: int = SAMPLES,
    runs: float = RUNS,
    progress: Progress = silent,
) -> list[dict[str, Sensitivity]]:
    """For each candidate, its layers' effects by name, on `count` of the samples, each from a fresh state.

    `reference`, `entry` and `layers` (all of them) are the float model's. Layers that never run are left out.
    """
    study = _Study(reference, entry, layers, candidates, outputs)
    samples = samples.spread(count)
    for feeds, known, _ in study.float_runs(samples, progress, "Measuring layers"):
        study.add_local(known)
        if cumulative:
            study.add_cumulative(feeds, known)
    local = _noises(study.local)
    jobs, affordable = study.choose(local, len(samples), runs)
    if jobs:
        for _, known, expected in study.float_runs(samples.spread(affordable), progress, "Ranking layers"):
            study.add_resumed(jobs, known, expected)
    return study.effects(local)


def affordable_count(reference: Runner, layers: Sequence[Layer], feeds: Mapping[str, Array]) -> int:
    """A `count` for `layer_effects`: more than the default where the model is small enough to resume on them all."""
    sizes: dict[str, int] = {}
    reference.reset()
    taps = {label for layer in layers for label in layer.outputs}
    reference.run(feeds, taps, lambda label, value: sizes.update({label: value.size}))
    resumed = _work(layers, sizes)[::-1].cumsum().sum()
    return int(np.clip(_SMALL_WORK / max(resumed, 1), SAMPLES, _MOST_SAMPLES))


class _Sums(defaultdict[_Job, list[float]]):
    def __init__(self) -> None:
        super().__init__(lambda: [0.0, 0.0])

    def add(self, job: _Job, signal: float, noise: float) -> None:
        sums = self[job]
        sums[0] += signal
        sums[1] += noise


def _noises(depths: Sequence[_Sums]) -> dict[_Job, float]:
    """From the sums at each layer's output, and then after each of its readers."""
    found = {}
    for job, sums in depths[0].items():
        own = relative_noise(*sums)
        seen = min((relative_noise(*later[job]) for later in depths[1:] if job in later), default=own)
        noise = seen if seen * _UNSEEN < own < np.inf else own
        found[job] = 0.0 if noise < _ROUNDING_NOISE else noise
    return found


class _Study:
    def __init__(
        self,
        reference: Runner,
        entry: EntryPoint,
        layers: Sequence[Layer],
        candidates: Sequence[Candidate],
        outputs: Sequence[str],
    ) -> None:
        self.reference, self.layers, self.candidates, self.outputs = reference, layers, candidates, outputs
        self.entry = entry
        self.labels = {label for layer in layers for label in (*layer.inputs, *layer.outputs)}
        self.labels |= {port.label for port in (*entry.inputs, *entry.outputs)}
        wanted = [set(candidate.layers) for candidate in candidates]
        self.jobs = [(c, n) for c, names in enumerate(wanted) for n, layer in enumerate(layers) if layer.name in names]
        self.readers = Readers(reference, layers, {port.label for port in entry.outputs})
        self.local, self.cumulative = ([_Sums() for _ in range(1 + DEPTH)] for _ in range(2))
        self.injected = _Sums()
        self.resumed = {name: _Sums() for name in outputs}
        self.work = np.zeros(len(layers))

    def float_runs(
        self, samples: Samples, progress: Progress, task: str
    ) -> Iterator[tuple[dict[str, Array], dict[str, Array], dict[str, Array]]]:
        """Each sample's feeds, every tensor (as last computed, in a loop) and the outputs."""
        known: dict[str, Array] = {}
        for done, sample in enumerate(samples):
            progress(task, done, len(samples))
            known.clear()
            known.update({port.label: sample.feeds[port.name] for port in self.entry.inputs})
            self.reference.reset()
            expected = self.reference.run(sample.feeds, self.labels, known.__setitem__)
            if not done:
                self.work = _work(self.layers, {label: value.size for label, value in known.items()})
            yield sample.feeds, known, expected
        progress(task, len(samples), len(samples))

    def alone(self, job: _Job, known: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        """A quantized layer's outputs, from the float model's inputs to it."""
        layer = self.layers[job[1]]
        given = {label: known[label] for label in layer.inputs if label in known}
        for label in layer.outputs:
            value = self.candidates[job[0]].runner.compute(label, given) if label in known else None
            if value is not None:
                yield label, value

    def compared(self, job: _Job, label: str, value: Array, known: Mapping[str, Array]) -> list[tuple[float, float]]:
        layer = self.layers[job[1]]
        may_clip = len(layer.outputs) == 1 and layer.name in self.candidates[job[0]].clipping
        return [energies(known[label], value), *(self.readers.energies(label, value, known) if may_clip else ())]

    def add_local(self, known: Mapping[str, Array]) -> None:
        for job in self.jobs:
            for label, value in self.alone(job, known):
                for sums, pair in zip(self.local, self.compared(job, label, value, known), strict=False):
                    sums.add(job, *pair)

    def add_cumulative(self, feeds: Mapping[str, Array], known: Mapping[str, Array]) -> None:
        owners: dict[str, _Job] = {}
        last: dict[str, list[tuple[float, float]]] = {}

        def compare(label: str, value: Array) -> None:
            last[label] = self.compared(owners[label], label, value, known)

        for position, candidate in enumerate(self.candidates):
            owners = {
                label: job
                for job in self.jobs
                if job[0] == position
                for label in self.layers[job[1]].outputs
                if label in known
            }
            last.clear()
            candidate.runner.reset()
            candidate.runner.run(feeds, owners.keys(), compare)
            for label, pairs in last.items():
                for sums, pair in zip(self.cumulative, pairs, strict=False):
                    sums.add(owners[label], *pair)

    def choose(self, local: Mapping[_Job, float], samples: int, runs: float) -> tuple[list[_Job], int]:
        """The jobs to resume from, and on how many samples: fewer samples first, and only then fewer layers."""
        after = self.work[::-1].cumsum()[::-1]
        allowed = max(runs * self.work.sum(), _SMALL_WORK)
        # The noisiest come first, and each layer once before any layer twice, since its gain carries over.
        turns: dict[int, int] = defaultdict(int)
        queue = []
        for job in sorted((job for job, noise in local.items() if noise), key=lambda job: -local[job]):
            queue.append((turns[job[1]], job))
            turns[job[1]] += 1
        jobs = [job for _, job in sorted(queue, key=lambda item: item[0])]
        spent = np.cumsum([after[position] for _, position in jobs])
        if not jobs:
            return [], 0
        samples = min(samples, max(_FEWEST_SAMPLES, int(allowed / spent[-1])))
        return sorted(jobs[: max(1, int(np.searchsorted(spent * samples, allowed, "right")))]), samples

    def add_resumed(self, jobs: Sequence[_Job], known: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
        for job in jobs:
            signals, noises = {}, dict.fromkeys(self.outputs, 0.0)
            for label, value in self.alone(job, known):
                self.injected.add(job, *energies(known[label], value))
                fits = value.size == known[label].size
                results = self.reference.resume(known, label, value.reshape(known[label].shape)) if fits else None
                for name in self.outputs if results else ():
                    assert results is not None
                    signals[name], noise = energies(expected[name], results[name])
                    noises[name] += noise
            for name, signal in signals.items():
                self.resumed[name].add(job, signal, noises[name])

    def effects(self, local: Mapping[_Job, float]) -> list[dict[str, Sensitivity]]:
        measured: dict[_Job, dict[str, float]] = defaultdict(dict)
        for name, sums in self.resumed.items():
            for job, pair in sums.items():
                # Fewer samples may have been resumed than `local` saw, so scale up to those.
                injected, whole = relative_noise(*self.injected[job]), relative_noise(*self.local[0][job])
                is_finite = 0 < injected < np.inf and whole < np.inf
                measured[job][name] = relative_noise(*pair) * (whole / injected if is_finite else 1)
        # A gain is how much of a layer's own noise reaches an output. That of its mildest candidate is kept.
        gains = {
            job[1]: {name: noise / local[job] for name, noise in measured[job].items()}
            for job in sorted(measured, key=lambda job: -local[job])
            if local[job] < np.inf
        }
        places = sorted(gains)

        def gain(position: int, output: str) -> float:
            """Its own if it has one, or else the usual one at that depth."""
            at = bisect.bisect(places, position)
            near = [position] if position in gains else places[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
            return statistics.median([gains[place][output] for place in near] or [1.0])

        gathered = _noises(self.cumulative)
        found: list[dict[str, Sensitivity]] = [{} for _ in self.candidates]
        for job in self.jobs:
            own, cumulative, outputs = local.get(job), gathered.get(job), measured.get(job)
            if outputs is None and own is not None:
                outputs = {name: own * gain(job[1], name) if 0 < own < np.inf else own for name in self.outputs}
            if own is not None or cumulative is not None:
                found[job[0]][self.layers[job[1]].name] = Sensitivity(
                    own, cumulative, outputs, job in measured or own == 0
                )
        return found


def _work(layers: Sequence[Layer], sizes: Mapping[str, int]) -> Array:
    """What each layer costs to run, given the sizes of the tensors that were computed."""

    def cost(layer: Layer) -> float:
        made = [sizes[label] for label in layer.outputs if label in sizes]
        row = sum(weight.size // max(weight.channels, 1) for weight in layer.weights)
        return _OPERATOR_WORK + sum(made) * (_ELEMENT_WORK + row) if made else 0.0

    return np.array([cost(layer) for layer in layers])

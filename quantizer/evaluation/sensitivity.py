"""What each layer's quantization costs: at its own output, and at the model's.

Noise is relative: the error's sum of squares over the signal's. `snr.decibels` makes it an SNR.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer.core.layers import Layer
from quantizer.core.model import EntryPoint
from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Runner
from quantizer.data.positions import spread
from quantizer.data.samples import Samples
from quantizer.evaluation.clipping import DEPTH, Readers
from quantizer.evaluation.outputs import Criterion
from quantizer.evaluation.probes import RUNS, SAMPLES, SMALL_WORK, Gains, Probe, choose_probes, layer_work
from quantizer.numerics import Array
from quantizer.numerics.lanes import in_lanes
from quantizer.numerics.snr import energies, relative_noise

# Two engines differ by this much in float32 rounding alone.
_ROUNDING_NOISE = 1e-12
# If a tensor's noise is this many times lower after its readers, it was clipping that does not matter to them.
_UNSEEN = 10
_SMALL_ELEMENTS = 1 << 20  # a tensor of fewer is kept whether or not a probe reads it
_MOST_TURNS = 64  # of a loop, from all over it, on which a layer is run alone


@dataclass(frozen=True, slots=True, eq=False)
class Probed:
    """A quantized model that knows tensors by the float model's labels, and the names of its layers to measure."""

    runner: Runner
    layers: Collection[str]
    clipping: Collection[str] = frozenset()  # those of them whose outputs may be clipped for their readers


@dataclass(frozen=True, slots=True)
class Sensitivity:
    local: float | None  # that layer alone, fed float inputs; None if it cannot be run alone
    cumulative: float | None  # with every layer before it quantized too
    outputs: Mapping[Criterion, float] | None  # on each output or part, were this the only quantized layer
    is_measured: bool  # otherwise `outputs` is estimated from `local` and from the layers that were measured

    @property
    def worst(self) -> float | None:
        return max(self.outputs.values()) if self.outputs else None


def layer_sensitivities(
    reference: Runner,
    entry: EntryPoint,
    layers: Sequence[Layer],
    candidates: Sequence[Probed],
    samples: Samples,
    outputs: Sequence[Criterion],
    *,
    cumulative: bool = True,
    count: int = SAMPLES,
    runs: float = RUNS,
    least_work: float = SMALL_WORK,
    lanes: int = 1,
    progress: Progress = silent,
) -> list[dict[str, Sensitivity]]:
    """For each candidate, its layers' sensitivities by criterion, on `count` of the samples, each from a fresh state.

    `reference`, `entry` and `layers` (all of them) are the float model's. Layers that never run are left out.
    """
    study = _Study(reference, entry, layers, candidates, outputs, lanes)
    samples = samples.spread(count)
    output_size = 0
    for feeds, known, expected in study.float_runs(samples, progress, "Measuring layers"):
        output_size = min((x.size for each in outputs if (x := each.values(expected)) is not None), default=0)
        study.add_local(known)
        if cumulative:
            study.add_cumulative(feeds, known)
    local = _noises(study.local)
    allowed = max(runs * study.work.sum(), least_work)
    probes, affordable = choose_probes(local, study.work, len(samples), allowed, output_size)
    if probes:
        for _, known, expected in study.float_runs(samples.spread(affordable), progress, "Ranking layers"):
            study.add_resumed(probes, known, expected)
    return study.sensitivities(local)


class _Sums(defaultdict[Probe, list[float]]):
    def __init__(self) -> None:
        super().__init__(lambda: [0.0, 0.0])

    def add(self, probe: Probe, signal: float, noise: float) -> None:
        sums = self[probe]
        sums[0] += signal
        sums[1] += noise


def _noises(depths: Sequence[_Sums]) -> dict[Probe, float]:
    """From the sums at each layer's output, and then after each of its readers."""
    found = {}
    for probe, sums in sorted(depths[0].items()):  # lanes add them in any order
        own = relative_noise(*sums)
        seen = min((relative_noise(*later[probe]) for later in depths[1:] if probe in later), default=own)
        noise = seen if seen * _UNSEEN < own < np.inf else own
        found[probe] = 0.0 if noise < _ROUNDING_NOISE else noise
    return found


def _alive_at(layers: Sequence[Layer], places: Collection[int]) -> set[str]:
    """Return the tensors that these layers read or write, or that pass them by.

    The others, such as attention's scores, are most of a transformer's memory, and can be computed again.
    """
    probed = np.cumsum([0, *(place in places for place in range(len(layers)))])
    first, alive = dict[str, int](), set[str]()
    for place, layer in enumerate(layers):
        for label in (*layer.inputs, *layer.outputs):
            if probed[place + 1] > probed[first.setdefault(label, place)]:
                alive.add(label)
    return alive


class _Study:
    def __init__(
        self,
        reference: Runner,
        entry: EntryPoint,
        layers: Sequence[Layer],
        candidates: Sequence[Probed],
        outputs: Sequence[Criterion],
        lanes: int,
    ) -> None:
        self.reference, self.layers, self.candidates, self.outputs = reference, layers, candidates, outputs
        self.entry, self.lanes = entry, lanes
        self.labels = {label for layer in layers for label in (*layer.inputs, *layer.outputs)}
        self.labels |= {port.label for port in (*entry.inputs, *entry.outputs)}
        self.taps = ({each.output for each in outputs} - {port.name for port in entry.outputs}) & self.labels
        wanted = [set(candidate.layers) for candidate in candidates]
        self.probes = [
            Probe(c, n) for c, names in enumerate(wanted) for n, layer in enumerate(layers) if layer.name in names
        ]
        self.needed = _alive_at(layers, {probe.layer for probe in self.probes}) | self.taps
        self.needed |= {port.label for port in entry.outputs}
        self.readers = Readers(reference, layers, {port.label for port in entry.outputs})
        self.local, self.cumulative = ([_Sums() for _ in range(1 + DEPTH)] for _ in range(2))
        self.injected = _Sums()
        self.resumed = {criterion: _Sums() for criterion in outputs}
        self.work = np.zeros(len(layers))
        self.turns = defaultdict[str, list[Array]](list)  # each tensor's values in the present sample's float run

    def float_runs(
        self, samples: Samples, progress: Progress, task: str
    ) -> Iterator[tuple[Mapping[str, Array], dict[str, Array], dict[str, Array]]]:
        """Yield each sample's feeds, the tensors that probes need (as last computed, in a loop) and the outputs."""
        known, sizes = dict[str, Array](), Counter[str]()

        def keep(label: str, value: Array) -> None:
            sizes[label] += value.size
            if label in self.needed or value.size < _SMALL_ELEMENTS:
                self.turns[label].append(value)

        for done, sample in enumerate(samples):
            progress(task, done, len(samples))
            known.clear()
            self.turns.clear()
            self.reference.reset()
            expected = self.reference.run(sample.feeds, self.labels, keep)
            known.update({port.label: sample.feeds[port.name] for port in self.entry.inputs})
            known.update({label: values[-1] for label, values in self.turns.items()})
            if not self.work.any():
                self.work = layer_work(self.layers, sizes)
            yield sample.feeds, known, expected | {label: known[label] for label in self.taps & known.keys()}
        progress(task, len(samples), len(samples))

    def each_turn(self, probe: Probe, known: Mapping[str, Array]) -> Iterator[Mapping[str, Array]]:
        """Yield the float model's tensors for each time that a layer ran, which is once unless it is in a loop."""
        layer = self.layers[probe.layer]
        count = max((len(self.turns.get(label, ())) for label in layer.outputs), default=0)
        if count <= 1:
            yield known
            return
        own = {
            label: self.turns.get(label) or [known[label]]
            for label in (*layer.inputs, *layer.outputs)
            if label in known
        }
        # An input from an outer loop lasts for several turns. Under a branch, only the outputs' last turn is known.
        for turn in (
            spread(count, _MOST_TURNS, False) if all(count % len(x) == 0 for x in own.values()) else [count - 1]
        ):
            yield {label: values[((turn + 1) * len(values) - 1) // count] for label, values in own.items()}

    def alone(self, probe: Probe, known: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        """A quantized layer's outputs, from the float model's inputs to it."""
        layer = self.layers[probe.layer]
        given = {label: known[label] for label in layer.inputs if label in known}
        for label in layer.outputs:
            value = self.candidates[probe.candidate].runner.compute(label, given) if label in known else None
            if value is not None:
                yield label, value

    def compared(self, probe: Probe, label: str, value: Array, known: Mapping[str, Array]) -> list[tuple[float, float]]:
        layer = self.layers[probe.layer]
        may_clip = len(layer.outputs) == 1 and layer.name in self.candidates[probe.candidate].clipping
        return [energies(known[label], value), *(self.readers.energies(label, value, known) if may_clip else ())]

    def add_local(self, known: Mapping[str, Array]) -> None:
        def add(probe: Probe) -> None:
            for turn in self.each_turn(probe, known):
                for label, value in self.alone(probe, turn):
                    for sums, pair in zip(self.local, self.compared(probe, label, value, turn), strict=False):
                        sums.add(probe, *pair)

        in_lanes(add, self.probes, self.lanes)

    def add_cumulative(self, feeds: Mapping[str, Array], known: Mapping[str, Array]) -> None:
        owners: dict[str, Probe] = {}
        waiting: dict[str, Iterator[Array]] = {}

        def compare(label: str, value: Array) -> None:
            if (exact := next(waiting[label], None)) is not None:  # a quantized loop may take more turns
                turn = known if len(self.turns[label]) == 1 else {label: exact}
                for sums, pair in zip(self.cumulative, self.compared(owners[label], label, value, turn), strict=False):
                    sums.add(owners[label], *pair)

        for position, candidate in enumerate(self.candidates):
            owners = {
                label: probe
                for probe in self.probes
                if probe.candidate == position
                for label in self.layers[probe.layer].outputs
                if label in known
            }
            waiting = {label: iter(self.turns[label]) for label in owners}
            candidate.runner.reset()
            candidate.runner.run(feeds, owners.keys(), compare)

    def add_resumed(self, probes: Sequence[Probe], known: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
        def add(probe: Probe) -> None:
            signals, noises = {}, dict.fromkeys(self.outputs, 0.0)
            for label, value in self.alone(probe, known):
                self.injected.add(probe, *energies(known[label], value))
                fits = value.size == known[label].size
                results = (
                    self.reference.resume(known, label, value.reshape(known[label].shape), self.taps) if fits else None
                )
                for criterion in (each for each in self.outputs if results and each.values(results) is not None):
                    assert results is not None
                    signals[criterion], noise = energies(criterion.view(expected), criterion.view(results))
                    noises[criterion] += noise
            for criterion, signal in signals.items():
                self.resumed[criterion].add(probe, signal, noises[criterion])

        in_lanes(add, probes, self.lanes)

    def sensitivities(self, local: Mapping[Probe, float]) -> list[dict[str, Sensitivity]]:
        measured: dict[Probe, dict[Criterion, float]] = defaultdict(dict)
        for criterion, sums in self.resumed.items():
            for probe, pair in sorted(sums.items()):
                measured[probe][criterion] = relative_noise(*pair) * self._correction(probe)
        gains, cumulative = Gains(local, measured), _noises(self.cumulative)
        found: list[dict[str, Sensitivity]] = [{} for _ in self.candidates]
        for probe in self.probes:
            own, outputs = local.get(probe), measured.get(probe)
            if own is not None:
                unmeasured = (each for each in self.outputs if each not in (outputs or ()))
                outputs = {each: gains.estimate(probe.layer, each, own) for each in unmeasured} | (outputs or {})
            if own is not None or probe in cumulative:
                result = Sensitivity(own, cumulative.get(probe), outputs, probe in measured or own == 0)
                found[probe.candidate][self.layers[probe.layer].name] = result
        return found

    def _correction(self, probe: Probe) -> float:
        """The layer's own noise on all the samples, over that on the fewer samples that were resumed."""
        resumed, whole = relative_noise(*self.injected[probe]), relative_noise(*self.local[0][probe])
        return whole / resumed if 0 < resumed < np.inf and whole < np.inf else 1

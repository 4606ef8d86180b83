"""The noise that each layer would put on a workload's outputs in each encoding, were it the only one quantized.

The workload decides how that is best found, since one step shows too little of a stream, and a decoder is too large to
hold several times over. Without samples, a weight's own error has to stand for it.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import numpy as np

from quantizer.core.encoding import FLOAT16, UNCHANGED, Encoding
from quantizer.core.layers import Layer, Weight
from quantizer.core.model import Model
from quantizer.core.progress import silent
from quantizer.data.samples import Samples
from quantizer.evaluation.measure import Baseline, record_baseline
from quantizer.evaluation.outputs import Criterion
from quantizer.evaluation.probes import affordable_count, run_work
from quantizer.evaluation.sensitivity import Probed, layer_sensitivities
from quantizer.formats.opening import entry_point
from quantizer.numerics import Array
from quantizer.numerics.snr import energies, relative_noise
from quantizer.pipeline import planning
from quantizer.pipeline.encoding.streaming import Form
from quantizer.pipeline.forms import weight_forms
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.stages import build, encode_together
from quantizer.search.block_sensitivity import Key, block_noise
from quantizer.search.goal import Clause

#: How many samples usually show each layer's sensitivity, and how many runs of the model that may take in all. The
#: default takes half of what a budget does, so that its repair ends within about a minute.
_SAMPLES, _RUNS, _DEFAULT_RUNS = 16, 320, 160
#: Over a stream, each group and encoding takes a rewrite and a run of it, which get about half a minute in all.
_STREAM_EFFORT, _MOST_REWRITES, _FEWEST_STEPS, _MOST_STEPS = 1.2e12, 400, 32, 512
_LOUDEST = 1e6  # stands for the infinite noise of a broken layer, so that sums can still be compared
#: A hybrid kernel also rounds its input to 8 bits, which costs about as much as int8 weights do: 43 dB.
_ACTIVATION_NOISE = 5e-5
#: That of float16 weights over that of int8 ones, which is 73 dB to 43. Not measuring it saves a third of the time.
_FLOAT16_NOISE = 1e-3


class Noise:
    """One clause's relative noise in each of its criteria, by layer and encoding."""

    def __init__(self, known: Mapping[Key, Array], width: int) -> None:
        self.width, self._known = width, defaultdict[Layer, dict[Encoding, Array]](dict)
        for (layer, encoding), noise in known.items():
            self._known[layer][encoding] = np.minimum(noise, _LOUDEST)
        for own in self._known.values():
            own.setdefault(FLOAT16, _FLOAT16_NOISE * np.min(list(own.values()), axis=0))

    def of(self, layer: Layer) -> Mapping[Encoding, Array]:
        """Return it for each encoding. It is empty for a layer that the samples do not reach."""
        return self._known.get(layer, {})

    def total(self, keys: Iterable[Key]) -> Array:
        silence = np.zeros(self.width)
        return sum((self.of(layer).get(encoding, silence) for layer, encoding in keys), silence)


def layer_noise(job: Job, plans: Sequence[Choices], clauses: Sequence[Clause]) -> tuple[list[Choices], list[Noise]]:
    """Return the plans as they can be built, and each clause's noise.

    A layer that has one encoding in several plans is measured in the first.
    """
    encode_together(job, plans)
    owners, settled = dict[Key, Model](), []
    for plan in plans:
        measured = {layer for layer, _ in owners}
        fresh = [x for x, c in plan.items() if c.encoding != UNCHANGED and (x, c.encoding) not in owners]
        built = build(job, plan) if fresh else None
        settled.append(built.planned if built else plan)
        for layer in fresh:
            assert built
            if (encoding := built.planned[layer].encoding) != UNCHANGED and (
                encoding != FLOAT16 or layer not in measured
            ):
                owners.setdefault((layer, encoding), built.model)
    return settled, [_noise(job, settled, owners, clause) for clause in clauses]


def _noise(job: Job, plans: Sequence[Choices], owners: Mapping[Key, Model], clause: Clause) -> Noise:
    samples, criteria, known = clause.ranking(), clause.criteria, None
    if not (samples and clause.baseline and criteria):
        return Noise(_of_weights(job, plans), 1)
    if samples.workload.logits:
        known = block_noise(job, plans, owners, samples)
    elif samples.workload.is_serial:
        known = _over_stream(job, plans, owners, criteria, replace(clause.baseline, samples=samples, lead_in=None))
    known = known or _by_probes(job, owners, criteria, samples, _RUNS if clause.budget else _DEFAULT_RUNS)
    if hidden := [{x: y for x, y in plan.items() if x.is_hidden} for plan in plans if any(x.is_hidden for x in plan)]:
        known |= {key: np.repeat(noise, len(criteria)) for key, noise in _of_weights(job, hidden).items()}
    return Noise(known, len(criteria))


def _by_probes(
    job: Job, owners: Mapping[Key, Model], criteria: Sequence[Criterion], given: Samples, runs: int
) -> dict[Key, Array]:
    """Put each quantized layer's output into the float model, and run the rest of that."""
    layers, known, models = job.model.layers, dict[Key, Array](), list(dict.fromkeys(owners.values()))
    names = [[layer.name for (layer, _), owner in owners.items() if owner is model] for model in models]
    with ExitStack() as stack:
        runtime = job.runtime.for_layers
        job.runtime.end_idle_processes()
        exact = job.reference if runtime == job.runtime else stack.enter_context(runtime.load(job.model))
        executors = [stack.enter_context(runtime.load(model)) for model in models]
        for signature, samples in given.by_signature().items():
            workload, own = samples.workload, [each for each in criteria if each.signature == signature]
            entry, reference = workload.as_one_call(exact, ends := entry_point(job.model, signature))
            first = next(iter(workload.single_calls(job.reference, samples, 1)))
            count = affordable_count(reference, layers, first.feeds, _SAMPLES)
            probed = [Probed(workload.as_one_call(x, ends)[1], each) for x, each in zip(executors, names, strict=True)]
            found = layer_sensitivities(
                reference, entry, layers, probed, workload.single_calls(job.reference, samples, count), own,
                cumulative=False, count=count, runs=runs, lanes=runtime.lanes, progress=job.progress,
            )  # fmt: skip
            for key, owner in owners.items():
                if (each := found[models.index(owner)].get(key[0].name)) and each.outputs:
                    known[key] = known.get(key, 0) + np.array([each.outputs.get(c, 0.0) for c in criteria])
    job.reference.release()
    return known


def _over_stream(
    job: Job, plans: Sequence[Choices], owners: Container[Key], criteria: Sequence[Criterion], stream: Baseline
) -> dict[Key, Array] | None:
    """Run the stream with one group of layers quantized at a time. Return None if that is too much effort."""
    trials = {
        tuple((layer, plan[layer].encoding) for layer in group): {layer: plan[layer] for layer in group}
        for group in planning.sharing_groups(job.requests)
        for plan in plans
        if any((layer, plan[layer].encoding) in owners for layer in group)
    }
    signature, feeds = next(iter(stream.samples)).calls[-1]
    effort = run_work(job.reference[signature], job.model.layers, feeds).sum()
    steps = min(int(_STREAM_EFFORT / max(effort * len(trials), 1)), _MOST_STEPS)
    if len(trials) > _MOST_REWRITES or steps < _FEWEST_STEPS:
        return None
    stream, reached = record_baseline(job.reference, stream.samples.spread(steps), (), taps=stream.taps), set[str]()
    taps = {label for layer in job.requests for label in layer.outputs}
    for _ in stream.samples.run(job.reference, taps=taps, on_tap=lambda label, _: reached.add(label)):
        pass
    known: dict[Key, Array] = {}
    for done, (keys, choices) in enumerate(trials.items()):
        job.progress("Ranking layers over the stream", done, len(trials))
        if keys := tuple(key for key in keys if key in owners and not reached.isdisjoint(key[0].outputs)):
            sums = np.zeros((len(criteria), 2))
            with job.runtime.load(build(job, choices).model) as quantized:
                for step, (sample, results) in enumerate(stream.run(quantized, silent, "")):
                    exact, own = stream.values[step], sample.calls[-1].signature
                    sums += [
                        energies(c.view(exact), c.view(results)) if c.signature == own else (0, 0) for c in criteria
                    ]
            known |= dict.fromkeys(keys, np.array([relative_noise(*pair) for pair in sums]) / len(keys))
    return known


def _of_weights(job: Job, plans: Sequence[Choices]) -> dict[Key, Array]:
    @cache
    def error(weight: Weight, form: Form) -> float:
        encoded = job.encoder.encoded[weight, form]
        return relative_noise(*energies(encoded.basis.of_weights(weight.matrix()), weight.matrix(encoded.decode())))

    known = {}
    for plan in plans:
        forms = weight_forms(job, plan)
        for layer, encoding in ((x, each.encoding) for x, each in plan.items() if each.encoding != UNCHANGED):
            activations = _ACTIVATION_NOISE if encoding.scheme == "hybrid" else 0
            known[layer, encoding] = np.array([sum(error(w, forms[w]) for w in layer.weights) + activations])
    return known

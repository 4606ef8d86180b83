"""The noise that each layer puts on the outputs under each of several plans, were it the only one quantized."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache

import numpy as np

from quantizer.core.encoding import UNCHANGED, Encoding
from quantizer.core.layers import Layer, Weight
from quantizer.core.model import Model
from quantizer.data.running import single_steps
from quantizer.data.samples import Samples
from quantizer.evaluation.outputs import Criterion
from quantizer.evaluation.probes import affordable_count
from quantizer.evaluation.sensitivity import Candidate, layer_sensitivities
from quantizer.formats.opening import entry_point
from quantizer.numerics import Array
from quantizer.numerics.snr import energies, relative_noise
from quantizer.pipeline.encoding.streaming import Form
from quantizer.pipeline.forms import weight_forms
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.stages import build
from quantizer.search.decoder_sensitivity import decoder_noise
from quantizer.search.streams import stream_noise

#: The fewest samples that show each layer's sensitivity, and how many runs of the model that may take in all.
_SAMPLES, _RUNS = 16, 320
_LOUDEST = 1e6  # stands for the infinite noise of a broken layer, so that sums can still be compared
#: A hybrid kernel also rounds its input to 8 bits, which costs about as much as int8 weights do: 43 dB.
_ACTIVATION_NOISE = 5e-5

#: The plans as they could be built and, for each, the relative noise in each criterion by layer.
Noises = tuple[list[Choices], list[dict[Layer, Array]]]


def measured_noise(
    job: Job, plans: Sequence[Choices], criteria: Sequence[Criterion], samples: Samples | None = None, runs: int = _RUNS
) -> Noises:
    """By default on the calibration samples. A layer with one encoding in several plans is measured in the first."""
    if samples is None:
        assert job.calibrator
        samples = job.calibrator.typical_samples
    owners: dict[tuple[Layer, Encoding], int] = {}
    settled, models = [], list[Model]()
    for plan in plans:
        fresh = [x for x, c in plan.items() if c.encoding != UNCHANGED and (x, c.encoding) not in owners]
        built = build(job, plan) if fresh else None
        settled.append(built.planned if built else plan)
        if built:
            owners |= {(layer, built.planned[layer].encoding): len(models) for layer in fresh}
            models.append(built.model)
    known = decoder_noise(job, settled, samples) if samples.decoder else stream_noise(job, settled, criteria, samples)
    known = known or _probed(job, models, owners, criteria, samples, runs)
    known = {key: np.minimum(noise, _LOUDEST) for key, noise in known.items()}
    return settled, [{x: known[x, c.encoding] for x, c in plan.items() if (x, c.encoding) in known} for plan in settled]


def _probed(
    job: Job,
    models: Sequence[Model],
    owners: Mapping[tuple[Layer, Encoding], int],
    criteria: Sequence[Criterion],
    given: Samples,
    runs: int,
) -> dict[tuple[Layer, Encoding], Array]:
    """`owners` gives the model in which each layer has each encoding."""
    layers, known = job.model.layers, dict[tuple[Layer, Encoding], Array]()
    names = [[layer.name for (layer, _), owner in owners.items() if owner == n] for n in range(len(models))]
    with ExitStack() as stack:
        runtime = job.runtime.for_parts
        job.runtime.end_idle_processes()
        exact = job.reference if runtime == job.runtime else stack.enter_context(runtime.load(job.model))
        executors = [stack.enter_context(runtime.load(model)) for model in models]
        for signature, samples in given.by_signature().items():
            reference, own = exact[signature], [each for each in criteria if each.signature == signature]
            count = max(_SAMPLES, affordable_count(reference, layers, next(iter(samples)).feeds))
            found = layer_sensitivities(
                reference, entry_point(job.model, signature), layers,
                [Candidate(executor[signature], each) for executor, each in zip(executors, names, strict=True)],
                single_steps(job.reference, samples, count), own,
                cumulative=False, count=count, runs=runs, lanes=runtime.lanes, progress=job.progress,
            )  # fmt: skip
            for key, owner in owners.items():
                if (each := found[owner].get(key[0].name)) and each.outputs:
                    known[key] = known.get(key, 0) + np.array([each.outputs.get(c, 0.0) for c in criteria])
    return known


def estimated_noise(job: Job, plans: Sequence[Choices]) -> Noises:
    """Without samples, each weight's own relative error has to stand for its layer's sensitivity."""

    @cache
    def error(weight: Weight, form: Form) -> float:
        return relative_noise(*energies(weight.load(), job.encoder.encoded[weight, form].decode()))

    def noises(plan: Choices) -> dict[Layer, Array]:
        forms = weight_forms(job, plan)
        return {
            x: np.array(
                [sum(error(w, forms[w]) for w in x.weights) + _ACTIVATION_NOISE * (c.encoding.scheme == "hybrid")]
            )
            for x, c in plan.items()
            if c.encoding != UNCHANGED
        }

    settled = [build(job, plan).planned for plan in plans]
    return settled, list(map(noises, settled))

"""The noise that each layer puts on the outputs under each of several plans, were it the only one quantized."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache

import numpy as np

from quantizer.core.encoding import UNCHANGED, Encoding
from quantizer.core.layers import Layer, Weight
from quantizer.evaluation.measure import Baseline
from quantizer.evaluation.probes import affordable_count
from quantizer.evaluation.sensitivity import Candidate, layer_sensitivities
from quantizer.formats.opening import entry_point
from quantizer.numerics import Array
from quantizer.numerics.snr import energies, relative_noise
from quantizer.pipeline.encoding.streaming import Form
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.stages import build, weight_forms

#: The fewest samples that show each layer's sensitivity, and how many runs of the model that may take in all.
_SAMPLES, _RUNS = 16, 320
_LOUDEST = 1e6  # stands for the infinite noise of a broken layer, so that sums can still be compared
#: A hybrid kernel also rounds its input to 8 bits, which costs about as much as int8 weights do: 43 dB.
_ACTIVATION_NOISE = 5e-5

#: The plans as they could be built and, for each, the relative noise in each output by layer.
Noises = tuple[list[Choices], list[dict[Layer, Array]]]


def measured_noise(job: Job, plans: Sequence[Choices], baseline: Baseline) -> Noises:
    """A layer that has the same encoding in several plans is measured in the first."""
    signature, feeds = next(iter(baseline.samples)).calls[-1]
    reference, layers = job.reference[signature], job.model.layers
    owners: dict[tuple[Layer, Encoding], int] = {}
    settled, candidates = [], list[Candidate]()
    with ExitStack() as stack:
        for plan in plans:
            fresh = [x for x, c in plan.items() if c.encoding != UNCHANGED and (x, c.encoding) not in owners]
            built = build(job, plan) if fresh else None
            settled.append(built.planned if built else plan)
            if built:
                owners |= {(layer, built.planned[layer].encoding): len(candidates) for layer in fresh}
                runner = stack.enter_context(job.runtime.load(built.model))[signature]
                candidates.append(Candidate(runner, [layer.name for layer in fresh]))
        found = layer_sensitivities(
            reference, entry_point(job.model, signature), layers, candidates, baseline.samples, baseline.outputs,
            cumulative=False, count=max(_SAMPLES, affordable_count(reference, layers, feeds)), runs=_RUNS,
            progress=job.progress,
        )  # fmt: skip
    known = {
        (layer, encoding): np.minimum([each.outputs[output] for output in baseline.outputs], _LOUDEST)
        for (layer, encoding), owner in owners.items()
        if (each := found[owner].get(layer.name)) and each.outputs
    }
    return settled, [{x: known[x, c.encoding] for x, c in plan.items() if (x, c.encoding) in known} for plan in settled]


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

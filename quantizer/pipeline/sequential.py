"""Calibrating each layer on what the quantized layers before it really give, so that it makes up for their error.

It costs about twice the time of calibrating on the float model, and measures better only where convolutions have
4 bits.
"""

from collections.abc import Mapping

import numpy as np

from quantizer.calibration.walk import Walk
from quantizer.core.encoding import UNCHANGED
from quantizer.core.layers import Layer, Weight
from quantizer.formats.opening import entry_point
from quantizer.numerics import hessian
from quantizer.numerics.encoded import Encoded
from quantizer.pipeline import planning
from quantizer.pipeline.encoding.encoder import encode_refitted
from quantizer.pipeline.encoding.streaming import Form
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.rewriting import Built, preview
from quantizer.pipeline.stages import build, weight_forms

#: Each layer takes a rewrite of the model, which is quadratic, and the whole is held in memory.
MAX_LAYERS = 1500
MAX_ELEMENTS = 1 << 28


def applies(job: Job, choices: Choices) -> bool:
    layers = job.model.layers
    return (
        job.calibrator is not None
        and not job.calibrator.samples.stateful
        and len(job.calibrator.samples.by_signature()) == 1
        and job.recipe.statistics != "float"
        and len(layers) <= MAX_LAYERS
        and sum(layer.elements for layer in layers) <= MAX_ELEMENTS
        and not any(choice.encoding.is_full_integer for choice in choices.values())
        and any(
            form.bits < 8 and form.method == "calibrated" and (weight.kernel_axes or job.recipe.statistics)
            for weight, form in weight_forms(job, choices).items()
        )
    )


def build_sequentially(job: Job, choices: Choices) -> Built:
    """Layers that cannot be calibrated this way, such as those inside loops, get the float model's statistics."""
    layers, forms = job.model.layers, weight_forms(job, choices)
    groups = {layer: group for group in planning.sharing_groups(choices) for layer in group}
    ready: dict[Weight, Encoded] = {}
    assert job.calibrator
    signature = next(iter(job.calibrator.samples)).calls[-1].signature
    with np.errstate(all="ignore"):
        walk = Walk(job.reference[signature], entry_point(job.model, signature), layers, job.calibrator.typical_samples)
        for done, layer in enumerate(layers):
            job.progress("Calibrating layer by layer", done, len(layers))
            if layer not in choices or choices[layer].encoding == UNCHANGED or not walk.reaches(layer):
                walk.step(layer)
                continue
            if len(groups[layer]) == 1 and layer.operand and _can_refit(layer.weights[0], forms):
                weight, inputs = layer.weights[0], walk.unfolded(layer.operand)
                if encoded := encode_refitted(weight, forms[weight], inputs, layer.operand.corrects_bias):
                    ready[weight] = encoded
            _step_quantized(job, walk, layer, {member: choices[member] for member in groups[layer]}, ready)
    return build(job, choices, ready)


def _can_refit(weight: Weight, forms: Mapping[Weight, Form]) -> bool:
    return forms[weight].method == "calibrated" and weight.size // weight.channels <= hessian.MAX_COLUMNS


def _step_quantized(job: Job, walk: Walk, layer: Layer, group: Choices, ready: dict[Weight, Encoded]) -> None:
    # A layer that needs a pass of its own over the samples is stepped in float, and calibrated with the rest after.
    forms = {weight: form for weight, form in weight_forms(job, group).items() if weight not in ready}
    job.encoder.encode(item for item in forms.items() if item[1].method != "calibrated")
    if any(form.method == "calibrated" or (weight, form) in job.encoder.refused for weight, form in forms.items()):
        walk.step(layer)
        return
    weights = {w: ready.get(w) or job.encoder.encoded[w, forms[w]] for member in group for w in member.weights}
    with job.runtime.load(preview(job.model, job.target, group, weights)) as quantized:
        walk.step(layer, quantized[walk.signature])

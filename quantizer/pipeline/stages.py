"""The stages in order: plan, calibrate and encode, rewrite."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from quantizer.core.encoding import FLOAT16, UNCHANGED, Encoding, Rounding
from quantizer.core.layers import Weight
from quantizer.numerics.encoded import Encoded
from quantizer.pipeline import planning
from quantizer.pipeline.encoding.streaming import Form
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.rewriting import Built, rewrite


def default_choices(job: Job) -> Choices:
    wanted = {layer: request.choice for layer, request in job.requests.items()}
    return planning.plan(job.model, wanted, job.target)


def weight_forms(job: Job, choices: Choices) -> dict[Weight, Form]:
    """How each weight is to be stored and rounded. A shared one is rounded as its first layer asks."""
    roundings = {weight: job.requests[layer].rounding for layer in reversed(choices) for weight in layer.weights}
    changed = [(layer, choice.encoding) for layer, choice in choices.items() if choice.encoding != UNCHANGED]
    forms = {weight: _form(job, weight, x, roundings[weight]) for layer, x in changed for weight in layer.weights}
    for layer, encoding in changed:
        for use in layer.uses:
            if axes := job.target.paired_axes(layer, use, encoding):
                forms[use.weight] = replace(forms[use.weight], paired_axes=axes)
    return forms


def _form(job: Job, weight: Weight, encoding: Encoding, rounding: Rounding) -> Form:
    if encoding == FLOAT16:
        return Form(16)
    storage = encoding.bits, encoding.granularity, encoding.block_size
    if rounding == "nearest" or rounding == "balanced":
        return Form(*storage, rounding)
    if operands := job.calibrator and job.calibrator.operands.get(weight):
        # Smoothing lowers the activations' noise, which does not count beside that of narrower weights.
        may_smooth = (encoding.scheme, encoding.bits, len(operands)) == ("hybrid", 8, 1) and operands[0].rescales_input
        return Form(*storage, "calibrated", may_smooth)
    # At 8 bits, balancing gains nothing on dense layers and tables, which are most of a large model.
    return Form(*storage, "balanced" if weight.kernel_axes or encoding.bits < 8 else "nearest")


def encode_together(job: Job, plans: Iterable[Choices]) -> None:
    """Encode the weights of several plans ahead of `build`, so that the samples are run once for all of them."""
    job.encoder.encode(task for choices in plans for task in weight_forms(job, choices).items())


def build(job: Job, choices: Choices, ready: Mapping[Weight, Encoded] | None = None) -> Built:
    """`ready` holds weights that were calibrated for these choices alone."""
    ready, refusals = ready or {}, dict[Weight, str]()
    while True:
        forms = weight_forms(job, choices)
        tasks = [(weight, form) for weight, form in forms.items() if weight not in ready]
        job.encoder.encode(tasks)
        refused = {task[0]: job.encoder.refused[task] for task in tasks if task in job.encoder.refused}
        if not refused:
            break
        choices, refusals = planning.after_refusals(job.model, choices, refused, job.target), refusals | refused
    weights = {weight: ready.get(weight) or job.encoder.encoded[weight, form] for weight, form in forms.items()}
    calibrator = job.calibrator
    built = rewrite(job, choices, weights, lambda: calibrator.within(job.recipe.ranges) if calibrator else {})
    warnings = [
        f"weight '{weight.name}' was left as it was: {why}" for weight, why in refusals.items() if weight not in forms
    ]
    return replace(built, warnings=(*warnings, *built.warnings), is_sequential=bool(ready))

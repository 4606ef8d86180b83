"""The stages in order: plan, calibrate and encode, rewrite."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from quantizer.core.layers import Weight
from quantizer.numerics.encoded import Encoded
from quantizer.pipeline import planning
from quantizer.pipeline.forms import weight_forms
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.rewriting import Built, rewrite


def encode_together(job: Job, plans: Iterable[Choices]) -> None:
    """Encode the weights of several plans ahead of `build`, so that the samples are run once for all of them."""
    job.encode(task for choices in plans for task in weight_forms(job, choices).items())


def build(job: Job, choices: Choices, ready: Mapping[Weight, Encoded] | None = None) -> Built:
    """`ready` holds weights that were calibrated for these choices alone."""
    ready, refusals = ready or {}, dict[Weight, str]()
    while True:
        forms = weight_forms(job, choices)
        tasks = [(weight, form) for weight, form in forms.items() if weight not in ready]
        job.encode(tasks)
        refused = {task[0]: job.encoder.refused[task] for task in tasks if task in job.encoder.refused}
        if not refused:
            break
        choices, refusals = planning.after_refusals(job.model, choices, refused, job.target), refusals | refused
    weights = {weight: ready.get(weight) or job.encoder.encoded[weight, form] for weight, form in forms.items()}
    built = rewrite(job, choices, weights)
    warnings = [
        f"weight '{weight.name}' was left as it was: {why}" for weight, why in refusals.items() if weight not in forms
    ]
    return replace(built, warnings=(*warnings, *built.warnings), is_sequential=bool(ready))

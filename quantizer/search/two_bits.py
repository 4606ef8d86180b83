"""When a search may use int2 although the user did not name it.

It costs one more encoding of every weight and needs a recent runtime, and a layer seldom bears it. So it is tried only
for a size that int4 hardly reaches, and only where samples will show what it did.
"""

from dataclasses import replace

from quantizer.core.encoding import UNCHANGED
from quantizer.pipeline import planning
from quantizer.pipeline.job import Job

#: Not tuned. It covers the error of the estimate, and lets int2 in a few layers pay for int8 in a few others.
_NEAR_INT4 = 1.05


def with_two_bits(job: Job, max_size: int | None, is_measured: bool) -> Job:
    """The job to find candidates with. Each layer's default is in its request, so only the ladder changes."""
    settings, target = job.recipe.settings, job.target
    if max_size is None or not is_measured or settings.bits or not settings.encoding().has_integer_weights:
        return job
    lowest = next(planning.ladder(settings, target))
    wanted = {x: planning.open_choice(x, lowest, target) if y.is_open else y.choice for x, y in job.requests.items()}
    choices = {x: choice for x, choice in planning.plan(job.model, wanted, target).items() if x.weights}
    saved = sum(target.size(x, UNCHANGED) - target.size(x, choice.encoding) for x, choice in choices.items())
    if not lowest.is_packed or max_size > _NEAR_INT4 * (job.model.size - saved):
        return job
    return replace(job, recipe=replace(job.recipe, settings=replace(settings, bits=2)))

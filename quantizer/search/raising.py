"""The encodings that a repair may raise each layer to, with their costs and the noise that they make."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantizer.core.encoding import FLOAT16, UNCHANGED, Choice, Encoding
from quantizer.core.layers import Layer
from quantizer.data.samples import Samples
from quantizer.evaluation.outputs import Criterion
from quantizer.numerics import Array
from quantizer.pipeline import planning
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.recipe.rules import Settings
from quantizer.search.allocation import Options
from quantizer.search.candidates import Candidates
from quantizer.search.sensitivity import measured_noise

#: Over that of int8 weights, which is 43 dB where float16 gives 73. Not measuring it saves a third of the time.
_FLOAT16_NOISE = 1e-3
_RUNS = 160  # of the model, to rank its layers: half what a budget takes, so that a repair ends within a minute
RAISED = "raised, since it spoiled the check on generated samples"


def rungs(settings: Settings) -> list[Encoding]:
    """Those that contradict nothing that the user set."""
    base = settings.encoding()
    if settings.scheme or base.bits < 8:  # beside narrower weights, the activations' noise does not count
        return []
    is_integer_asked = settings.bits or settings.granularity or settings.block_size
    return [replace(base, scheme="weight-only"), *([] if is_integer_asked else [FLOAT16, UNCHANGED])]


def find_candidates(job: Job, planned: Choices, criteria: Sequence[Criterion], samples: Samples) -> Candidates:
    """Each group's first choice is its present one."""
    model, recipe = job.model, job.recipe
    may_rise = [x for x, choice in planned.items() if job.requests[x].is_open and choice.encoding.has_integer_weights]
    plans = [planned]
    for rung in rungs(recipe.settings):
        plans.append(planning.plan(model, planned | dict.fromkeys(may_rise, Choice(rung, RAISED)), job.target))
    plans[:2], (present, weight_only) = measured_noise(job, plans[:2], criteria, samples, _RUNS)
    silence = np.zeros(len(criteria))

    def noise(layer: Layer, encoding: Encoding) -> Array:
        if encoding == plans[0][layer].encoding:
            return present.get(layer, silence)
        share = 1 if encoding.has_integer_weights else _FLOAT16_NOISE if encoding == FLOAT16 else 0
        return weight_only.get(layer, present.get(layer, silence)) * share

    all_choices, all_options = [], []
    for group in planning.sharing_groups(planned):
        distinct: dict[tuple[Encoding, ...], Choices] = {}
        for plan in plans:
            distinct.setdefault(tuple(plan[x].encoding for x in group), {x: plan[x] for x in group})
        choices = list(distinct.values())
        costs = [sum(planning.price(job.target, recipe, x, c.encoding) for x, c in each.items()) for each in choices]
        noises = [sum((noise(x, c.encoding) for x, c in each.items()), silence) for each in choices]
        all_choices.append(choices)
        # No rung may look cheaper than the present one, or layers would be raised for no reason.
        all_options.append(Options(np.maximum(costs, costs[0] + np.arange(len(costs))), np.array(noises)))
    return Candidates(all_choices, all_options, 0)

"""The encodings that a budget may give each group of layers, with their costs and the noise that they make."""

from dataclasses import dataclass

import numpy as np

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.evaluation.measure import Baseline
from quantizer.numerics import Array
from quantizer.pipeline import planning
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.stages import default_choices, encode_together
from quantizer.search.allocation import Options
from quantizer.search.sensitivity import estimated_noise, measured_noise

_FOR_BUDGET = "to meet the budget"
_UNSEEN = "the samples do not reach it, so the budget does not cover it"


@dataclass(frozen=True)
class Candidates:
    """For each group of layers that share weights, its distinct choices and what each costs and loses."""

    choices: list[list[Choices]]
    options: list[Options]
    unseen: int  # layers that never ran


def find_candidates(job: Job, baseline: Baseline | None) -> Candidates:
    model, recipe = job.model, job.recipe
    rungs = planning.ladder(recipe.settings, job.target)
    plans = [planning.plan(model, _wanted(job, rung), job.target) for rung in rungs]
    encode_together(job, plans)
    plans, noises = measured_noise(job, plans, baseline) if baseline else estimated_noise(job, plans)
    default = default_choices(job)
    silence = np.zeros(len(baseline.outputs) if baseline else 1)
    all_choices, all_options, unseen = [], [], 0
    for group in planning.sharing_groups(job.requests):
        found: dict[tuple[Encoding, ...], tuple[Choices, Array]] = {}
        for rung, (plan, noise) in enumerate(zip(plans, noises, strict=True)):
            choices = {layer: _explained(plan[layer], default[layer]) for layer in group}
            changed = [layer for layer in group if plan[layer].encoding != UNCHANGED]
            # Every lossy encoding gets some noise, so that the strictest limit always leads to the float model.
            floor = 1e-15 * (len(plans) - rung) * bool(changed)
            total = sum((noise.get(layer, silence) for layer in changed), silence + floor)
            found.setdefault(tuple(plan[layer].encoding for layer in group), (choices, total))
        ran = any(layer in noise for noise in noises for layer in group)
        if not ran and any(layer.weights and default[layer].encoding != UNCHANGED for layer in group):
            unseen += len(group)
            found = {(): ({layer: Choice(default[layer].encoding, _UNSEEN) for layer in group}, silence)}
        all_choices.append([choices for choices, _ in found.values()])
        costs = [
            sum(planning.price(job.target, recipe, x, c.encoding) for x, c in each.items()) for each in all_choices[-1]
        ]
        all_options.append(Options(np.array(costs), np.array([noise for _, noise in found.values()])))
    return Candidates(all_choices, all_options, unseen)


def _wanted(job: Job, rung: Encoding) -> Choices:
    return {
        layer: Choice(planning.usual_for(layer, rung)) if request.is_open else request.choice
        for layer, request in job.requests.items()
    }


def _explained(choice: Choice, default: Choice) -> Choice:
    if choice.encoding == default.encoding:
        return default
    is_smaller = choice.encoding.bits < default.encoding.bits
    return choice if is_smaller else Choice(choice.encoding, _FOR_BUDGET)

"""The encodings that a budget may give each group of layers, with their costs and the noise that they make."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.evaluation.outputs import Criterion
from quantizer.numerics import Array
from quantizer.pipeline import planning
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.stages import default_choices, encode_together
from quantizer.recipe.rules import DEFAULT_BLOCK_SIZE
from quantizer.search.allocation import Options
from quantizer.search.sensitivity import estimated_noise, measured_noise

_SCHEMES = ("int8", "int16x8", "hybrid", "weight-only", "float16", "unchanged")
_FOR_BUDGET = "to meet the budget"
_UNSEEN = "the samples do not reach it, so the budget does not cover it"


@dataclass(frozen=True)
class Candidates:
    """For each group of layers that share weights, its distinct choices and what each costs and loses."""

    choices: list[list[Choices]]
    options: list[Options]
    unseen: int  # layers that never ran
    plans: Sequence[Choices] = ()  # that the choices come from: every layer on one rung of the ladder


def find_candidates(
    job: Job, criteria: Sequence[Criterion], spares_unjudged: bool = True, may_lower: bool = True
) -> Candidates:
    """Sensitivities come from the calibration samples, so that those held out have no part in the choice.

    No layer goes below its default unless `may_lower`, nor, with `spares_unjudged`, one that no criterion feels.
    """
    recipe, plans = job.recipe, encoded_plans(job)
    is_measured = bool(criteria and job.calibrator)
    plans, noises = measured_noise(job, plans, criteria) if is_measured else estimated_noise(job, plans)
    default, silence = default_choices(job), np.zeros(len(criteria) if is_measured else 1)
    all_choices, all_options, unseen = [], [], 0
    for group in planning.sharing_groups(job.requests):
        idle = [layer for layer in group if not any(layer in noise for noise in noises)]
        idle = [layer for layer in idle if layer.weights and default[layer].encoding != UNCHANGED]
        is_silent = not any(noise[layer].any() for noise in noises for layer in group if layer in noise)
        is_spared = (is_silent and spares_unjudged) or not job.guarded.isdisjoint(group)
        has_floor = bool(idle) or is_spared or not may_lower
        found: dict[tuple[Encoding, ...], tuple[Choices, Array]] = {}
        for rung, (plan, noise) in enumerate(zip(plans, noises, strict=True)):
            if has_floor and any(_fidelity(plan[x].encoding) < _fidelity(default[x].encoding) for x in group):
                continue
            choices = {layer: _explained(plan[layer], default[layer], layer in idle) for layer in group}
            changed = [layer for layer in group if plan[layer].encoding != UNCHANGED]
            # Every lossy encoding gets some noise, so that the strictest limit always leads to the float model.
            floor = 1e-15 * (len(plans) - rung) * bool(changed)
            total = sum((noise.get(layer, silence) for layer in changed), silence + floor)
            found.setdefault(tuple(plan[layer].encoding for layer in group), (choices, total))
        if not found or (idle and is_silent):
            found = {
                (): ({layer: _explained(default[layer], default[layer], layer in idle) for layer in group}, silence)
            }
        unseen += len(idle)
        all_choices.append([choices for choices, _ in found.values()])
        costs = [
            sum(planning.price(job.target, recipe, x, c.encoding) for x, c in each.items()) for each in all_choices[-1]
        ]
        all_options.append(Options(np.array(costs), np.array([noise for _, noise in found.values()])))
    return Candidates(all_choices, all_options, unseen, plans)


def encoded_plans(job: Job) -> list[Choices]:
    """A plan for each rung of the ladder. Their weights are encoded together, from one run of the samples."""
    plans = [planning.plan(job.model, _wanted(job, rung), job.target) for rung in _rungs(job)]
    encode_together(job, plans)
    return plans


def _rungs(job: Job) -> Iterator[Encoding]:
    """Unless told otherwise, a decoder may have blocks too, which are a far smaller step up than 8 bits."""
    settings = job.recipe.settings
    is_open = job.calibrator and job.calibrator.samples.decoder and not settings.granularity
    for rung in planning.ladder(settings, job.target):
        yield rung
        if is_open and rung.bits == 4 and rung.scheme == "hybrid" and rung.granularity == "channel":
            yield replace(rung, granularity="block", block_size=DEFAULT_BLOCK_SIZE)


def _fidelity(encoding: Encoding) -> tuple[int, int]:
    """Orders encodings from the lossiest."""
    return encoding.bits if encoding.has_integer_weights else 32, _SCHEMES.index(encoding.scheme)


def _wanted(job: Job, rung: Encoding) -> Choices:
    return {
        layer: planning.open_choice(layer, rung, job.target) if request.is_open else request.choice
        for layer, request in job.requests.items()
    }


def _explained(choice: Choice, default: Choice, is_idle: bool) -> Choice:
    if choice.encoding == default.encoding:
        return Choice(default.encoding, _UNSEEN) if is_idle else default
    is_smaller = choice.encoding.bits < default.encoding.bits
    return choice if is_smaller else Choice(choice.encoding, _FOR_BUDGET)

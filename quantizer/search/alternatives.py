"""The encodings that a search may give each group of layers, with the noise that each makes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.numerics import Array
from quantizer.pipeline import planning
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.recipe.rules import DEFAULT_BLOCK_SIZE
from quantizer.search.allocation import Picks
from quantizer.search.goal import Clause, Goal
from quantizer.search.sensitivity import layer_noise

_SCHEMES = ("int8", "int16x8", "hybrid", "weight-only", "float16", "unchanged")
#: Not tuned. It covers the error of the estimate, and lets int2 in a few layers pay for int8 in a few others.
_NEAR_INT4 = 1.05
_FOR_BUDGET = "to meet the budget"
_UNSEEN = "the samples do not reach it, so the budget does not cover it"
_PROMOTED = "raised, since it spoiled the check on {} samples"


@dataclass(frozen=True)
class Alternatives:
    """The distinct choices for each group of layers that share weights, from the lossiest."""

    choices: list[list[Choices]]
    noises: list[Array]  # for each group, (choices, the criteria of all clauses)
    columns: dict[Clause, slice]  # each clause's criteria among those
    start: Picks  # what the search set out from
    uniform: list[Picks]  # for each rung of the ladder, with every group that may be on it
    plans: Sequence[Choices]  # that the choices come from
    unseen: int  # the layers that never ran

    def of(self, picks: Picks) -> Choices:
        return {x: y for own, pick in zip(self.choices, picks, strict=True) for x, y in own[pick].items()}

    def noise(self, picks: Picks, clause: Clause) -> Array:
        own = (each[pick, self.columns[clause]] for each, pick in zip(self.noises, picks, strict=True))
        return sum(own, np.zeros(1))


def uniform_plans(job: Job, goal: Goal, start: Choices) -> Iterator[Choices]:
    """Yield a plan for each rung of the ladder, from the smallest. Each has every open layer on that rung."""
    is_generated = any(x.subject and x.subject.source for x in goal.clauses if not x.budget)
    reason = _FOR_BUDGET if goal.budget.is_given else _PROMOTED.format("generated" if is_generated else "calibration")
    for rung in _ladder(job, goal) if goal.budget.is_given else goal.promotions:
        plan = _uniform(job, rung)
        yield {layer: _explained(choice, start[layer], reason) for layer, choice in plan.items()}


def lowers_any(plan: Choices, start: Choices) -> bool:
    """Tell whether the plan gives any layer less precision than `start`, apart from those that were raised to float."""
    return any(_fidelity(plan[x]) < _fidelity(start[x]) for x in plan if start[x].encoding.has_integer_weights)


def find_alternatives(job: Job, goal: Goal, start: Choices) -> Alternatives:
    """Measure the layers' sensitivities. No layer goes below `start` unless the user's budget feels it."""
    clauses = [each for each in goal.clauses if each.budget or goal.promotions]
    plans, by_clause = layer_noise(job, [start, *uniform_plans(job, goal, start)], clauses)
    edges = [0, *itertools.accumulate(each.width for each in by_clause)]
    has_real_samples = any(not each.samples.is_generated for each in job.calibrators)
    budgeted = [each for clause, each in zip(clauses, by_clause, strict=True) if clause.budget]
    all_choices, all_noises, picks, unseen = [], [], [], 0
    for group in planning.sharing_groups(job.requests):
        felt = [y for each in budgeted for x in group for y in each.of(x).values()]
        changed = [x for x in group if x.weights and start[x].encoding != UNCHANGED]
        idle = [x for x in changed if budgeted and not any(each.of(x) for each in budgeted)]
        is_guarded = any(x in job.guarded or (job.requests[x].is_precaution and not has_real_samples) for x in group)
        is_spared = goal.spares_unjudged and not any(noise.any() for noise in felt)
        may_lower = bool(budgeted) and not (idle or is_guarded or is_spared)
        is_known = any(each.of(x) for each in by_clause for x in group) or not (changed and by_clause)
        own = [{x: plan[x] for x in group} for plan in (plans if is_known else plans[:1])]
        own = [x if may_lower or all(_fidelity(x[y]) >= _fidelity(own[0][y]) for y in group) else own[0] for x in own]
        own[0] |= {x: Choice(start[x].encoding, _UNSEEN) for x in idle}
        keys = [tuple(choice.encoding for choice in each.values()) for each in own]
        distinct = sorted(dict.fromkeys(keys), key=lambda key: [_fidelity(Choice(each)) for each in key])
        noises = [
            np.concatenate([np.zeros(0), *(x.total(zip(group, key, strict=True)) for x in by_clause)])
            for key in distinct
        ]
        # Every lossy encoding gets some noise, so that the strictest limit always leads to the float model.
        least = 1e-15 * np.arange(len(distinct))[::-1, None]
        all_noises.append(np.array(noises) + least)
        all_choices.append([own[keys.index(key)] for key in distinct])
        picks.append([distinct.index(keys[min(rung, len(keys) - 1)]) for rung in range(len(plans))])
        unseen += len(idle)
    first, *uniform = (tuple(each[rung] for each in picks) for rung in range(len(plans)))
    columns = {clause: slice(*ends) for clause, ends in zip(clauses, itertools.pairwise(edges), strict=True)}
    return Alternatives(all_choices, all_noises, columns, first, list(dict.fromkeys(uniform)), plans, unseen)


def _ladder(job: Job, goal: Goal) -> Iterator[Encoding]:
    """Unless told otherwise, a decoder may have blocks too, which are a far smaller step up than 8 bits."""
    settings = replace(job.recipe.settings, bits=2) if _needs_two_bits(job, goal) else job.recipe.settings
    is_decoder = any(each.samples.workload.logits for each in job.calibrators)
    for rung in planning.ladder(settings, job.target):
        yield rung
        if is_decoder and not settings.granularity and rung == Encoding("hybrid", 4):
            yield replace(rung, granularity="block", block_size=DEFAULT_BLOCK_SIZE)


def _needs_two_bits(job: Job, goal: Goal) -> bool:
    """int2 needs a recent runtime, and a layer seldom bears it. So unless the user names it, it is tried only for a
    size that int4 hardly reaches, and only where the user's samples, or those asked for, will show what it did."""
    settings, max_size = job.recipe.settings, goal.budget.max_size
    is_shown = any(x.budget and x.subject and (job.calibrators or not x.subject.source) for x in goal.clauses)
    lowest = next(planning.ladder(settings, job.target))
    if max_size is None or not is_shown or settings.bits or not lowest.is_packed:
        return False
    sizes = ((x, choice.encoding) for x, choice in _uniform(job, lowest).items() if x.weights)
    saved = sum(job.target.size(x, UNCHANGED) - job.target.size(x, encoding) for x, encoding in sizes)
    return max_size <= _NEAR_INT4 * (job.model.size - saved)


def _uniform(job: Job, rung: Encoding) -> Choices:
    wanted = {x: planning.open_choice(x, rung, job.target) if y.is_open else y.choice for x, y in job.requests.items()}
    return planning.plan(job.model, wanted, job.target)


def _fidelity(choice: Choice) -> tuple[int, int, bool]:
    """Return what orders encodings from the lossiest."""
    encoding = choice.encoding
    bits = encoding.bits if encoding.has_integer_weights else 32
    return bits, _SCHEMES.index(encoding.scheme), encoding.granularity == "block"


def _explained(choice: Choice, start: Choice, reason: str) -> Choice:
    if choice.encoding == start.encoding:
        return start
    return choice if choice.encoding.bits < start.encoding.bits else Choice(choice.encoding, reason)

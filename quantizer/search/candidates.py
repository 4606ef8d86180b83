"""The encodings that a budget may give each group of layers, with their costs and the noise that they make."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np

from quantizer.core.encoding import FLOAT16, UNCHANGED, Choice, Encoding
from quantizer.core.layers import Layer
from quantizer.core.target import Target
from quantizer.evaluation.measure import Baseline
from quantizer.evaluation.sensitivity import Candidate, affordable_count, layer_sensitivities
from quantizer.numerics import Array
from quantizer.numerics.snr import energies, relative_noise
from quantizer.pipeline import planning
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.recipe.rules import Settings
from quantizer.search.allocation import Options

#: The fewest samples that show each layer's effect, and how many runs of the model that may take in all.
_SAMPLES = 16
_RUNS = 320
#: Sizes this close count as equal, and the faster encoding wins.
_SLOWNESS = 0.01
#: In a full-integer model a raised layer costs time rather than bytes. It is priced as this many.
_RAISED_BYTES = {"int8": 0, "int16x8": 400, "other": 1000}
_LOUDEST = 1e6
_FOR_BUDGET = "to meet the budget"
_UNSEEN = "the samples do not reach it, so the budget does not cover it"

#: Relative noise in each output, by layer name.
Noises = Mapping[str, Array]


@dataclass(frozen=True)
class Candidates:
    """For each group of layers that share weights, its distinct choices and what each costs and loses."""

    choices: list[list[Choices]]
    options: list[Options]
    unseen: int  # layers that never ran


def find_candidates(job: Job, baseline: Baseline | None) -> Candidates:
    ladder = list(_ladder(job.recipe.settings, job.target))
    plans = [planning.plan(job.model, _wanted(job, rung), job.target) for rung in ladder]
    job.prepare(plans)
    plans, noises = _measured(job, plans, baseline) if baseline else _estimated(job, plans)
    default = job.default_plan()
    silence = np.zeros(len(baseline.outputs) if baseline else 1)
    all_choices, all_options, unseen = [], [], 0
    for group in planning.sharing_groups(job.requests):
        found: dict[tuple[Encoding, ...], tuple[Choices, Array]] = {}
        for rung, (plan, noise) in enumerate(zip(plans, noises, strict=True)):
            choices = {layer: _explained(plan[layer], default[layer]) for layer in group}
            changed = [layer for layer in group if plan[layer].encoding != UNCHANGED]
            # No lossy encoding is quite silent, so that the strictest limit always leads to the float model.
            floor = 1e-15 * (len(plans) - rung) * bool(changed)
            total = sum((noise.get(layer.name, silence) for layer in changed), silence + floor)
            found.setdefault(tuple(plan[layer].encoding for layer in group), (choices, total))
        ran = any(layer.name in noise for noise in noises for layer in group)
        if not ran and any(layer.weights and default[layer].encoding != UNCHANGED for layer in group):
            unseen += len(group)
            found = {(): ({layer: Choice(default[layer].encoding, _UNSEEN) for layer in group}, silence)}
        all_choices.append([choices for choices, _ in found.values()])
        costs = np.array([_cost(job, choices) for choices in all_choices[-1]])
        all_options.append(Options(costs, np.array([noise for _, noise in found.values()])))
    return Candidates(all_choices, all_options, unseen)


def _ladder(settings: Settings, target: Target) -> Iterator[Encoding]:
    """From the smallest encoding that the options allow to none at all."""
    base = settings.encoding()
    wide = replace(base, bits=8)
    if base.granularity == "block":
        wide = replace(wide, granularity="channel", block_size=0)
    if base.is_full_integer:
        yield from dict.fromkeys([base, wide, replace(wide, scheme="int16x8")])
        if target.runtime != "micro":  # which would dequantize the weights into its arena at every run
            yield replace(wide, scheme="weight-only")
    elif base.has_integer_weights:
        narrow = [] if settings.bits == 8 else [replace(base, bits=4)]
        yield from dict.fromkeys([*narrow, wide, replace(wide, scheme="weight-only"), FLOAT16])
    elif base == FLOAT16:
        yield FLOAT16
    yield UNCHANGED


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


def _cost(job: Job, choices: Choices) -> float:
    total = 0.0
    for layer, choice in choices.items():
        encoding = choice.encoding
        size = job.model.cost(layer, encoding) if layer.weights else 0
        # Hybrid is the fast form of a dense layer, and for a convolution only int4 is slower than float.
        is_dense = not any(weight.kernel_axes for weight in layer.weights)
        is_slow = encoding.scheme != "hybrid" if is_dense else encoding.bits == 4
        total += size * (1 + _SLOWNESS * is_slow)
        if job.recipe.settings.encoding().is_full_integer:
            total += _RAISED_BYTES.get(encoding.scheme, _RAISED_BYTES["other"]) * (1 + layer.elements / 10_000)
    return total


def _measured(job: Job, plans: Sequence[Choices], baseline: Baseline) -> tuple[list[Choices], list[Noises]]:
    """Each layer's effect on the outputs under each plan, were it the only one quantized."""
    seen: dict[tuple[Layer, Encoding], None] = {}
    settled, candidates, measured = [], [], []
    with ExitStack() as stack:
        for plan in plans:
            fresh = [x for x, c in plan.items() if c.encoding != UNCHANGED and (x, c.encoding) not in seen]
            built = job.build(plan) if fresh else None
            settled.append(built.planned if built else plan)
            if built:
                runner = stack.enter_context(closing(job.open_runner(built.model)))
                candidates.append(Candidate(runner, [layer.name for layer in fresh]))
                measured.append({layer.name: (layer, built.planned[layer].encoding) for layer in fresh})
                seen.update(dict.fromkeys(measured[-1].values()))
        count = max(_SAMPLES, affordable_count(job.runner, job.model.layers, next(iter(baseline.samples)).feeds))
        effects = layer_sensitivities(
            job.runner, job.entry, job.model.layers, candidates, baseline.samples, baseline.outputs,
            cumulative=False, count=count, runs=_RUNS, progress=job.progress,
        )  # fmt: skip
    known = {
        keys[name]: np.minimum([effect.outputs[output] for output in baseline.outputs], _LOUDEST)
        for keys, found in zip(measured, effects, strict=True)
        for name, effect in found.items()
        if effect.outputs
    }
    noises: list[Noises] = [
        {
            layer.name: known[layer, choice.encoding]
            for layer, choice in plan.items()
            if (layer, choice.encoding) in known
        }
        for plan in settled
    ]
    return settled, noises


def _estimated(job: Job, plans: Sequence[Choices]) -> tuple[list[Choices], list[Noises]]:
    """Without samples, each weight's own relative error has to stand for its effect."""
    settled = [job.build(plan).planned for plan in plans]
    errors: dict[object, float] = {}

    def error(layer: Layer, encoding: Encoding) -> Array:
        forms = [(weight, job.form(weight, encoding)) for weight in layer.weights]
        for key in forms:
            if key not in errors:
                errors[key] = relative_noise(*energies(key[0].load(), job.encoder.encoded[key].decode()))
        # A hybrid kernel also rounds its input to 8 bits, which costs about as much as int8 weights do.
        return np.array([sum(errors[key] for key in forms) + 5e-5 * (encoding.scheme == "hybrid")])

    noises: list[Noises] = [
        {layer.name: error(layer, choice.encoding) for layer, choice in plan.items() if choice.encoding != UNCHANGED}
        for plan in settled
    ]
    return settled, noises

"""The last stage: from each layer's choice and encoded weights to the quantized model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from quantizer.core.encoding import UNCHANGED
from quantizer.core.layers import Layer, Use, Weight
from quantizer.core.model import Model, Prepared, Rewritten
from quantizer.core.plan import AFFINE, ARGUMENTS, COMPUTED_WEIGHTS, VARIABLES, Applied, IntegerInputs, LayerPlan, Plan
from quantizer.core.target import Target
from quantizer.formats.float_passes import SMOOTHING
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.ranges import Distribution
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import NO_GAIN, Choices

_NOT_INTEGER = IntegerInputs()
_NOTES = {
    VARIABLES: "{} read(s) of variables that never change became constants.",
    COMPUTED_WEIGHTS: "{} layer(s) now store constants that the graph computed.",
    ARGUMENTS: "{} call(s) no longer pass weights to their subgraphs, which now hold them.",
    AFFINE: "{} normalization(s) or constant factors and offsets were folded into the layers before them.",
    SMOOTHING: "{} layer(s) now scale down their input's outliers first, and their weights make up for it.",
}


@dataclass(frozen=True, eq=False)
class Built:
    model: Model
    planned: Choices  # as asked, before the samples and each layer's neighbours had their say
    plan: tuple[LayerPlan, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    arena_bytes: int | None = None  # by the target's own rules, so that a search never depends on what is installed
    is_sequential: bool = False
    passes: tuple[Applied, ...] = ()


def rewrite(
    job: Job,
    choices: Choices,
    weights: Mapping[Weight, Encoded],
    distributions: Callable[[], Mapping[str, Distribution]],
) -> Built:
    model, original, target, prepared = job.model, job.original, job.target, job.prepared
    plan = Plan(target, choices, weights)
    may_grow = plan.is_integer or not target.folds_constants
    plan = model.decide(plan, distributions() if plan.is_integer else {})
    rewritten = model.rewrite(plan)
    if rewritten.model is model:
        rewritten, prepared = replace(rewritten, model=original), Prepared(original)
    elif not may_grow and rewritten.model.size >= original.size:
        # Each layer's cost is an estimate, and a tiny model's savings can be less than its error.
        choices = {x: c if c.encoding == UNCHANGED else NO_GAIN for x, c in choices.items()}
        plan, rewritten, prepared = Plan(target, choices), Rewritten(original), Prepared(original)
    passes = *prepared.passes, *_applied(plan)
    notes = *(_NOTES[x.name].format(len(x.layers)) for x in passes if x.name in _NOTES), *rewritten.notes
    warnings = *prepared.warnings, *plan.warnings, *rewritten.warnings
    return Built(rewritten.model, choices, _layer_plans(plan), warnings, notes, rewritten.arena_bytes, passes=passes)


def _applied(plan: Plan) -> list[Applied]:
    layers: dict[str, list[str]] = {}
    for step in plan.passes:
        layers.setdefault(step.name, []).extend([step.layer.name] if step.layer else [])
    return [Applied(name, tuple(names)) for name, names in layers.items()]


def preview(model: Model, target: Target, choices: Choices, weights: Mapping[Weight, Encoded]) -> Model:
    """The model with just these layers quantized, even where that saves nothing. None may be full-integer."""
    return model.rewrite(model.decide(Plan(target, choices, weights), {})).model


def _layer_plans(plan: Plan) -> tuple[LayerPlan, ...]:
    """Each stored copy of a weight counts for the first layer that reads it."""
    rows, originals, copies = [], set[Weight](), set[tuple[Weight, object]]()
    for layer, choice in plan.choices.items():
        before = sum(weight.stored_bytes for weight in layer.weights if weight not in originals)
        originals.update(layer.weights)
        after, roundings = 0, []
        for use in layer.uses:
            copy, size, rounding = _as_stored(plan, layer, use)
            after += 0 if (use.weight, copy) in copies else size
            copies.add((use.weight, copy))
            roundings.append(rounding)
        name, rounding = layer.name, roundings[0] if roundings else None
        rows.append(
            LayerPlan(name, layer.operator, choice.encoding, choice.reason, rounding, layer.elements, before, after)
        )
    return tuple(rows)


def _as_stored(plan: Plan, layer: Layer, use: Use) -> tuple[object, int, str | None]:
    """What identifies the copy of the weight that the layer will read, its bytes, and how it was rounded."""
    weight, inputs = use.weight, plan.integer.get(layer, _NOT_INTEGER)
    if plan.choices[layer].encoding == UNCHANGED:
        return None, weight.stored_bytes, None
    if qparams := inputs.qparams.get(use.position):
        return qparams, weight.size * qparams.bits // 8 + 4, "nearest"
    encoded = inputs.weights.get(use.position) or plan.weights[weight]
    # The scales of blocks are float16.
    scales = 0 if encoded.scales is None else encoded.scales.size * (2 if encoded.scales.ndim == 2 else 4)
    size = inputs.sparse.get(use.position, len(encoded.data)) + scales
    return encoded, size, encoded.rounding

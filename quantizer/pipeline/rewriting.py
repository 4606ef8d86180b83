"""The last stage: from each layer's choice and encoded weights to the quantized model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from quantizer.core.encoding import UNCHANGED
from quantizer.core.layers import Layer, Use, Weight
from quantizer.core.model import Model, Prepared
from quantizer.core.plan import (
    AFFINE,
    ARGUMENTS,
    COMPUTED_WEIGHTS,
    EQUALIZATION,
    GELU,
    HALF_RANGE,
    UNFUSING,
    VARIABLES,
    Applied,
    IntegerInputs,
    LayerPlan,
    Plan,
)
from quantizer.core.target import Target
from quantizer.graph.float_passes import ROTATION, SMOOTHING
from quantizer.graph.qat_ranges import qat_ranges
from quantizer.numerics.encoded import Encoded
from quantizer.pipeline.added_layers import with_added_layers
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import NO_GAIN, Choices
from quantizer.pipeline.qat import as_written

_NOT_INTEGER = IntegerInputs()
_HAS_RANGES = "It computes in float. Where activations have trained 8-bit ranges, --scheme int8 needs no data."
_NOTES = {
    VARIABLES: "{} read(s) of variables that never change became constants.",
    COMPUTED_WEIGHTS: "{} layer(s) now store constants that the graph computed.",
    ARGUMENTS: "{} call(s) no longer pass weights to their subgraphs, which now hold them.",
    AFFINE: "{} normalization(s) or constant factors and offsets were folded into the layers before them.",
    UNFUSING: "{} fused operator(s) were taken apart, so that their products can be quantized.",
    GELU: "{} GELU(s) were written out in operators that the target has.",
    EQUALIZATION: "Activations were equalized: {} layer(s) now bring their channels to a like range, or undo that.",
    HALF_RANGE: "{} layer(s) were rescaled by powers of two, so that float16 holds the values between them.",
    SMOOTHING: "{} layer(s) now scale down their input's outliers first, and their weights make up for it.",
    ROTATION: "{} layer(s) now store their weights under a Hadamard rotation, which is undone as the model runs.",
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
) -> Built:
    model, original, target, prepared = job.model, job.original, job.target, job.prepared
    if job.reaches:
        from quantizer.pipeline.half_precision import with_safe_bases

        weights = with_safe_bases(job, weights)
    generated = {weight for each in job.calibrators if each.samples.is_generated for weight in each.operands}
    fitted = frozenset(x for x, each in weights.items() if x in generated and each.rounding == "calibrated")
    plan = Plan(target, with_added_layers(job, choices), weights, fitted=fitted)
    may_grow = plan.is_integer or not target.folds_constants
    ranges = {**job.distributions(), **qat_ranges(model)} if plan.is_integer else {}
    if target.has_integer_ends:
        from quantizer.pipeline.ports import pixel_ranges, tied_states

        states, shared = tied_states(job, ranges)
        plan, ranges = replace(plan, states=states), ranges | shared | pixel_ranges(job)
    plan = model.decide(plan, ranges)
    rewritten = model.rewrite(plan)
    # With nothing more to gain, the result is the user's own file, unless preparing has stored its trained codes.
    least = prepared if prepared.qat_layers else Prepared(original)
    if rewritten.model is model:
        rewritten, prepared = replace(rewritten, model=least.model), least
    elif not may_grow and rewritten.model.size >= least.model.size:
        # Each layer's cost is an estimate, and a tiny model's savings can be less than its error.
        choices = {x: c if c.encoding == UNCHANGED else NO_GAIN for x, c in choices.items()}
        plan, prepared = Plan(target, choices), least
        rewritten = least.model.rewrite(least.model.decide(Plan(target), {}))  # a target may need float passes even so
    passes = *prepared.passes, *_applied(plan)
    notes = *(_NOTES[x.name].format(len(x.layers)) for x in passes if x.name in _NOTES), *rewritten.notes
    if prepared.qat_layers and not plan.is_integer:
        notes = *[_HAS_RANGES] * any(layer.operator in ("QUANTIZE", "FAKE_QUANT") for layer in model.layers), *notes
    warnings = *prepared.warnings, *plan.warnings, *rewritten.warnings
    warnings += () if job.calibrators else tuple(_lacking_ranges(choices, plan, ranges))
    return Built(
        rewritten.model, choices, _layer_plans(job, plan), warnings, notes, rewritten.arena_bytes, passes=passes
    )


def _lacking_ranges(choices: Choices, plan: Plan, ranges: Collection[str]) -> Iterator[str]:
    asked = (layer for layer, choice in choices.items() if layer.weights and choice.encoding.is_full_integer)
    if left := [x for x in asked if x not in plan.integer and any(y not in ranges for y in (*x.inputs, *x.outputs))]:
        yield (
            f"{len(left)} layer(s), such as {left[0].name}, compute in float, since training gave their activations "
            "no range; --data would calibrate those"
        )


def _applied(plan: Plan) -> list[Applied]:
    layers: dict[str, list[str]] = {}
    for step in plan.passes:
        layers.setdefault(step.name, []).extend([step.layer.name] if step.layer else [])
    return [Applied(name, tuple(names)) for name, names in layers.items()]


def preview(
    part: Model, target: Target, choices: Choices, weights: Mapping[Weight, Encoded], layers: Sequence[Layer]
) -> Model:
    """An excerpt with those of these layers quantized whose weights are at hand. None may be full-integer."""
    twins, own, encoded = {layer.outputs: layer for layer in part.layers}, Choices(), dict[Weight, Encoded]()
    for layer in layers:
        twin = twins.get(layer.outputs)
        is_ready = layer in choices and layer.weights and all(weight in weights for weight in layer.weights)
        pairs = list(zip(twin.weights, layer.weights, strict=False)) if twin and is_ready else []
        found = {ours: each for ours, theirs in pairs if (each := _stored_as(weights[theirs], ours))}
        if twin and found and len(found) == len(layer.weights):
            own[twin] = choices[layer]
            encoded |= found
    return part.rewrite(part.decide(Plan(target, own, encoded), {})).model


def _stored_as(encoded: Encoded, weight: Weight) -> Encoded | None:
    """Without its table, a tied head is stored the other way round."""
    if (encoded.shape, encoded.channel_axis) == (weight.shape, weight.channel_axis):
        return encoded
    is_turned = len(weight.shape) == 2 and (encoded.shape[::-1], 1 - encoded.channel_axis) == (
        weight.shape,
        weight.channel_axis,
    )
    return encoded.transposed() if is_turned else None


def _layer_plans(job: Job, plan: Plan) -> tuple[LayerPlan, ...]:
    """Each stored copy of a weight counts for the first layer that reads it."""
    rows, originals, copies = [], set[Weight](), set[tuple[Weight, object]]()
    floats = {
        layer.name: layer.weights
        for layer in job.original.layers
        if job.is_equalized or layer.name in job.prepared.qat_layers
    }
    for layer, planned in plan.choices.items():
        choice, weights = as_written(job.prepared, layer, planned), floats.get(layer.name) or layer.weights
        before = sum(weight.stored_bytes for weight in weights if weight not in originals)
        originals.update(weights)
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
    encoding = plan.choices[layer].encoding
    is_float16 = encoding.granularity == "block" or plan.target.truncates_scales(layer, encoding)
    scales = 0 if encoded.scales is None else encoded.scales.size * (2 if is_float16 else 4)
    size = inputs.sparse.get(use.position, len(encoded.data)) + scales
    return encoded, size, encoded.rounding

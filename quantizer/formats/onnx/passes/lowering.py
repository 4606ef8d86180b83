"""Completes a plan, and carries it out."""

from collections.abc import Mapping
from dataclasses import replace

from quantizer.core.encoding import UNCHANGED, Choice
from quantizer.core.layers import Layer, Weight
from quantizer.core.plan import Plan
from quantizer.formats.onnx.file.stored import Stored
from quantizer.formats.onnx.layers import Layers, Place
from quantizer.formats.onnx.passes import qdq
from quantizer.formats.onnx.passes.draft import Draft
from quantizer.formats.onnx.passes.float import rotation, smoothing
from quantizer.formats.onnx.passes.weights import WeightsPass
from quantizer.graph.float_passes import FloatPass, Schedule, basis_steps
from quantizer.numerics.ranges import Distribution
from quantizer.targets.onnxruntime import is_multiplied

_FLOAT_PASSES: tuple[FloatPass, ...] = (smoothing, rotation)


def decide(places: Mapping[Layer, Place], plan: Plan, distributions: Mapping[str, Distribution]) -> Plan:
    choices = dict(plan.choices)
    asked = {x: place for x, place in places.items() if x in choices and choices[x].encoding.is_full_integer}
    reasons = {layer: qdq.why_uncalibrated(place, distributions) for layer, place in asked.items()}
    able = set(qdq.integer_layers(place for layer, place in asked.items() if not reasons[layer]))
    for layer, place in asked.items():
        if place not in able:
            encoding = replace(choices[layer].encoding, scheme="weight-only") if place.uses else UNCHANGED
            choices[layer] = Choice(encoding, reasons[layer] or "its inputs are float")
    plan = replace(plan, choices=choices, integer={}, activations={})
    qdq.decide({layer: place for layer, place in asked.items() if place in able}, plan, distributions)
    plan = replace(plan, unsigned=_without_headroom(plan))
    found = (distributions[label] for layer in plan.integer for label in qdq.needed_labels(places[layer]))
    if ignored := list(dict.fromkeys(name for distribution in found for name in distribution.ignored)):
        warning = f"{len(ignored)} sample(s) far outside the others' range set no scale, such as {ignored[0]}"
        plan = replace(plan, warnings=(warning,))
    return plan.with_steps(*basis_steps(plan))


def _without_headroom(plan: Plan) -> frozenset[Weight]:
    """Return the weights whose codes some kernel that multiplies them could saturate on, if they were signed."""
    return frozenset(
        weight
        for layer, encoding in plan.changed()
        if is_multiplied(encoding)
        for use in layer.uses
        if plan.target.paired_axes(layer, use, encoding) not in ((), plan.weights[use.weight].paired_axes)
        for weight in layer.weights  # an LSTM takes both of its matrices in one type
    )


def rewrite(layers: Layers, places: Mapping[Layer, Place], plan: Plan) -> tuple[Stored, list[str]]:
    """Carry out a plan. `layers` may be those of an upgraded model; `places` then tells where the plan's layers lie."""
    draft = Draft(layers.model)
    # In running order, since layers that read one input share the nodes that quantize it.
    plan = replace(plan, choices={layer: plan.choices[layer] for layer in places if layer in plan.choices})
    schedule = Schedule(_FLOAT_PASSES, plan, draft, places)
    weights = WeightsPass(draft, plan, places, schedule)
    for layer, encoding in plan.changed():
        if not encoding.is_full_integer:
            weights.apply(places[layer])
    if plan.integer:
        qdq.Qdq(draft, weights).apply(plan, places)
    schedule.apply_rest()
    weights.drop_float_weights(layers.constants)
    return draft.finish(), draft.warnings

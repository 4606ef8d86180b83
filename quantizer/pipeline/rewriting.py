"""The last stage: from each layer's choice and encoded weights to the quantized model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from quantizer.core.encoding import UNCHANGED, Choice
from quantizer.core.layers import Layer, Weight
from quantizer.core.model import Model, Rewritten
from quantizer.core.plan import Changes, LayerPlan
from quantizer.core.target import Target
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.ranges import Distribution
from quantizer.pipeline.encoding.streaming import Form
from quantizer.pipeline.planning import NO_GAIN, Choices


@dataclass(frozen=True)
class Built:
    model: Model
    planned: Choices  # what the rewrite was asked for
    plan: tuple[LayerPlan, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    is_sequential: bool = False


def rewrite(
    model: Model,
    target: Target,
    choices: Choices,
    forms: Mapping[Weight, Form],
    weights: Mapping[Weight, Encoded],
    distributions: Callable[[], Mapping[str, Distribution]],
) -> Built:
    encodings = {layer: choice.encoding for layer, choice in choices.items()}
    is_integer = target.has_integer_ends or any(encoding.is_full_integer for encoding in encodings.values())
    rewritten = model.rewrite(Changes(encodings, weights, target, distributions() if is_integer else {}))
    must_shrink = not is_integer and target.folds_constants and rewritten.model is not model
    if must_shrink and rewritten.model.size >= model.size:
        # Each layer's cost is an estimate, and a tiny model's savings can be less than its error.
        choices = {x: c if c.encoding == UNCHANGED else NO_GAIN for x, c in choices.items()}
        rewritten = Rewritten(model)
    counted: set[Weight] = set()
    plan = tuple(_layer_plan(x, rewritten.overruled.get(x, choice), forms, counted) for x, choice in choices.items())
    smoothed = sum(encoded.input_factors is not None for encoded in weights.values())
    notes = [f"{smoothed} layer(s) now scale down their input's outliers first, and their weights make up for it."]
    return Built(rewritten.model, choices, plan, rewritten.warnings, (*notes[: bool(smoothed)], *rewritten.notes))


def preview(model: Model, target: Target, choices: Choices, weights: Mapping[Weight, Encoded]) -> Model:
    """The model with just these layers quantized, even where that saves nothing. None may be full-integer."""
    return model.rewrite(Changes({layer: choice.encoding for layer, choice in choices.items()}, weights, target)).model


def _layer_plan(layer: Layer, choice: Choice, forms: Mapping[Weight, Form], counted: set[Weight]) -> LayerPlan:
    """A shared weight's bytes count for the first layer that reads it."""
    before = after = 0
    rounding = None
    for weight in layer.weights:
        form = forms.get(weight) if choice.encoding != UNCHANGED else None
        rounding = form.method if form and form.bits < 16 else None
        if weight not in counted:
            counted.add(weight)
            before += weight.stored_bytes
            after += form.length(weight) + form.scale_bytes(weight) if form else weight.stored_bytes
    return LayerPlan(
        layer.name, layer.operator, choice.encoding, choice.reason, rounding, layer.elements, before, after
    )

"""From what the user asked to what each layer gets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from quantizer.core.encoding import FLOAT16, UNCHANGED, Choice, Encoding, Rotation, Rounding
from quantizer.core.layers import Layer, Weight
from quantizer.core.model import Model
from quantizer.core.target import Target
from quantizer.pipeline.precise_layers import choosing_layers, fixed_transforms, folded_scalers, stream_starts
from quantizer.recipe.matching import match_rules
from quantizer.recipe.rules import DEFAULT_MIN_ELEMENTS, Recipe, Rule, Settings

Choices = dict[Layer, Choice]
NO_GAIN = Choice(UNCHANGED, "would make the file larger")
UNFIT = Choice(UNCHANGED, "no integer kernel takes the zero points or scales that it was trained with")
_SHARED = "shares a weight with a layer that cannot take it"


@dataclass(frozen=True, slots=True)
class Request:
    """What the options and the rules ask for one layer."""

    choice: Choice
    rounding: Rounding
    is_open: bool  # whether a budget may give it another encoding
    rotation: Rotation = "auto"
    is_precaution: bool = False  # whether only real samples can show that it bears less


def requests(model: Model, recipe: Recipe, target: Target, original: Model | None = None) -> dict[Layer, Request]:
    """For the layers with weights and, where arithmetic is to be in integers, for the others too.

    `original` is what the model was prepared from.
    """
    named = _as_named(model, original) if recipe.rules and original and original is not model else model.layers
    rules = {layer.name: rule for layer, rule in match_rules(recipe.rules, named).items()}

    @cache
    def resolved(own: Settings | None) -> tuple[Settings, Encoding]:
        settings = own.over(recipe.settings) if own else recipe.settings
        return settings, settings.encoding()

    is_integer = resolved(None)[1].is_full_integer
    result = {}
    for layer in model.layers:
        rule = rules.get(layer.name)
        settings, encoding = resolved(rule and rule.settings)
        if layer.weights or is_integer or encoding.is_full_integer:
            request = _request(layer, rule, settings, encoding, target)
            result[layer] = replace(request, rotation=settings.rotation) if settings.rotation else request
    wanted = {layer: request.choice.encoding for layer, request in result.items() if request.is_open}
    for layer, choice in folded_scalers(model, wanted, target).items():
        result[layer] = replace(result[layer], choice=choice, is_precaution=True)
    for layer, choice in stream_starts(model, wanted, target).items():
        result[layer] = replace(result[layer], choice=choice)
    for layer, choice in (fixed_transforms(wanted) | choosing_layers(model, wanted, target)).items():
        result[layer] = replace(result[layer], choice=choice, is_open=False)
    return result


def _as_named(model: Model, original: Model) -> list[Layer]:
    """The layers as the user's file has them, and also under whatever names preparing gave them."""
    layers = {layer.name: layer for layer in original.layers}
    for layer in model.layers:
        old = layers.get(layer.name, layer)
        layers[layer.name] = replace(old, aliases=tuple(dict.fromkeys([*old.aliases, *layer.aliases])))
    return list(layers.values())


def _request(layer: Layer, rule: Rule | None, settings: Settings, encoding: Encoding, target: Target) -> Request:
    rounding = settings.rounding or "auto"
    least = DEFAULT_MIN_ELEMENTS if settings.min_elements is None else settings.min_elements
    if encoding == UNCHANGED:
        reason = "--skip" if rule and rule.origin == "--skip" else "the recipe"
        return Request(Choice(UNCHANGED, f"left alone by {reason}"), rounding, False)
    if not encoding.is_full_integer and layer.weights and not layer.fixed and layer.elements < least:
        return Request(Choice(UNCHANGED, f"fewer than {least:,} elements (--min-elements)"), rounding, False)
    if not (rule and (rule.settings.scheme or rule.settings.bits)):
        return Request(open_choice(layer, encoding, target), rounding, True)
    return Request(Choice(encoding if rule.settings.scheme else usual_for(layer, encoding)), rounding, False)


def open_choice(layer: Layer, encoding: Encoding, target: Target) -> Choice:
    """What an encoding means for a layer whose scheme and bits no rule sets."""
    fast = target.faster(layer, encoding)
    return Choice(usual_for(layer, fast.encoding), fast.reason)


def usual_for(layer: Layer, encoding: Encoding) -> Encoding:
    """Depthwise layers are weight-only, which measures both faster and more accurate than hybrid."""
    return replace(encoding, scheme="weight-only") if layer.is_depthwise and encoding.scheme == "hybrid" else encoding


def sharing_groups(layers: Iterable[Layer]) -> list[list[Layer]]:
    """The layers, in groups that are joined by shared weights."""
    readers: dict[Weight, list[Layer]] = {}
    layers = list(layers)
    for layer in layers:
        for weight in layer.weights:
            readers.setdefault(weight, []).append(layer)
    groups, seen = [], set()
    for layer in layers:
        if layer not in seen:
            seen.add(layer)
            groups.append(group := [layer])
            for member in group:
                for other in (other for weight in member.weights for other in readers.pop(weight, ())):
                    if other not in seen:
                        seen.add(other)
                        group.append(other)
    return groups


def plan(model: Model, wanted: Mapping[Layer, Choice], target: Target) -> Choices:
    choices: Choices = dict(wanted)
    for group in sharing_groups(wanted):
        choices.update(settle(model, {layer: wanted[layer] for layer in group}, target))
    return choices


def settle(model: Model, wanted: Choices, target: Target) -> Choices:
    """What a group of layers gets, so that each is right on the target and their weights are stored once."""
    choices = {layer: _nearest(model, layer, choice, target) for layer, choice in wanted.items()}
    # Every step is a fallback, so this ends.
    while len(choices) > 1 and (steps := _steps_to_agree(choices)):
        for layer, encoding in steps.items():
            choices[layer] = _nearest(model, layer, Choice(encoding, _SHARED), target)
    changed = {layer: choice.encoding for layer, choice in choices.items() if choice.encoding != UNCHANGED}
    if changed and not any(encoding.is_full_integer for encoding in changed.values()):
        saved = sum(target.size(layer, UNCHANGED) - target.size(layer, x) for layer, x in changed.items())
        if saved <= 0:
            choices.update(dict.fromkeys(changed, NO_GAIN))
    return choices


def _nearest(model: Model, layer: Layer, wanted: Choice, target: Target) -> Choice:
    encoding = wanted.encoding
    if encoding == UNCHANGED:
        return Choice(UNCHANGED, wanted.reason if wanted == UNFIT else layer.fixed or wanted.reason)
    if not encoding.is_full_integer and (layer.fixed or not layer.weights):
        return Choice(UNCHANGED, layer.fixed or wanted.reason)
    found = model.choose(layer, encoding, target)
    if found.encoding == FLOAT16 == layer.encoding:
        return Choice(UNCHANGED, found.reason or "already float16")
    return Choice(found.encoding, found.reason or wanted.reason)


def _steps_to_agree(choices: Choices) -> dict[Layer, Encoding]:
    encodings = {layer: choice.encoding for layer, choice in choices.items()}
    # A full-integer layer has its own copy of the codes, whatever the float layers beside it keep.
    floats = {layer: encoding for layer, encoding in encodings.items() if not encoding.is_full_integer}
    agreed = dict(encodings)
    if UNCHANGED in floats.values() or (FLOAT16 in floats.values() and len(floats) < len(encodings)):
        agreed.update(dict.fromkeys(floats, UNCHANGED))
    elif FLOAT16 in floats.values():
        agreed.update(dict.fromkeys(floats, FLOAT16))
    if integers := [layer for layer, encoding in agreed.items() if encoding.has_integer_weights]:
        common = _common_storage([agreed[layer] for layer in integers])
        agreed.update({layer: replace(common, scheme=agreed[layer].scheme) for layer in integers})
    return {layer: encoding for layer, encoding in agreed.items() if encoding != encodings[layer]}


def _common_storage(encodings: Sequence[Encoding]) -> Encoding:
    bits = max(encoding.bits for encoding in encodings)
    if len({(encoding.granularity, encoding.block_size) for encoding in encodings}) == 1:
        return replace(encodings[0], bits=bits)
    has_one_scale = any(encoding.granularity == "tensor" for encoding in encodings)
    return Encoding(encodings[0].scheme, bits, "tensor" if has_one_scale else "channel")


def after_refusals(model: Model, choices: Choices, refusals: Mapping[Weight, str], target: Target) -> Choices:
    """The next choices to try, where some weights have values that their encodings cannot hold.

    Only the scales of blocks are float16, so a scale for each channel may still do. Any other stays float.
    """
    choices = dict(choices)
    for group in sharing_groups(choices):
        if why := next((refusals[w] for layer in group for w in layer.weights if w in refusals), ""):
            encodings = {layer: choices[layer].encoding for layer in group}
            has_blocks = any(encoding.granularity == "block" for encoding in encodings.values())
            wanted = {
                layer: Choice(replace(encoding, granularity="channel", block_size=0) if has_blocks else UNCHANGED, why)
                for layer, encoding in encodings.items()
            }
            choices.update(settle(model, wanted, target) if has_blocks else wanted)
    return choices


def ladder(settings: Settings, target: Target) -> Iterator[Encoding]:
    """The encodings that a budget may choose from: from the smallest that the options allow to none at all."""
    base = settings.encoding()
    wide = replace(base, bits=8)
    if base.granularity == "block":
        wide = replace(wide, granularity="channel", block_size=0)
    if base.is_full_integer:
        narrow = [base, base.wider] if base.is_packed else []
        yield from dict.fromkeys([*narrow, wide, replace(wide, scheme="int16x8")])
        if target.folds_constants:
            yield replace(wide, scheme="weight-only")
    elif base.has_integer_weights:
        narrow = [replace(base, bits=bits) for bits in (2, 4) if bits >= (settings.bits or 4)]
        yield from dict.fromkeys([*narrow, wide, replace(wide, scheme="weight-only"), FLOAT16])
    elif base == FLOAT16:
        yield FLOAT16
    if target.may_raise_to_float or not base.is_full_integer:
        yield UNCHANGED

"""From planned changes to a new model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.core.layers import Layer
from quantizer.core.plan import Changes
from quantizer.formats.onnx.file.stored import Stored
from quantizer.formats.onnx.layers import Layers, Place
from quantizer.formats.onnx.passes import qdq
from quantizer.formats.onnx.passes.draft import Draft
from quantizer.formats.onnx.passes.weights import WeightsPass


@dataclass(slots=True)
class Settled:
    """What each layer really gets, in running order."""

    encodings: dict[Layer, Encoding]
    overruled: dict[Layer, Choice] = field(default_factory=dict)


def settle(layers: Layers, changes: Changes) -> Settled:
    wanted = {layer: changes.encodings.get(layer, UNCHANGED) for layer in layers.places}
    settled = Settled({layer: encoding for layer, encoding in wanted.items() if encoding != UNCHANGED})
    integer = {layer: layers.places[layer] for layer, encoding in wanted.items() if encoding.is_full_integer}
    reasons = {layer: qdq.why_uncalibrated(place, changes.activations) for layer, place in integer.items()}
    chosen = set(qdq.integer_layers(place for layer, place in integer.items() if not reasons[layer]))
    for layer, place in integer.items():
        if place not in chosen:
            encoding = replace(wanted[layer], scheme="weight-only") if place.uses else UNCHANGED
            settled.overruled[layer] = Choice(encoding, reasons[layer] or "its inputs are float")
            settled.encodings[layer] = encoding
    settled.encodings = {layer: encoding for layer, encoding in settled.encodings.items() if encoding != UNCHANGED}
    return settled


def rewrite(
    layers: Layers, places: Mapping[Layer, Place], encodings: Mapping[Layer, Encoding], changes: Changes
) -> tuple[Stored, list[str]]:
    """`layers` may be those of an upgraded model; `places` then tells where the planned ones are in it."""
    draft = Draft(layers.model)
    planned = {places[layer]: encoding for layer, encoding in encodings.items()}
    encoded = {
        site: changes.weights[weight]
        for layer in encodings
        for weight, site in zip(layer.weights, dict.fromkeys(use.weight for use in places[layer].uses), strict=True)
    }
    weights = WeightsPass(draft, planned, encoded)
    for place, encoding in planned.items():
        if not encoding.is_full_integer:
            weights.apply(place)
    integer = [place for place, encoding in planned.items() if encoding.is_full_integer]
    if integer:
        qdq.Qdq(draft, weights, changes.activations).apply(integer)
    weights.drop_float_weights(layers.constants)

    warnings = []
    if inputs := draft.overridable_dropped():
        warnings.append(
            f"{len(inputs)} weight(s), such as {inputs[0].label}, were also inputs that a caller could override; "
            "they are now constants. Use --skip for a layer whose weights you feed"
        )
    found = (changes.activations[label] for place in integer for label in qdq.needed_labels(place))
    if ignored := list(dict.fromkeys(name for distribution in found for name in distribution.ignored)):
        warnings.append(f"{len(ignored)} sample(s) far outside the others' range set no scale, such as {ignored[0]}")
    return draft.finish(), warnings

"""The range of an input's pixels: as the options or the model state it, or else as its first layer shows it."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from quantizer.core.errors import QuantizerError
from quantizer.core.layers import Layer
from quantizer.core.metadata import InputMetadata, Metadata, Normalization
from quantizer.core.model import EntryPoint, Model, Port
from quantizer.core.runner import Runner
from quantizer.data import pixels
from quantizer.data.generators import drawing
from quantizer.data.generators.pixel_range import UNIT, UNKNOWN, PixelRange, infer_ranges
from quantizer.data.options import SampleOptions
from quantizer.data.roles import USUAL_LENGTHS, Role, find_roles, sized
from quantizer.formats.metadata import read_metadata
from quantizer.numerics import Array
from quantizer.runtimes.engines import Runtime

_RANGE_PICTURES = 3


def pixel_ranges(
    model: Model, roles: Sequence[Role], metadata: Metadata, options: SampleOptions, runner: Runner
) -> tuple[list[PixelRange], str]:
    """Return the plausible ranges of the first picture, the likeliest first, and where they come from."""
    role = next((role for role in roles if role.kind == "picture"), None)
    if role is None:
        return [UNIT], ""
    recorded = (each for port, each in metadata.inputs.items() if port.label == role.port.label)
    if known := _known_range(role, options, next(recorded, InputMetadata()).normalization):
        return [known[0]], known[1]
    return _inferred_ranges(model.layers, roles, role, runner), "inferred"


def plausible_ranges(model: Model, entry: EntryPoint, port: Port) -> list[PixelRange]:
    """Return the ranges that the first layer allows for an input's pixels, the likeliest first."""
    with suppress(QuantizerError), Runtime().load(model) as executor:  # such as a missing kernel, which is no evidence
        roles = [sized(role, USUAL_LENGTHS) for role in find_roles(model.layers, entry, read_metadata(model))]
        role = next((each for each in roles if each.port.name == port.name and each.kind == "picture"), None)
        if role and _first_activations(model.layers, port.label)[0]:
            return _inferred_ranges(model.layers, roles, role, executor[entry.signature])
    return UNKNOWN


def _known_range(role: Role, options: SampleOptions, stated: Normalization | None) -> tuple[PixelRange, str] | None:
    """Return the range as a folder of images would be scaled, and where it comes from."""
    ends = np.repeat(np.array([[0], [255]], np.float32), role.channels, axis=1)
    if options.scales_pixels:
        values, origin = pixels.scaled(ends, options), "as given"
    elif role.port.dtype.kind in "iu":
        values, origin = pixels.as_codes(ends, role.port), "by the input's type"
    elif stated and stated.channels in (1, role.channels):
        values, origin = pixels.normalized(ends, stated), "by the model's metadata"
    else:
        return None
    black, white = (values[:, :1] if (values == values[:, :1]).all() else values).tolist()
    return PixelRange(tuple(black), tuple(white)), origin


def _inferred_ranges(layers: Sequence[Layer], roles: Sequence[Role], role: Role, runner: Runner) -> list[PixelRange]:
    feeds = drawing.draw(roles, 0, UNIT)
    given = {each.port.label: feeds[each.port.name] for each in roles}
    first, label = _first_activations(layers, role.port.label)
    if first is None or runner.compute(label, given) is None:
        return UNKNOWN

    def respond(drawn: Array) -> Array:
        values = runner.compute(label, given | {role.port.label: drawn.astype(role.port.dtype)})
        assert values is not None
        return values

    pictures = [drawing.draw([role], seed, UNIT)[role.port.name] for seed in range(_RANGE_PICTURES)]
    return infer_ranges(respond, pictures, first.weights[0].channels)


def _first_activations(layers: Sequence[Layer], start: str) -> tuple[Layer | None, str]:
    """The first layer that weighs the picture, and what the next such layer reads of it: its result after any
    normalization and activation function."""
    reached, weighed, first = {start}, set[str](), None
    for layer in layers:
        is_product = layer.operand is not None or bool(layer.weights and layer.weights[0].kernel_axes)
        if first and is_product and (read := [label for label in layer.inputs if label in weighed]):
            return first, read[0]
        if first is None and is_product and not reached.isdisjoint(layer.inputs):
            # A product with so few channels converts colours, and was not trained.
            first = layer if layer.weights[0].channels > 4 else None
        for labels in (reached, weighed):
            if not labels.isdisjoint(layer.inputs) or layer is first:
                labels.update(layer.outputs)
    return None, start

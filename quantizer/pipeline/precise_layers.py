"""The layers that the model alone shows to need more than integers, such as fixed transforms and folded scalers."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from quantizer.core.encoding import FLOAT16, UNCHANGED, Choice, Encoding
from quantizer.core.layers import Layer, Weight, readers_by_label
from quantizer.core.model import Model
from quantizer.core.target import Target
from quantizer.graph.decisions import routers
from quantizer.numerics import Array, transforms, units
from tflite_schema.pages import DeferredRelease, release

_BATCH = 1024  # probes, so that their spectra take little memory
_SAMPLED_ELEMENTS, _FEWEST_ROWS = 1 << 18, 32
_JOINS = ("CONCATENATION", "PACK", "Concat")
_UNEVEN = "raised, since 8 bits would lose its smaller columns"
_STREAM = "begins a transformer's residual stream, which 8 bits cannot hold"
_FEWEST_READERS = 2
_CHOOSES = "chooses what later layers work on, which rounding would change"
_ROUTERS_SHARE = 0.02  # of all weights. In float, that adds 6% to an int8 file
_RAW = "seems to take raw readings, which 8 bits would lose"


def fixed_transforms(wanted: Mapping[Layer, Encoding]) -> dict[Layer, Choice]:
    """Return what the layers with a fixed transform get in place of integer weights.

    Full-integer layers are passed over: a float matrix cannot save a spectrum that is then squared in 8 bits.
    """
    layers = [
        layer
        for layer, encoding in wanted.items()
        if encoding.has_integer_weights and not encoding.is_full_integer and not layer.fixed and len(layer.weights) == 1
    ]
    kinds = _recognized(list(dict.fromkeys(layer.weights[0] for layer in layers)))
    return {layer: _precise(layer, wanted[layer], kind) for layer in layers if (kind := kinds.get(layer.weights[0]))}


def folded_scalers(model: Model, wanted: Mapping[Layer, Encoding], target: Target) -> dict[Layer, Choice]:
    """Return what the first layers get in place of integer weights, where they seem to take raw readings."""
    found, has_float_input = {}, target.input_type == "float32" and target.may_raise_to_float
    for layer in _first_layers(model):
        encoding = wanted.get(layer, UNCHANGED)
        if encoding.has_integer_weights and not layer.fixed and (has_float_input or not encoding.is_full_integer):
            uneven = [sizes for sizes in map(_column_sizes, layer.weights) if units.are_uneven(sizes)]
            if layer.bias and units.cancels_offsets(layer.bias()):
                found[layer] = Choice(UNCHANGED, _RAW)
            elif uneven:
                is_half = not encoding.is_full_integer and all(map(units.fit_float16, uneven))
                found[layer] = Choice(FLOAT16 if is_half else UNCHANGED, _RAW)
    return found


def choosing_layers(model: Model, wanted: Mapping[Layer, Encoding], target: Target) -> dict[Layer, Choice]:
    """Return what small routers get in place of integer weights.

    Rounded, one sends a few tokens to other experts. That costs more than all other rounding, and few samples show it.
    """
    found = [x for x in routers(model.layers) if wanted.get(x, UNCHANGED).has_integer_weights and not x.fixed]
    found = [x for x in found if target.may_raise_to_float or not wanted[x].is_full_integer]
    found.sort(key=lambda layer: layer.elements)
    room = _ROUTERS_SHARE * sum(layer.elements for layer in model.layers) if found else 0
    totals = itertools.accumulate(layer.elements for layer in found)
    return {x: Choice(UNCHANGED, _CHOOSES) for x, total in zip(found, totals, strict=True) if total <= room}


def stream_starts(model: Model, wanted: Mapping[Layer, Encoding], target: Target) -> dict[Layer, Choice]:
    """Return what the convolutions get in place of full-integer, where their result begins a transformer's stream.

    Every block adds to that residual stream and reads it, so its rounding reaches them all. In DINOv2 the patch
    embedding's alone leaves 18 dB, and the layer does a hundredth of the work.
    """
    layers = [x for x, encoding in wanted.items() if encoding.is_full_integer and _is_convolution(x) and not x.fixed]
    if not (layers and target.may_raise_to_float and target.folds_constants and target.input_type == "float32"):
        return {}
    readers = readers_by_label(model.layers)

    def starts_stream(layer: Layer) -> bool:
        stream, dense = dict.fromkeys(layer.outputs), set[Layer]()
        for label in (pending := list(stream)):
            for reader in readers[label]:
                if _is_convolution(reader):
                    return False
                if reader.weights:
                    dense.add(reader)
                else:
                    pending += [each for each in reader.outputs if each not in stream]
                    stream |= dict.fromkeys(reader.outputs)
        # The heads of a convolutional network also share one input, but nothing that they give comes back to it.
        results = {label for each in dense for label in each.outputs}
        for each in model.layers if len(dense) >= _FEWEST_READERS else ():
            if not results.isdisjoint(each.inputs):
                results.update(each.outputs)
        return sum(not results.isdisjoint(each.inputs) for each in dense) >= _FEWEST_READERS

    return {x: Choice(replace(wanted[x], scheme="weight-only"), _STREAM) for x in layers if starts_stream(x)}


def _is_convolution(layer: Layer) -> bool:
    return any(weight.kernel_axes for weight in layer.weights)


def uneven_layers(choices: Mapping[Layer, Choice]) -> dict[Layer, Choice]:
    """Return what those layers get that one scale for a row may ruin, should their small columns matter.

    That cannot be told without samples that stand for real ones.
    """
    found = {}
    for layer, choice in choices.items():
        is_rounded = choice.encoding.has_integer_weights and not choice.encoding.is_full_integer
        weights = layer.weights if is_rounded and not layer.looks_up_rows else ()
        if uneven := [sizes for sizes in map(_column_sizes, weights) if units.are_uneven(sizes)]:
            found[layer] = Choice(FLOAT16 if all(map(units.fit_float16, uneven)) else UNCHANGED, _UNEVEN)
    return found


def _first_layers(model: Model) -> Iterator[Layer]:
    """Yield the layers that weigh a float input in its own units, which no other activation was mixed into."""
    raw = {port.label for entry in model.entry_points for port in entry.inputs if port.dtype.kind == "f"}
    for layer in model.layers:
        if raw.isdisjoint(layer.inputs):
            continue
        if layer.weights:
            yield layer
        elif layer.operator in _JOINS or len(layer.inputs) == 1 or layer.operator.upper() == "RESHAPE":
            raw.update(layer.outputs)


def _column_sizes(weight: Weight) -> Array:
    """Return `units.column_sizes` for the longest axis that is neither the outputs' nor a kernel's."""
    axes = [axis for axis in range(len(weight.shape)) if axis != weight.channel_axis and axis not in weight.kernel_axes]
    if not axes:
        return np.zeros(0)
    values, rows = weight.load().reshape(weight.shape), [slice(None)] * len(weight.shape)
    rows[weight.channel_axis] = slice(max(_SAMPLED_ELEMENTS // weight.columns, _FEWEST_ROWS))
    sizes = units.column_sizes(values[tuple(rows)], max(axes, key=weight.shape.__getitem__))
    release(values)
    return sizes


def _precise(layer: Layer, wanted: Encoding, kind: str) -> Choice:
    if transforms.has_one_magnitude(layer.weights[0].load()):
        return Choice(
            replace(wanted, scheme="weight-only"), f"a fixed transform ({kind}), which the codes hold exactly"
        )
    return Choice(UNCHANGED, f"a fixed transform ({kind}), not trained weights")


def _recognized(weights: list[Weight]) -> dict[Weight, str | None]:
    kinds, pages = {}, DeferredRelease()
    for start in range(0, len(weights), _BATCH):
        batch, probes = weights[start : start + _BATCH], []
        for weight in batch:
            values = weight.load()
            probes.append(transforms.probe(values))
            pages.add(values)
        for weight, is_suspect in zip(batch, transforms.may_be_fixed(np.array(probes)), strict=True):
            if is_suspect:
                values = weight.load()
                kinds[weight] = transforms.recognize(values)
                release(values)
    return kinds

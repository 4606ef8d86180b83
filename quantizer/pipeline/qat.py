"""Planning for layers that were trained with fake quantization. Their codes and scales are not chosen again."""

from collections.abc import Mapping
from dataclasses import replace

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.core.layers import Layer
from quantizer.core.model import Model, Prepared
from quantizer.core.target import Target
from quantizer.graph.qat_ranges import qat_ranges
from quantizer.graph.qat_weights import symmetric_codes
from quantizer.pipeline.planning import UNFIT, Request

TRAINED = "on the scales that it was trained with"
_CLIPPED = f"{TRAINED}, but with -127 for -128 where the integer kernel needs that"
_ROUNDED = f"rounded again, since {UNFIT.reason}"


def trained_requests(prepared: Prepared, requests: Mapping[Layer, Request], target: Target) -> dict[Layer, Request]:
    """A full-integer layer keeps its trained codes, or else computes in float wherever the target can."""
    changed = {}
    for layer, request in requests.items():
        if request.choice.encoding.is_full_integer and layer.weights and layer.name in prepared.qat_layers:
            choice = _choice(prepared.model, layer, request.choice.encoding, target)
            changed[layer] = Request(choice, "nearest", False)
    return {**requests, **changed}


def _choice(model: Model, layer: Layer, wanted: Encoding, target: Target) -> Choice:
    codes = [found for weight in layer.weights if (found := symmetric_codes(weight)) is not None]
    if len(codes) == len(layer.weights):
        lowest, highest = min(int(x.min()) for x in codes), max(int(x.max()) for x in codes)
        narrow = replace(wanted, bits=min(wanted.bits, layer.encoding.bits))
        bits = narrow.bits if max(-lowest, highest) <= narrow.codec.limit else 8
        exact = Encoding(wanted.scheme, bits, layer.encoding.granularity)
        if model.choose(layer, exact, target).encoding.granularity == exact.granularity:
            return Choice(exact, _CLIPPED if lowest == -128 else TRAINED)
    return UNFIT if target.may_raise_to_float else Choice(wanted, _ROUNDED)


def as_written(prepared: Prepared, layer: Layer, choice: Choice) -> Choice:
    """Preparing has already stored a trained layer's codes, so leaving it alone still leaves it quantized."""
    if choice.encoding != UNCHANGED or layer.name not in prepared.qat_layers or layer.encoding == UNCHANGED:
        return choice
    return Choice(layer.encoding, choice.reason if choice == UNFIT else TRAINED)


def has_trained_ranges(model: Model) -> bool:
    """Whether any layer with weights could compute in integers without samples."""
    ranges = qat_ranges(model)
    return any(layer.weights and not ranges.keys().isdisjoint(layer.inputs) for layer in model.layers)

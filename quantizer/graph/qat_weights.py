"""Stores the codes that quantization-aware training (QAT) gave a model's weights, and keeps them in a plan."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from quantizer.core.graph import Change, Edits, GraphView, Preparing, QatCodes
from quantizer.core.layers import Weight
from quantizer.core.plan import Plan
from quantizer.numerics import Array
from quantizer.numerics.encoded import Encoded

_TOLERANCE = 1e-3  # of a step; decoding in float32 leaves far less


def store_qat_codes(view: GraphView, preparing: Preparing) -> Change:
    """Replace each fake-quantized constant with its codes, unless a layer that reads it has to stay as it is."""
    found, readers = {}, defaultdict(list)
    for layer in view.layers:
        for codes in view.qat_codes(layer):
            found[codes.tensor] = codes
            readers[codes.tensor].append(layer.name)
    alike: dict[Hashable, list[QatCodes]] = defaultdict(list)  # signatures share weights
    for tensor, codes in found.items():
        if not any(name in preparing.kept for name in readers[tensor]):
            alike[codes.key].append(codes)
    if not alike:
        return None
    arrays = preparing.set_aside(group[0].data() for group in alike.values())
    stored = {codes.tensor: data for group, data in zip(alike.values(), arrays, strict=True) for codes in group}
    return view.edited(Edits(codes=stored)), [name for tensor in stored for name in readers[tensor]]


def symmetric_codes(weight: Weight) -> Array | None:
    """Return a weight's codes less their zero points, if int8 holds those and its scales follow its channels."""
    scales = weight.scales
    if scales is None or scales.ndim > 1 or scales.size not in (1, weight.channels) or not (scales > 0).all():
        return None
    along = [-1 if axis == weight.channel_axis else 1 for axis in range(len(weight.shape))]
    steps = weight.load().reshape(weight.shape) / scales.reshape(along)
    codes = np.rint(steps)
    is_exact = np.abs(steps - codes).max() < _TOLERANCE and codes.min() >= -128 and codes.max() <= 127
    return codes.astype(np.int8) if is_exact else None


def with_stored_codes(plan: Plan, lowest: int) -> Plan:
    """Give full-integer layers the codes that their weights already have. `lowest` is the least that a kernel takes."""
    weights = dict(plan.weights)
    integer = (weight for layer, encoding in plan.changed() if encoding.is_full_integer for weight in layer.weights)
    for weight in dict.fromkeys(integer):
        planned, scales = weights.get(weight), weight.scales
        if planned is None or planned.scales is None or scales is None or scales.size > planned.scales.size:
            continue
        codes, codec = symmetric_codes(weight), planned.codec
        if codes is not None and (planned.bits == 8 or np.abs(codes.astype(np.int16)).max() <= codec.limit):
            data, scales = codec.pack(codes.clip(lowest)), scales.astype(np.float32).reshape(-1)
            weights[weight] = Encoded(weight.shape, weight.channel_axis, planned.bits, data, scales, rounding=None)
    return replace(plan, weights=weights)

"""What training with fake quantization has fixed in a model: its weights' codes and its activations' ranges."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from quantizer.core.layers import Layer, Weight
from quantizer.core.plan import Plan
from quantizer.numerics import Array
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.ranges import Distribution, QParams

_TOLERANCE = 1e-3  # of a step; decoding in float32 leaves far less


@dataclass(frozen=True, slots=True, eq=False)
class Trained(Distribution):
    """Stands in for a histogram where training chose the parameters. It counts each code once."""

    given: QParams = field(kw_only=True)

    @classmethod
    def on(cls, given: QParams) -> "Trained":
        values = np.linspace(given.low, given.high, 256)
        return cls(values, np.ones(256), given.low, given.high, given=given)

    def qparams(self, bits: int = 8, symmetric: bool = False, clip_cost: float = 1.0) -> QParams:
        if bits == self.given.bits and not (symmetric and self.given.zero_point):
            return self.given
        return QParams.spanning(self.low, self.high, bits, symmetric)


@dataclass(frozen=True, slots=True)
class Link:
    """A layer that may pass a range on between its sources and its results, which are labels."""

    sources: Sequence[str]
    results: Sequence[str]
    may_clip_first: bool  # whether clipping and rounding its sources is the same as doing so to its results
    keeps_range: bool  # whether its results lie within its sources' range


def spread_ranges(
    dequantized: Mapping[str, QParams],
    quantized: Mapping[str, QParams],
    links: Sequence[Link],
    layers: Iterable[Layer],
    outputs: Collection[str],
) -> dict[str, Distribution]:
    """The ranges of tensors that were just dequantized or are about to be quantized, and of those linked to them."""
    readings = Counter([*outputs, *(label for layer in layers for label in set(layer.inputs))])
    known = {label: qparams for label, qparams in quantized.items() if readings[label] == 1} | dict(dequantized)
    for link in reversed(links):
        if link.may_clip_first and len(link.results) == 1 and link.results[0] in known:
            known |= {x: known[link.results[0]] for x in link.sources if readings[x] == 1 and x not in known}
    for link in links:
        found = {known.get(label) for label in link.sources}
        if link.keeps_range and len(found) == 1 and (qparams := found.pop()):
            known |= {label: qparams for label in link.results if label not in known}
    return {label: Trained.on(qparams) for label, qparams in known.items()}


def symmetric_codes(weight: Weight) -> Array | None:
    """A quantized weight's codes less their zero points, if int8 holds those and its scales follow its channels."""
    scales = weight.scales
    if scales is None or scales.ndim > 1 or scales.size not in (1, weight.channels) or not (scales > 0).all():
        return None
    along = [-1 if axis == weight.channel_axis else 1 for axis in range(len(weight.shape))]
    steps = weight.load().reshape(weight.shape) / scales.reshape(along)
    codes = np.rint(steps)
    is_exact = np.abs(steps - codes).max() < _TOLERANCE and codes.min() >= -128 and codes.max() <= 127
    return codes.astype(np.int8) if is_exact else None


def with_stored_codes(plan: Plan, lowest: int) -> Plan:
    """Full-integer layers keep the codes that their weights already have. `lowest` is the least that a kernel takes."""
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

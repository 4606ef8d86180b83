"""Choosing each channel's factor and offset, so that one scale suits all the channels of an activation.

It follows cross-layer equalization (Nagel et al. 2019), but goes by each channel's range and variance on the samples.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantizer.algorithms.awq import awq_factors
from quantizer.algorithms.rounding_noise import RoundingNoise, Seen
from quantizer.core.flow import Flow, Operation
from quantizer.graph.rescaling.edits import grouped
from quantizer.graph.rescaling.record import LARGEST_FACTOR, Rescaling
from quantizer.graph.rescaling.ties import Ties, without
from quantizer.numerics import Array
from quantizer.numerics.channels import Rounded, best_factors
from quantizer.numerics.half import ROOMY

#: See `best_factors`. For fixed ranges, 5 to 16 measured alike on MobileNetV3 and BlazeFace. A range that is taken
#: from each input follows its typical values, and 2 gives SmoothQuant's even split between activations and weights.
_SHARPNESS, _DYNAMIC_SHARPNESS = 8, 2
#: What factors have to save of their tensors' noise, in dB: where weights absorb them, and where they add an operator.
_LEAST_DB, _LEAST_DB_FOR_AN_OPERATOR = 1.0, 3.5
_WIDEST_EXCITATION = 16  # so that each of its factors keeps 4 bits or more
#: A clamp such as RELU6's stays put, so a channel grows only until the samples come this many times short of it.
_ROOM_TO_CLAMP = 1.5
#: Channels that are rotated together. 64 measured 0.5 dB better on DINOv2, for twice the float multiplications.
_GROUP = 32
_ROTATED_PEAK = 4.0  # in deviations: how far the values of a sum of many channels reach
_FEWEST_ROTATED = 64 * _GROUP**2  # weights, so that the rotation's matrix adds little to their bytes
_CENTRE_BITS = 4  # of its channel's range. Any more would only lengthen the record


@dataclass(frozen=True, slots=True)
class Equalization:
    rescaling: Rescaling
    floors: Mapping[str, float]  # the rescaled inputs of gates, each with the value below which nothing differs


def equalization(flow: Flow, seen: Seen, kept: Collection[str], is_static: bool, has_float: bool) -> Equalization:
    """`is_static` says that every tensor gets a fixed range. Otherwise only the inputs of layers with weights are
    rounded, each as it comes. `has_float` allows float products to be added. The layers named in `kept` stay."""
    unseen = (each for each in flow.operations if not seen.keys() >= {each.output, *each.inputs})
    kept = {*kept, *(operation.layer.name for operation in unseen)}
    ties = Ties(without(flow, kept), is_static)
    linear, shifts = [each for each in ties.flow.operations if each.linear], _shifts(ties, seen)
    noise = RoundingNoise(ties, seen, shifts)
    products = [each for each in ties.flow.operations if is_static and ties.excitation_of(each)]
    chosen = _tied_divisors(ties, noise, _limits(ties, seen, is_static), products, is_static)
    factors = LARGEST_FACTOR / chosen
    divisors = {each.layer.name: chosen[ties.factors[each.output]] for each in linear}
    divisors = {name: each for name, each in divisors.items() if each.min() < LARGEST_FACTOR}
    for product in products:
        tensors = noise.of_tensor(product.output), *noise.of_weights(ties.readers[product.output])
        if (own := _factors_alone([each.times(factors) for each in tensors], _WIDEST_EXCITATION)) is not None:
            divisors[product.layer.name] = np.rint(LARGEST_FACTOR * own / own.max())
    among_floats = linear if is_static and has_float else ()
    inputs, outputs = _open_ends(ties, noise, among_floats)
    rotated = [_rotated_ends(ties, seen, among_floats, end, each) for end, each in enumerate((inputs, outputs))]
    centres = {each.layer.name: shifts[each.output] for each in linear if each.output in shifts}
    gated = [gate.source for gate in ties.gates.values() if np.isfinite(gate.floor)]
    floors = {label: -float(noise.of_tensor(label).times(factors).below.max()) for label in gated}
    groups = (dict.fromkeys(each, _GROUP) for each in rotated)
    rescaling = Rescaling(divisors, centres, inputs | rotated[0], outputs | rotated[1], kept, is_static, *groups)
    return Equalization(rescaling, floors)


def _shifts(ties: Ties, seen: Seen) -> dict[str, Array]:
    """The middle of each channel, for those outputs of layers with weights that can take an offset."""
    shiftable, found = ties.shiftable(), dict[str, Array]()
    for operation in ties.flow.operations:
        if operation.output in shiftable and operation.linear and operation.linear.bias:
            low, high = seen[operation.output].low, seen[operation.output].high
            steps = np.ldexp(1.0, np.frexp(high - low)[1] - _CENTRE_BITS - 1)
            if max(-low.min(), high.max()) < np.finfo(np.float16).max / 2:
                found[operation.output] = (np.rint((low + high) / 2 / steps) * steps).astype(np.float16)
    return found


def _limits(ties: Ties, seen: Seen, is_static: bool) -> Array:
    """The largest that each factor may be. Without a fixed range, nothing else would clip a channel at its clamp."""
    limits = np.where(ties.is_pinned, 1.0, LARGEST_FACTOR)
    for operation in ties.flow.operations:
        found = seen[operation.output]
        peaks = np.maximum(-found.low, found.high).clip(1e-30)
        np.minimum.at(limits, ties.factors[operation.output], (ROOMY / peaks).clip(1))  # a GPU may compute in float16
        for bound, end in zip(operation.clamp, (found.low, found.high), strict=True):
            if bound and np.isfinite(bound):
                room = abs(bound) / (_ROOM_TO_CLAMP * end * np.sign(bound)).clip(1e-30)
                np.minimum.at(limits, ties.factors[operation.output], room.clip(1) if is_static else 1)
    return limits


def _as_divisors(factors: Array) -> Array:
    """Mostly rounded up, since a factor that is too large widens the whole tensor."""
    return np.asarray(np.ceil(LARGEST_FACTOR / factors - 0.25).clip(1, LARGEST_FACTOR))


def _tied_divisors(
    ties: Ties, noise: RoundingNoise, limits: Array, products: Sequence[Operation], is_static: bool
) -> Array:
    """By the factors' numbers. `products` get a balance of their own afterwards, and so have no say."""
    made = dict.fromkeys(each.output for each in ties.flow.operations if each not in products)
    readers = [each for each in ties.flow.operations if each.linear and each.inputs[0] in made]
    rounded = made if is_static else [reader.inputs[0] for reader in readers]
    tensors = [*map(noise.of_tensor, rounded), *noise.of_weights(readers)]
    factors = best_factors(tensors, limits, _SHARPNESS if is_static else _DYNAMIC_SHARPNESS)
    # Each group's least factor becomes 1, whose inverse is then the end of an int8 constant's range.
    least = np.full(len(factors), np.inf)
    np.minimum.at(least, ties.groups, factors)
    divisors = _as_divisors(factors / least[ties.groups])
    before, after = np.zeros((2, len(factors)))
    for tensor in tensors:
        before[ties.groups[tensor.numbers[0]]] += tensor.noise
        after[ties.groups[tensor.numbers[0]]] += tensor.times(LARGEST_FACTOR / divisors).noise
    pays = after * 10 ** (_LEAST_DB / 10) < before
    return np.where(pays[ties.groups], divisors, LARGEST_FACTOR)


def _open_ends(
    ties: Ties, noise: RoundingNoise, linear: Sequence[Operation]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """By name, the divisors for the inputs and the outputs of dense layers whose neighbours take no factors."""
    inputs, outputs = dict[str, Array](), dict[str, Array]()
    for operation in linear:
        assert operation.linear
        ends = (operation.inputs[0], inputs), (operation.output, outputs)
        for is_open, (label, table) in zip(operation.linear.open_ends, ends, strict=True):
            if is_open and ties.is_pinned[ties.factors[label]].all():
                tensors = noise.of_tensor(label), *noise.of_weights([operation] if table is inputs else [])
                if (own := _factors_alone(tensors, LARGEST_FACTOR)) is not None:
                    table[operation.layer.name] = _as_divisors(own)
    return inputs, outputs


def _rotated_ends(
    ties: Ties, seen: Seen, linear: Sequence[Operation], end: int, divisors: Mapping[str, Array]
) -> dict[str, Array]:
    """By name, the divisors for the open inputs (`end` 0) or outputs (1) that a rotation would round better than their
    `divisors` alone do.

    Factors leave a channel's rare peaks far above its usual values, and after a GELU the many small values then all
    round to zero. Rotated, each value is a sum of many. That took DINOv2's activations from 14 dB to 24.
    """
    sharing, found = defaultdict[str, list[Operation]](list), dict[str, Array]()
    for operation in linear:
        label = operation.output if end else operation.inputs[0]
        if operation.linear and operation.linear.open_ends[end] and ties.is_pinned[ties.factors[label]].all():
            sharing[label].append(operation)
    for label, own in sharing.items():
        channels = seen[label]
        if sum(each.layer.elements for each in own) < _FEWEST_ROTATED or len(channels.low) % _GROUP:
            continue
        # What an error in each channel costs. Nothing is known of what follows an output, so there each counts alike.
        costs = [
            np.ones(len(channels.low)) if end else np.square(grouped(x.linear)[0], dtype=float).sum((0, 1))
            for x in own
            if x.linear
        ]
        if (factors := awq_factors(np.sum(costs, 0), channels.power)) is None:
            continue
        shared = _as_divisors(factors / factors.min())
        factors = LARGEST_FACTOR / shared
        deviation = np.sqrt((channels.power * factors**2).reshape(-1, _GROUP).mean(1).max())
        peak = (np.maximum(-channels.low, channels.high) * factors).max() / np.sqrt(_GROUP)
        after = (2 * max(_ROTATED_PEAK * deviation, peak + deviation)) ** 2 * (np.sum(costs, 0) / factors**2).sum()
        before = 0.0
        for operation, cost in zip(own, costs, strict=True):
            plain = LARGEST_FACTOR / divisors.get(operation.layer.name, np.array(LARGEST_FACTOR))
            before += ((channels.high * plain).max() - (channels.low * plain).min()) ** 2 * (cost / plain**2).sum()
        if after < before:
            found |= dict.fromkeys((each.layer.name for each in own), shared)
    return found


def _factors_alone(tensors: Sequence[Rounded], limit: float) -> Array | None:
    """For one tensor and its readers' weights, if they are worth an operator."""
    numbers = np.arange(len(tensors[0].numbers))
    tensors = [replace(tensor, numbers=numbers) for tensor in tensors]
    factors = best_factors(tensors, np.full(len(numbers), float(limit)), _SHARPNESS)
    before, after = (sum(tensor.times(each).noise for tensor in tensors) for each in (np.ones_like(factors), factors))
    return factors if after * 10 ** (_LEAST_DB_FOR_AN_OPERATOR / 10) < before else None

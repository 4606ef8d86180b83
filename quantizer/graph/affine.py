"""Folds batch normalization, and other arithmetic with per-channel constants, into the layer before it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from quantizer.core.graph import Affine, Change, ChannelAxis, Edits, Factors, Fold, Foldable, GraphView, Preparing
from quantizer.core.layers import Layer
from quantizer.numerics import Array
from tflite_schema.pages import release

#: A layer after another, with what it does to each of that one's channels, or None if it only moves values.
_Step = tuple[Layer, Affine | None]
_ONE, _ZERO = np.ones(()), np.zeros(())


def fold_affine(view: GraphView, preparing: Preparing) -> Change:
    layers, folds, scaling = {layer.node: layer for layer in view.layers}, dict[Layer, Fold](), {}
    for layer in view.layers:
        foldable = view.foldable(layer) if layer.uses and not layer.fixed else None
        steps = list(_steps(layer, foldable, view, layers, preparing)) if foldable else []
        before_movers = list(itertools.takewhile(lambda step: step[1], steps))
        if foldable and (found := _fold(layer, foldable, steps) or _fold(layer, foldable, before_movers)):
            folds[layer], scale = found
            if (scale != 1).any():
                scaling[layer] = foldable, scale
    if not folds:
        return None
    scaled = (_scaled_weights(*each).reshape(layer.uses[0].shape) for layer, each in scaling.items())
    for layer, weights in zip(scaling, preparing.set_aside(scaled), strict=True):
        folds[layer] = replace(folds[layer], weights=weights)
    removed = [follower.name for fold in folds.values() for follower in fold.followers if follower is not fold.adder]
    return view.edited(Edits(folds=list(folds.values()))), removed


def _fold(layer: Layer, foldable: Foldable, steps: list[_Step]) -> tuple[Fold, Array] | None:
    """Return the layer's fold, still without weights, and the factors for those. None if it gains nothing."""
    followers, movers, passed, adder, scale, shift = [], list[Layer](), 0, None, _ONE, _ZERO
    for follower, step in steps:
        if step is None:
            movers.append(follower)
            continue
        followers.append(follower)
        scale, shift, passed = scale * step.scale, shift * step.scale + step.shift, len(movers)
        if follower.operator == foldable.bias_operator and not (adder or movers):
            adder = follower
    if not followers or (foldable.bias_operator and (scale == 1).all()):
        return None
    old = foldable.bias() if layer.has_bias else _ZERO
    if old is None or (shift.any() and not adder and not foldable.may_gain_bias()):
        return None
    bias = None
    if adder or layer.has_bias or shift.any():
        bias = np.asarray(old * scale + shift + np.zeros(foldable.channels), np.float32)
    return Fold(layer, followers, adder, None, bias, movers[:passed]), scale


def _steps(
    layer: Layer, foldable: Foldable, view: GraphView, layers: Mapping[Any, Layer], preparing: Preparing
) -> Iterator[_Step]:
    """Yield the run of layers that can be folded, or that a fold can pass."""
    # Scaled weights are stored in float32, so narrower ones are scaled only on their way to integers.
    may_scale = foldable.owns_weights and (foldable.is_float32 or preparing.is_integer)
    factors = preparing.factors if may_scale else "none"
    last, seen, may_add, channels = layer.node, set(), True, ChannelAxis(foldable.axis, foldable.channels)
    while len((result := last.outputs[0]).consumers) == 1 and result not in view.outputs:
        follower = layers.get(reader := result.consumers[0])
        if follower is None or follower in seen or len(reader.outputs) != 1:
            return
        stays = follower.operator == foldable.bias_operator and may_add
        if follower.name in preparing.kept and not stays:
            return
        if moved := foldable.mover(last, reader, channels):
            channels, may_add = moved, False
            yield follower, None
        elif (step := foldable.follower(last, reader, channels)) and _may_fold(step, factors):
            yield follower, Affine(*(channels.to_channels(x) if x.ndim else x for x in (step.scale, step.shift)))
        else:
            return
        seen.add(follower)
        last, may_add = reader, may_add and not stays


def _may_fold(step: Affine, factors: Factors) -> bool:
    if not all((np.abs(part) <= np.finfo(np.float32).max).all() for part in (step.scale, step.shift)):
        return False
    return bool((step.scale == 1).all()) or factors == "any" or (factors == "varying" and step.scale.size > 1)


def _scaled_weights(foldable: Foldable, scale: Array) -> Array:
    values = foldable.weights()
    scaled: Array = values * (scale.reshape(foldable.spread) if scale.ndim else scale).astype(np.float32)
    release(values)
    return scaled


def affine_of(operator: str, constant: Array, is_left: bool, channels: ChannelAxis) -> Affine | None:
    """Return what "add", "sub", "mul" or "div" does to a tensor with these channels.

    None unless it treats all of a channel alike. `is_left` says that the constant is the first operand.
    """
    along = constant.shape[channels.axis] if channels.axis and constant.ndim >= -channels.axis else 0
    if constant.size != 1 and not constant.size == along == channels.length:
        return None
    values = constant.astype(np.float64).reshape(-1 if constant.size > 1 else ())
    if operator == "div":
        return None if is_left or not values.all() else Affine(np.asarray(1 / values), _ZERO)
    if operator == "sub":
        return Affine(np.array(-1.0), values) if is_left else Affine(_ONE, np.asarray(-values))
    return Affine(values, _ZERO) if operator == "mul" else Affine(_ONE, values)

"""Folds batch normalization, and other arithmetic with per-channel constants, into the layer before it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from quantizer.core.graph import Affine, Change, Edits, Factors, Fold, Foldable, GraphView, Preparing
from quantizer.core.layers import Layer
from quantizer.numerics import Array
from tflite_schema.pages import release

_ONE, _ZERO = np.ones(()), np.zeros(())


def fold_affine(view: GraphView, preparing: Preparing) -> Change:
    layers, folds, scaling = {layer.node: layer for layer in view.layers}, dict[Layer, Fold](), {}
    for layer in view.layers:
        foldable = view.foldable(layer) if layer.uses and not layer.fixed else None
        if foldable and (found := _fold(layer, foldable, view, layers, preparing)):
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


def _fold(
    layer: Layer, foldable: Foldable, view: GraphView, layers: Mapping[Any, Layer], preparing: Preparing
) -> tuple[Fold, Array] | None:
    """Return the layer's fold, still without weights, and the factors for those. None if it gains nothing."""
    followers, scale, shift = [], _ONE, _ZERO
    for follower, step in _followers(layer, foldable, view, layers, preparing):
        followers.append(follower)
        scale, shift = scale * step.scale, shift * step.scale + step.shift
    if not followers or (foldable.bias_operator and (scale == 1).all()):
        return None
    adder = next((each for each in followers if each.operator == foldable.bias_operator), None)
    old = foldable.bias() if layer.has_bias else _ZERO
    if old is None or (shift.any() and not adder and not foldable.may_gain_bias()):
        return None
    bias = None
    if adder or layer.has_bias or shift.any():
        bias = np.asarray(old * scale + shift + np.zeros(foldable.channels), np.float32)
    return Fold(layer, followers, adder, None, bias), scale


def _followers(
    layer: Layer, foldable: Foldable, view: GraphView, layers: Mapping[Any, Layer], preparing: Preparing
) -> Iterator[tuple[Layer, Affine]]:
    """Yield the run of layers that can be folded, each with what it does."""
    # Scaled weights are stored in float32, so narrower ones are scaled only on their way to integers.
    may_scale = foldable.owns_weights and (foldable.is_float32 or preparing.is_integer)
    factors = preparing.factors if may_scale else "none"
    last, seen, has_adder = layer.node, set(), False
    while len((result := last.outputs[0]).consumers) == 1 and result not in view.outputs:
        follower = layers.get(reader := result.consumers[0])
        if follower is None or follower in seen or len(reader.outputs) != 1:
            return
        stays = follower.operator == foldable.bias_operator and not has_adder
        if follower.name in preparing.kept and not stays:
            return
        step = foldable.follower(last, reader)
        if step is None or not _may_fold(step, factors):
            return
        yield follower, step
        seen.add(follower)
        last, has_adder = reader, has_adder or stays


def _may_fold(step: Affine, factors: Factors) -> bool:
    if not all((np.abs(part) <= np.finfo(np.float32).max).all() for part in (step.scale, step.shift)):
        return False
    return bool((step.scale == 1).all()) or factors == "any" or (factors == "varying" and step.scale.size > 1)


def _scaled_weights(foldable: Foldable, scale: Array) -> Array:
    values = foldable.weights()
    scaled: Array = values * (scale.reshape(foldable.spread) if scale.ndim else scale).astype(np.float32)
    release(values)
    return scaled


def affine_of(operator: str, constant: Array, is_left: bool, channels: int, later_axes: int) -> Affine | None:
    """Return what "add", "sub", "mul" or "div" does to a tensor that has `later_axes` axes after its channels.

    None unless it treats all of a channel alike. `is_left` says that the constant is the first operand.
    """
    if constant.size != 1 and (constant.size != channels or constant.shape[::-1][later_axes:][:1] != (channels,)):
        return None
    values = constant.astype(np.float64).reshape(-1 if constant.size > 1 else ())
    if operator == "div":
        return None if is_left or not values.all() else Affine(np.asarray(1 / values), _ZERO)
    if operator == "sub":
        return Affine(np.array(-1.0), values) if is_left else Affine(_ONE, np.asarray(-values))
    return Affine(values, _ZERO) if operator == "mul" else Affine(_ONE, values)

"""Folding BatchNormalization, and arithmetic with per-channel constants, into the layer before them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from quantizer.core.model import Preparing
from quantizer.core.plan import AFFINE
from quantizer.formats.folding import Affine, arithmetic
from quantizer.formats.onnx import inference
from quantizer.formats.onnx.file.protos import Type
from quantizer.formats.onnx.graph import Node, Value
from quantizer.formats.onnx.layers import Layers
from quantizer.formats.onnx.operators import BIAS
from quantizer.formats.onnx.passes.draft import Draft
from quantizer.formats.onnx.weights.sites import Use
from quantizer.numerics import Array
from quantizer.targets.onnxruntime import CONVOLUTIONS, PRODUCTS

NAME = AFFINE
_NORMALIZATION = "BatchNormalization"
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


@dataclass(frozen=True, slots=True)
class _Fold:
    use: Use
    followers: list[Node]
    affine: Affine  # of them all
    adder: Node | None  # the one that stays, as a MatMul's bias


def apply(layers: Layers, preparing: Preparing) -> tuple[Draft, list[str]] | None:
    finder = _Finder(layers, preparing)
    uses = (place.uses[0] for layer, place in layers.places.items() if len(place.uses) == 1 and not layer.fixed)
    folds = [fold for use in uses if (fold := finder.fold(use))]
    if not folds:
        return None
    draft, scaling = Draft(layers.model), [fold for fold in folds if fold.affine.scales]
    for fold, values in zip(scaling, preparing.set_aside(map(_scaled_weights, scaling)), strict=True):
        draft.define(fold.use.node.reads[1], values)
    for fold in folds:
        _join(draft, fold, finder)
    removed = (node for fold in folds for node in fold.followers if node is not fold.adder)
    return draft, [finder.names[node] for node in removed]


class _Finder:
    def __init__(self, layers: Layers, preparing: Preparing) -> None:
        self.constants, self._model, self._preparing = layers.constants, layers.model, preparing
        self.names = {place.node: layer.name for layer, place in layers.places.items()}

    def fold(self, use: Use) -> _Fold | None:
        node = use.node
        is_product = node.operator in PRODUCTS and len(use.shape) == 2
        if not (is_product or node.operator in CONVOLUTIONS) or use.position != 1 or use.constant.type != Type.FLOAT:
            return None
        if node.operator == "ConvTranspose" and use.shape[0] % max(node.attribute("group", 1), 1):
            return None
        steps = dict(self._followers(use))
        if not steps or not self._has_plain_bias(use):
            return None
        affine, adder = reduce(Affine.then, steps.values()), None
        if node.operator == "MatMul":
            adder = next((each for each in steps if each.operator == "Add"), None)
            if not affine.scales or (affine.shift.any() and not adder and self._rank(use) != 2):
                return None
        return _Fold(use, list(steps), affine, adder)

    def _followers(self, use: Use) -> Iterator[tuple[Node, Affine]]:
        node, preparing = use.node, self._preparing
        is_narrow = use.constant.source.type != Type.FLOAT and preparing.factors != "any"
        factors = preparing.factors if _is_private(use) and not is_narrow else "none"
        value, may_stay = node.outputs[0], node.operator == "MatMul"
        while (reader := value.only_reader) in self.names and reader and reader.graph is node.graph:
            stays = may_stay and reader.operator == "Add"
            if len(reader.outputs) != 1 or (self.names[reader] in preparing.kept and not stays):
                return
            affine = self._affine(reader, value, use)
            if affine is None or not affine.may_fold(factors):
                return
            yield reader, affine
            value, may_stay = reader.outputs[0], may_stay and not stays

    def _affine(self, reader: Node, value: Value, use: Use) -> Affine | None:
        others = [each for each in reader.reads if each is not value]
        if reader.operator not in (*_ARITHMETIC, _NORMALIZATION) or not all(x in self.constants for x in others):
            return None
        arrays = [values for each in others if (values := self.values(each)) is not None]
        channels, is_left = _channels(use), reader.reads[0] is not value
        if reader.operator in _ARITHMETIC:
            if len(arrays) != 1 or len(others) != 1 or arrays[0].size not in (1, channels):
                return None
            if arrays[0].ndim > 1 and arrays[0].ndim > self._rank(use):  # it would add axes to the result
                return None
            return arithmetic(reader.operator.lower(), arrays[0], is_left, channels, len(use.shape) - 2)
        if is_left or reader.attribute("training_mode", 0) or [x.shape for x in arrays] != [(channels,)] * 4:
            return None
        if self._rank(use) != len(use.shape):  # it works on axis 1, which then is not the channels'
            return None
        gain, shift, mean, variance = (x.astype(np.float64) for x in arrays)
        with np.errstate(all="ignore"):
            scale = gain / np.sqrt(variance + reader.attribute("epsilon", 1e-5))
            return Affine(scale, shift - mean * scale)

    def _has_plain_bias(self, use: Use) -> bool:
        bias = use.node.input(BIAS)
        values = self.values(bias) if bias else None
        return bias is None or (values is not None and values.shape[-1:] in ((), (1,), (_channels(use),)))

    def values(self, value: Value) -> Array | None:
        """Of a float constant."""
        if constant := self.constants.get(value):
            is_exact = constant.type in (Type.FLOAT, constant.source.type) and not constant.source.bits
            return constant.load() if is_exact else None
        if value not in self.constants:
            return None
        from quantizer.formats.onnx.weights.evaluation import computed

        return dict(computed([value], self.constants, self._model.opset)).get(value)

    def _rank(self, use: Use) -> int:
        """Of the layer's result; 0 if it is unknown."""
        result = use.node.outputs[0]
        if use.node.operator != "MatMul":
            return len(use.shape)
        return len(self._shapes.get(result.name, ())) if result.graph is self._model.main else 0

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return inference.shapes(self._model.stored, 1)


def _is_private(use: Use) -> bool:
    """Whether only this layer reads the weight, so that scaling it leaves no second copy."""
    value = use.node.reads[1]
    while value.only_reader and value.tensor is None and value.producer:
        value = value.producer.reads[0]
    return len(use.weight.uses) == 1 and value.only_reader is not None and value.tensor is not None


def _channels(use: Use) -> int:
    if use.node.operator == "ConvTranspose":
        return int(use.shape[1] * use.node.attribute("group", 1))
    return use.shape[use.channel_axis]


def _scaled_weights(fold: _Fold) -> Array:
    use, values = fold.use, fold.use.constant.load()
    if use.node.operator != "ConvTranspose":
        return fold.affine.weights(values, [-1 if axis == use.channel_axis else 1 for axis in range(values.ndim)])
    groups = use.node.attribute("group", 1)
    grouped = values.reshape(groups, len(values) // groups, use.shape[1], -1)
    return fold.affine.weights(grouped, (groups, 1, -1, 1)).reshape(use.shape)


def _join(draft: Draft, fold: _Fold, finder: _Finder) -> None:
    """The layer, or its adder, takes over the last follower's output."""
    node, adder, result = fold.use.node, fold.adder, fold.followers[-1].outputs[0]
    edit, bias = draft.edit(adder or node), node.input(BIAS)
    edit.core.name, edit.result = edit.core.name or finder.names[adder or node], result.name
    if adder or bias or fold.affine.shift.any():
        old = finder.values(bias) if bias else None
        new = fold.affine.bias(None if old is None else old * node.attribute("beta", 1.0), _channels(fold.use))
        if adder:
            edit.core.input[:] = [node.outputs[0].name, draft.constant(new)]
        elif node.operator in PRODUCTS:
            kept = {x.name: node.attribute(x.name) for x in node.proto.attribute if x.name != "beta"}
            edit.become("Gemm", *node.proto.input[:BIAS], draft.constant(new), **kept)
        else:
            edit.core.input[BIAS:] = [draft.constant(new)]
    for follower in fold.followers:
        draft.edit(follower).is_removed = follower is not adder
    gone = [each.outputs[0] for each in (*([] if adder else [node]), *fold.followers[:-1])]
    draft.dropped.update(gone)
    draft.release(value for each in (node, *fold.followers) for value in each.reads if value in finder.constants)

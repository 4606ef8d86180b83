"""Folding arithmetic with per-channel constants, which is how a .tflite file spells batch normalization."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from quantizer.core.model import Preparing
from quantizer.core.plan import AFFINE
from quantizer.formats.folding import Affine, arithmetic
from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.layers import Place, bias_of
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.prepare.source import Source, outputs_of
from quantizer.numerics import Array
from quantizer.targets.tflite.weights import FUSED_ACTIVATIONS
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator, Tensor

NAME = AFFINE
ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.DIV)
#: The operators whose last axis is their weights' channels, and which have a fused activation in every release.
_ACTIVATING = (Op.FULLY_CONNECTED, Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.CONV_3D)
LAYERS = (*_ACTIVATING, Op.TRANSPOSE_CONV, Op.CONV_3D_TRANSPOSE, Op.BATCH_MATMUL)
_TRANSPOSE_CONV_WITH_BIAS = 3  # the operator's version
_ACTIVATION = "fused_activation_function"


@dataclass(frozen=True, slots=True)
class _Fold:
    place: Place
    followers: list[Operator]
    affine: Affine  # of them all


def apply(source: Source, preparing: Preparing) -> tuple[Draft, list[str]] | None:
    constants, outputs, folds = source.constants, outputs_of(source.graph), []
    names = {place.operator: layer.name for layer, place in source.places.items() if layer.name not in preparing.kept}
    for layer, place in source.places.items():
        if place.operator.code in LAYERS and place.uses and not layer.fixed:
            steps = dict(_followers(place, constants, names, outputs, preparing))
            if steps and _can_change(place, constants):
                folds.append(_Fold(place, list(steps), reduce(Affine.then, steps.values())))
    if not folds:
        return None
    draft, scaling = Draft(source.graph, constants), [fold for fold in folds if fold.affine.scales]
    for fold, values in zip(scaling, preparing.set_aside(map(_scaled_weights, scaling)), strict=True):
        use = fold.place.uses[0]
        weights = Tensor.constant(use.constant.root.name, values)
        draft.twin(use.node).inputs[use.position] = draft.succeed(draft.twin(use.constant.root), weights)
    for fold in folds:
        _join(draft, fold)
    removed = [follower for fold in folds for follower in fold.followers]
    draft.remove(removed)
    return draft, [names[follower] for follower in removed]


def _followers(
    place: Place,
    constants: Mapping[Tensor, Constant],
    removable: Collection[Operator],
    outputs: Collection[Tensor],
    preparing: Preparing,
) -> Iterator[tuple[Operator, Affine]]:
    last, use, seen = place.operator, place.uses[0], set()
    is_narrow = use.constant.root.type != TensorType.FLOAT32 and preparing.factors != "any"
    is_private = len(use.weight.uses) == 1 and use.weight.is_folded
    factors = preparing.factors if is_private and not is_narrow else "none"
    channels = use.shape[use.channel_axis]
    while not last.option(_ACTIVATION) and len((value := last.outputs[0]).consumers) == 1 and value not in outputs:
        reader = value.consumers[0]
        if reader.code not in ARITHMETIC or reader not in removable or reader in seen or len(reader.inputs) != 2:
            return
        is_left = reader.inputs[0] is not value
        other, activation = reader.inputs[not is_left], reader.option(_ACTIVATION)
        if other is None or not _is_plain(other, constants) or other.size not in (1, channels):
            return
        if len(other.shape) > len(value.shape) or [x.type for x in reader.outputs] != [TensorType.FLOAT32]:
            return
        may_activate = place.operator.code in _ACTIVATING and place.operator.options is not None
        if activation and not (may_activate and activation in FUSED_ACTIVATIONS):
            return
        affine = arithmetic(reader.kind.lower(), constants[other].values(), is_left, channels, 0)
        if affine is None or not affine.may_fold(factors) or (affine.shift.any() and _bias_position(place) is None):
            return
        yield reader, affine
        seen.add(last := reader)


def _is_plain(tensor: Tensor, constants: Mapping[Tensor, Constant]) -> bool:
    constant = constants.get(tensor)
    is_readable = constant is not None and constant.root.data is not None and not constant.is_fake_quantized
    return is_readable and tensor.type == TensorType.FLOAT32


def _bias_position(place: Place) -> int | None:
    return place.facts.bias if place.facts else None


def _can_change(place: Place, constants: Mapping[Tensor, Constant]) -> bool:
    position = _bias_position(place)
    return position is None or place.operator.input(position) is None or bias_of(place, constants) is not None


def _scaled_weights(fold: _Fold) -> Array:
    use = fold.place.uses[0]
    spread = [-1 if axis == use.channel_axis else 1 for axis in range(len(use.shape))]
    return fold.affine.weights(use.constant.values(), spread)


def _join(draft: Draft, fold: _Fold) -> None:
    """The layer takes over the last follower's output and activation."""
    place, last, use = fold.place, fold.followers[-1], fold.place.uses[0]
    operator, old, position = draft.twin(place.operator), bias_of(place, draft.constants), _bias_position(place)
    operator.outputs = [draft.twin(last.outputs[0])]
    if operator.options is not None and (activation := last.option(_ACTIVATION)):
        operator.options = operator.options.replace(**{_ACTIVATION: activation})
    if position is not None and (old or fold.affine.shift.any()):
        values = fold.affine.bias(old.values().reshape(-1) if old else None, use.shape[use.channel_axis])
        operator.inputs[position:] = [draft.constant(place.graph, "folded", values)]
        if operator.code == Op.TRANSPOSE_CONV:
            operator.version = max(operator.version, _TRANSPOSE_CONV_WITH_BIAS)

"""Describes the layers that per-channel arithmetic, the .tflite form of batch normalization, can be folded into."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from quantizer.core.graph import Affine, ChannelAxis, Foldable
from quantizer.formats.tflite.constants import Constant, plain_values
from quantizer.formats.tflite.layers import Place, bias_of
from quantizer.graph import moves
from quantizer.graph.affine import affine_of
from quantizer.targets.tflite.weights import FUSED_ACTIVATIONS
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator, Tensor

ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.DIV)
#: The operators whose last axis is their weights' channels, and which have a fused activation in every release.
_ACTIVATING = (Op.FULLY_CONNECTED, Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.CONV_3D)
LAYERS = (*_ACTIVATING, Op.TRANSPOSE_CONV, Op.CONV_3D_TRANSPOSE, Op.BATCH_MATMUL)
_RESHAPES = (Op.RESHAPE, Op.SQUEEZE, Op.EXPAND_DIMS)
_KEEP_ORDER = (Op.BATCH_TO_SPACE_ND, Op.SLICE, Op.TILE, Op.BROADCAST_TO, Op.MIRROR_PAD, Op.RESIZE_NEAREST_NEIGHBOR)
ACTIVATION = "fused_activation_function"


def foldable(place: Place, constants: Mapping[Tensor, Constant]) -> Foldable | None:
    if place.operator.code not in LAYERS:
        return None
    use, bias = place.uses[0], bias_of(place, constants)
    return Foldable(
        use.shape[use.channel_axis],
        use.constant.values,
        tuple(-1 if axis == use.channel_axis else 1 for axis in range(len(use.shape))),
        lambda: bias.values().reshape(-1) if bias else None,
        partial(_follower, place, constants),
        partial(_mover, constants),
        -1,
        owns_weights=len(use.weight.uses) == 1 and use.weight.is_folded,
        is_float32=use.constant.root.type == TensorType.FLOAT32,
    )


def _follower(
    place: Place, constants: Mapping[Tensor, Constant], last: Operator, reader: Operator, channels: ChannelAxis
) -> Affine | None:
    """Return what `reader` does to the result of `last`, if the layer could do that and its activation too."""
    if last.option(ACTIVATION) or reader.code not in ARITHMETIC or len(reader.inputs) != 2:
        return None
    result, activation = last.outputs[0], reader.option(ACTIVATION)
    is_left = reader.inputs[0] is not result
    other = reader.inputs[not is_left]
    if other is None or other.size not in (1, channels.length) or len(other.shape) > len(result.shape):
        return None
    may_activate = place.operator.code in _ACTIVATING and place.operator.options is not None
    if activation and not (may_activate and activation in FUSED_ACTIVATIONS):
        return None
    values = plain_values(other, constants) if other.type == reader.outputs[0].type == TensorType.FLOAT32 else None
    step = None if values is None else affine_of(reader.kind.lower(), values, is_left, channels)
    takes_bias = place.facts is not None and place.facts.bias is not None
    return step if step and (takes_bias or not step.shift.any()) else None


def _mover(
    constants: Mapping[Tensor, Constant], last: Operator, reader: Operator, channels: ChannelAxis
) -> ChannelAxis | None:
    source, code = last.outputs[0], reader.code
    if last.option(ACTIVATION) or reader.input(0) is not source or reader.outputs[0].type != TensorType.FLOAT32:
        return None
    before, after = (each.shape_signature or each.shape for each in (source, reader.outputs[0]))
    given = plain_values(reader.input(3 if code == Op.STRIDED_SLICE else 1), constants)
    if code in _RESHAPES:
        return moves.reshaped(channels, before, after)
    if code == Op.TRANSPOSE:
        return moves.LOST if given is None else moves.transposed(channels, given.reshape(-1).tolist())
    if code == Op.DEPTH_TO_SPACE:
        return moves.to_space(channels, -1, reader.option("block_size"))
    if code in _KEEP_ORDER or (code == Op.STRIDED_SLICE and given is not None and (given > 0).all()):
        is_batch = code == Op.BATCH_TO_SPACE_ND and channels.axis != -1
        return moves.LOST if is_batch or reader.option("new_axis_mask") else moves.beside(channels, before, after)
    if code in (Op.GATHER, Op.REVERSE_V2) and channels.axis and before:
        axes = np.array(reader.option("axis")) if code == Op.GATHER else given
        return channels if axes is not None and (axes % len(before) - len(before) < channels.axis).all() else moves.LOST
    return moves.LOST if code in (Op.GATHER, Op.REVERSE_V2, Op.GATHER_ND, Op.STRIDED_SLICE, Op.SPACE_TO_DEPTH) else None

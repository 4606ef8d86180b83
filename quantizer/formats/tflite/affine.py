"""Describes the layers that per-channel arithmetic, the .tflite form of batch normalization, can be folded into."""

from collections.abc import Mapping
from functools import partial

from quantizer.core.graph import Affine, Foldable
from quantizer.formats.tflite.constants import Constant, plain_values
from quantizer.formats.tflite.layers import Place, bias_of
from quantizer.graph.affine import affine_of
from quantizer.targets.tflite.weights import FUSED_ACTIVATIONS
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator, Tensor

ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.DIV)
#: The operators whose last axis is their weights' channels, and which have a fused activation in every release.
_ACTIVATING = (Op.FULLY_CONNECTED, Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.CONV_3D)
LAYERS = (*_ACTIVATING, Op.TRANSPOSE_CONV, Op.CONV_3D_TRANSPOSE, Op.BATCH_MATMUL)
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
        owns_weights=len(use.weight.uses) == 1 and use.weight.is_folded,
        is_float32=use.constant.root.type == TensorType.FLOAT32,
    )


def _follower(place: Place, constants: Mapping[Tensor, Constant], last: Operator, reader: Operator) -> Affine | None:
    """Return what `reader` does to the result of `last`, if the layer could do that and its activation too."""
    if last.option(ACTIVATION) or reader.code not in ARITHMETIC or len(reader.inputs) != 2:
        return None
    result, use, activation = last.outputs[0], place.uses[0], reader.option(ACTIVATION)
    is_left, channels = reader.inputs[0] is not result, use.shape[use.channel_axis]
    other = reader.inputs[not is_left]
    if other is None or other.size not in (1, channels) or len(other.shape) > len(result.shape):
        return None
    may_activate = place.operator.code in _ACTIVATING and place.operator.options is not None
    if activation and not (may_activate and activation in FUSED_ACTIVATIONS):
        return None
    values = plain_values(other, constants) if other.type == reader.outputs[0].type == TensorType.FLOAT32 else None
    step = None if values is None else affine_of(reader.kind.lower(), values, is_left, channels, 0)
    takes_bias = place.facts is not None and place.facts.bias is not None
    return step if step and (takes_bias or not step.shift.any()) else None

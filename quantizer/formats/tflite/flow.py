"""The operators of a .tflite model as the operations of a flow. Channels lie along the last axis."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantizer.core.flow import UNBOUNDED, Flow, Kind, Linear, Operation
from quantizer.formats.tflite.constants import READS_NO_VALUES, Constant, is_activation, plain_values
from quantizer.formats.tflite.layers import Layers, Place, bias_of
from quantizer.graph.flow import arithmetic, clamping, joining, slicing, splitting, zero_padding
from quantizer.numerics import curves
from tflite_schema.enums import Activation, Op, Padding
from tflite_schema.graph import Operator, Tensor

Constants = Mapping[Tensor, Constant]
_FUSED: dict[int, tuple[float, float]] = {
    Activation.NONE: UNBOUNDED,
    Activation.RELU: (0, np.inf),
    Activation.RELU6: (0, 6),
    Activation.RELU_N1_TO_1: (-1, 1),
}
_CLAMPS: dict[int, tuple[float, float]] = {
    Op.RELU: (0, np.inf),
    Op.RELU6: (0, 6),
    Op.RELU_N1_TO_1: (-1, 1),
    Op.RELU_0_TO_1: (0, 1),
}
_CURVES: dict[int, tuple[Kind, curves.Curve]] = {
    Op.LOGISTIC: ("curve", curves.sigmoid),
    Op.TANH: ("curve", np.tanh),
    Op.EXP: ("curve", np.exp),
    Op.LOG: ("curve", np.log),
    Op.HARD_SWISH: ("hard swish", curves.hard_swish),
}
_MOVING = (
    *(Op.MAX_POOL_2D, Op.AVERAGE_POOL_2D, Op.RESIZE_BILINEAR, Op.RESIZE_NEAREST_NEIGHBOR),
    *(Op.RESHAPE, Op.SQUEEZE, Op.EXPAND_DIMS, Op.SPACE_TO_BATCH_ND, Op.BATCH_TO_SPACE_ND),
)
_SPLITS = (Op.SPLIT, Op.SPLIT_V)
_LINEAR = (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.TRANSPOSE_CONV, Op.FULLY_CONNECTED)
_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MAXIMUM, Op.MINIMUM)


def describe_flow(layers: Layers) -> Flow:
    constants, operations, shapes = layers.constants, [], dict[str, tuple[int, ...]]()
    pinned = {tensor.label for tensor in layers.outputs}
    for layer, place in layers.places.items():
        operator = place.operator
        sources = [tensor for tensor in operator.inputs if tensor and is_activation(tensor, constants)]
        ends = [*sources, *operator.outputs]
        clamp, found = _FUSED.get(operator.option("fused_activation_function")), []
        if clamp and sources and operator.outputs and all(_has_channels(each, constants) for each in ends):
            plain = Operation(layer, "curve", tuple(tensor.label for tensor in sources), layer.outputs[0], clamp)
            if operator.code in _SPLITS:
                labels, widths = [x.label for x in operator.outputs], [x.shape[-1] for x in operator.outputs]
                found = splitting(plain, labels, widths, sources[0].shape[-1])
            elif len(operator.outputs) == 1 and (operation := _described(plain, place, constants)):
                found = [operation]
        if found:
            operations += found
            shapes |= {tensor.label: tensor.shape for tensor in ends}
        elif operator.code not in READS_NO_VALUES:
            pinned.update(layer.inputs)
    return Flow(operations, shapes, -1, pinned)


def _has_channels(tensor: Tensor, constants: Constants) -> bool:
    is_fixed = 1 < len(tensor.shape) <= 4 and (tensor.shape_signature or tensor.shape)[-1] > 0 and tensor.size > 0
    return is_activation(tensor, constants) and is_fixed and not tensor.is_variable


def _described(plain: Operation, place: Place, constants: Constants) -> Operation | None:
    operator, code = place.operator, place.operator.code
    if code in _ARITHMETIC and len(operator.inputs) == 2:
        is_first = operator.inputs[0] in constants
        constant = plain_values(operator.inputs[0 if is_first else 1], constants)
        return arithmetic(plain, operator.kind[:3].lower(), constant, is_first)
    if code == Op.CONCATENATION:
        return _concatenation(plain, operator)
    if len(plain.inputs) > 1:
        return None
    if code in _LINEAR:
        linear = None if plain.layer.fixed else _linear(place, constants)
        return replace(plain, kind="linear", linear=linear) if linear else None
    source = operator.input(0)
    if source is None or source in constants:
        return None
    if code in _CLAMPS:
        return clamping(plain, *_CLAMPS[code])
    if code in _CURVES:
        return replace(plain, kind=_CURVES[code][0], function=_CURVES[code][1])
    if code in (Op.PRELU, Op.LEAKY_RELU, Op.SPACE_TO_BATCH_ND):
        return replace(plain, kind="scales")
    if code in _MOVING:
        return replace(plain, kind="moves")
    given, rank = plain_values(operator.input(1), constants), len(source.shape)
    if given is None:
        return None
    if code in (Op.MEAN, Op.REDUCE_MAX) and (given % rank != rank - 1).all():
        return replace(plain, kind="moves")
    if code in (Op.SLICE, Op.STRIDED_SLICE) and given.shape == (rank,):
        return _slice(plain, operator, int(given[-1]), constants)
    if code == Op.MIRROR_PAD and given.shape == (rank, 2) and not given[-1].any():
        return replace(plain, kind="moves")
    if code == Op.PAD and given.shape == (rank, 2) and operator.input(2) is None:
        return zero_padding(plain, given, -1, source.shape[-1], operator.outputs[0].shape[-1])
    return None


def _slice(plain: Operation, operator: Operator, start: int, constants: Constants) -> Operation | None:
    assert operator.inputs[0] is not None
    if operator.code == Op.STRIDED_SLICE:
        strides = plain_values(operator.input(3), constants)
        changes_rank = any(map(operator.option, ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")))
        if strides is None or changes_rank or strides[-1] != 1:
            return None
        if operator.option("begin_mask") & (1 << len(strides) - 1):
            start = 0
    return slicing(plain, start, operator.inputs[0].shape[-1], operator.outputs[0].shape[-1])


def _concatenation(plain: Operation, operator: Operator) -> Operation | None:
    widths = [tensor.shape[-1] for tensor in operator.inputs if tensor and tensor.label in plain.inputs]
    result = operator.outputs[0].shape
    return joining(plain, widths, result[-1]) if operator.option("axis") in (-1, len(result) - 1) else None


def _linear(place: Place, constants: Constants) -> Linear | None:
    operator, facts = place.operator, place.facts
    if facts is None or facts.bias is None or len(place.uses) != 1 or len(place.uses[0].weight.uses) > 1:
        return None
    (use,), source, stored = place.uses, operator.input(facts.activation), bias_of(place, constants)
    if source is None or source in constants or (stored is None and operator.input(facts.bias)):
        return None
    channels, input_axis = use.shape[use.channel_axis], 0 if operator.code == Op.DEPTHWISE_CONV_2D else -1
    groups, rest = divmod(source.shape[-1], use.shape[input_axis])
    is_grouped = operator.code in (Op.CONV_2D, Op.DEPTHWISE_CONV_2D)
    if rest or channels % groups or channels != operator.outputs[0].shape[-1] or (groups > 1 and not is_grouped):
        return None
    is_windowed = any(use.shape[axis] > 1 for axis in facts.kernel_axes) and operator.option("padding") == Padding.SAME
    if operator.code == Op.TRANSPOSE_CONV:  # a bias needs a later version of the operator
        return Linear(use.constant.values, 0, -1, bias=stored.values if stored else None, pads=True)
    bias = (lambda: stored.values().reshape(-1)) if stored else lambda: np.zeros(channels)
    is_sequence = operator.code == Op.FULLY_CONNECTED and source.size > source.shape[-1]
    is_inner = operator.outputs[0] not in place.graph.outputs and not operator.option("fused_activation_function")
    open_ends = is_sequence, is_sequence and is_inner
    return Linear(use.constant.values, use.channel_axis, input_axis, groups, bias, is_windowed, open_ends)

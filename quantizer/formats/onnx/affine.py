"""Describes the layers that BatchNormalization and per-channel arithmetic can be folded into, and those nodes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from quantizer.core.graph import Affine, ChannelAxis, Foldable
from quantizer.formats.onnx.file.protos import Type
from quantizer.formats.onnx.graph import Node, Value
from quantizer.formats.onnx.layers import Layers
from quantizer.formats.onnx.operators import BIAS
from quantizer.formats.onnx.weights.sites import Use
from quantizer.graph import moves
from quantizer.graph.affine import affine_of
from quantizer.numerics import Array
from quantizer.targets.onnxruntime import CONVOLUTIONS, PRODUCTS

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_MOVERS = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "DepthToSpace", "SpaceToDepth"),
    *("Gather", "GatherND", "Slice", "Tile", "Expand", "Resize", "Upsample"),
)


def foldable(use: Use, layers: Layers, shape_of: Callable[[Value], tuple[int, ...]]) -> Foldable | None:
    node, shape = use.node, use.shape
    is_product = node.operator in PRODUCTS and len(shape) == 2
    if not (is_product or node.operator in CONVOLUTIONS) or use.position != 1 or use.constant.type != Type.FLOAT:
        return None
    channels, grouped = shape[use.channel_axis], shape
    spread = tuple(-1 if axis == use.channel_axis else 1 for axis in range(len(shape)))
    if node.operator == "ConvTranspose":  # its weights are (inputs, a group's outputs, ...)
        groups = node.attribute("group", 1)
        if groups < 1 or shape[0] % groups:
            return None
        channels, grouped = shape[1] * groups, (groups, -1, *shape[1:])
        spread = (groups, 1, -1, *[1] * len(shape[2:]))

    def rank(value: Value) -> int:
        """Return how many axes a tensor after the layer has, or 0 if that is unknown."""
        passed = node.outputs[0]
        while passed is not value and passed.consumers[0].operator not in _MOVERS:
            passed = passed.consumers[0].outputs[0]
        return len(shape) if passed is value and node.operator != "MatMul" else len(shape_of(value))

    def bias() -> Array | None:
        values = _exact_values(value, layers) if (value := node.input(BIAS)) else None
        if values is None or values.shape[-1:] not in ((), (1,), (channels,)):
            return None
        return np.asarray(values * node.attribute("beta", 1.0))

    return Foldable(
        channels,
        lambda: use.constant.load().reshape(grouped),
        spread,
        bias,
        partial(_follower, layers, rank),
        partial(_mover, layers, shape_of),
        1 - len(shape),
        owns_weights=_is_private(use),
        is_float32=use.constant.source.type == Type.FLOAT,
        bias_operator="Add" if node.operator == "MatMul" else "",
        may_gain_bias=lambda: rank(node.outputs[0]) == len(shape),  # a MatMul does so by becoming a Gemm
    )


def _mover(
    layers: Layers, shape_of: Callable[[Value], tuple[int, ...]], last: Node, reader: Node, channels: ChannelAxis
) -> ChannelAxis | None:
    name = reader.operator
    if name not in _MOVERS or reader.graph is not last.graph or reader.input(0) is not last.outputs[0]:
        return None
    if name in ("Resize", "Upsample") and reader.attribute("mode", b"nearest") != b"nearest":
        return None
    if reader.attribute("coordinate_transformation_mode", b"") == b"tf_crop_and_resize":  # it fills in a constant
        return None
    before, after = shape_of(last.outputs[0]), shape_of(reader.outputs[0])
    match name:
        case "Identity":
            return channels
        case "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze":
            return moves.reshaped(channels, before, after)
        case "Transpose":
            return moves.transposed(channels, reader.attribute("perm", ()) or range(len(before))[::-1])
        case "DepthToSpace":
            return moves.to_space(channels, -3, reader.attribute("blocksize", 0), reader.attribute("mode") == b"CRD")
        case "Gather" if before and channels.axis:
            return channels if reader.attribute("axis", 0) % len(before) - len(before) < channels.axis else moves.LOST
        case "Slice" if reader.input(4) and ((steps := layers.values(reader.input(4))) is None or (steps < 0).any()):
            return moves.LOST
        case "Slice" | "Tile" | "Expand" | "Resize" | "Upsample":
            return moves.beside(channels, before, after)
    return moves.LOST


def _follower(
    layers: Layers, rank: Callable[[Value], int], last: Node, reader: Node, channels: ChannelAxis
) -> Affine | None:
    """Return what `reader` does to the result of `last`."""
    others = [each for each in reader.reads if each is not last.outputs[0]]
    is_arithmetic = reader.operator in _ARITHMETIC
    if reader.graph is not last.graph or not (is_arithmetic or reader.operator == "BatchNormalization"):
        return None
    if not all(each in layers.constants for each in others):
        return None
    arrays = [values for each in others if (values := _exact_values(each, layers)) is not None]
    is_left = reader.reads[0] is not last.outputs[0]
    if is_arithmetic:
        if len(arrays) != 1 or len(others) != 1 or arrays[0].size not in (1, channels.length):
            return None
        if arrays[0].ndim > 1 and arrays[0].ndim > rank(last.outputs[0]):  # it would add axes to the result
            return None
        return affine_of(reader.operator.lower(), arrays[0], is_left, channels)
    if is_left or reader.attribute("training_mode", 0) or [x.shape for x in arrays] != [(channels.length,)] * 4:
        return None
    if 1 - rank(last.outputs[0]) != channels.axis:  # it works on axis 1, which then is not the channels'
        return None
    gain, shift, mean, variance = (x.astype(np.float64) for x in arrays)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + reader.attribute("epsilon", 1e-5))
        return Affine(scale, shift - mean * scale)


def _exact_values(value: Value, layers: Layers) -> Array | None:
    """Return a constant's values, unless a Cast on the way rounds them."""
    constant = layers.constants.get(value)
    return None if constant and constant.type not in (Type.FLOAT, constant.source.type) else layers.values(value)


def _is_private(use: Use) -> bool:
    value = use.node.reads[1]
    while value.only_reader and value.tensor is None and value.producer:
        value = value.producer.reads[0]
    return len(use.weight.uses) == 1 and value.only_reader is not None and value.tensor is not None

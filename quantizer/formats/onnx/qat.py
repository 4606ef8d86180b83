"""Describes the fake quantization that QuantizeLinear and DequantizeLinear nodes spell."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from quantizer.core.graph import QatCodes, RangeRule
from quantizer.formats.onnx.file.protos import BITS, DTYPES, FLOATS, Type
from quantizer.formats.onnx.graph import Node, Value
from quantizer.formats.onnx.layers import Place
from quantizer.formats.onnx.weights.constants import Constant, Constants
from quantizer.numerics import Array
from quantizer.numerics.codecs import CODECS
from quantizer.numerics.ranges import QParams

#: Quantizing their input gives the same codes as quantizing their result.
_PASSING = ("Relu", "MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity", "Clip")


def range_rule(node: Node, constants: Constants) -> RangeRule | None:
    if not node.reads:
        return None
    ends = [node.reads[0].label], [node.outputs[0].label]
    if node.operator in ("QuantizeLinear", "DequantizeLinear") and (qparams := _qparams(node, constants)):
        return RangeRule("quantizes" if node.operator == "QuantizeLinear" else "dequantizes", *ends, qparams)
    if node.operator in _PASSING:
        return RangeRule("passes", *ends, may_clip_first=True, keeps_range=node.operator != "Clip")
    return None


def _qparams(node: Node, constants: Constants) -> QParams | None:
    """Return the node's parameters, if it has one scale and 8 bits."""
    scale, zero = (constants.get(value) if (value := node.input(at)) else None for at in (1, 2))
    if not scale or not zero or scale.size != 1 or zero.size != 1 or zero.type not in (Type.INT8, Type.UINT8):
        return None
    step = float(scale.load().item())
    return QParams(step, int(zero.load().item()) - 128 * (zero.type == Type.UINT8)) if step > 0 else None


def qat_codes(place: Place, constants: Constants) -> Iterator[QatCodes]:
    for source in (use.constant.source for use in place.uses):
        if source.bits and (value := _quantized_value(source.value, constants)) and (codes := constants[value]):
            yield QatCodes(value, value, partial(_data, codes))


def _quantized_value(value: Value, constants: Constants) -> Value | None:
    """Return what a weight is dequantized from, if the graph makes that from stored floats."""
    while (maker := value.producer) and maker.reads:
        value, codes = maker.reads[0], constants.get(maker.reads[0])
        if maker.operator.endswith("DequantizeLinear") and codes and codes.is_codes and codes.type not in FLOATS:
            stored = codes.source.origin.tensor
            return value if stored and stored.data_type in FLOATS and value.producer else None
    return None


def _data(constant: Constant) -> Array:
    codes = constant.load()
    return CODECS[4].pack(codes.astype(np.int8)) if BITS[constant.type] == 4 else codes.astype(DTYPES[constant.type])

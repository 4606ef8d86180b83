"""The activation ranges that QuantizeLinear and DequantizeLinear nodes give a float model."""

from quantizer.formats.onnx.file.protos import Type
from quantizer.formats.onnx.graph import Node
from quantizer.formats.onnx.layers import Layers
from quantizer.formats.trained import Link, spread_ranges
from quantizer.numerics.ranges import Distribution, QParams

#: Quantizing their input gives the same codes as quantizing their result.
_LINKS = ("Relu", "MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity", "Clip")


def trained_ranges(layers: Layers) -> dict[str, Distribution]:
    dequantized, quantized, links = {}, {}, []
    for node in (place.node for place in layers.places.values() if place.node.reads):
        source, result = node.reads[0].label, node.outputs[0].label
        if node.operator == "DequantizeLinear" and (qparams := _qparams(node, layers)):
            dequantized[result] = qparams
        elif node.operator == "QuantizeLinear" and (qparams := _qparams(node, layers)):
            quantized[source] = qparams
        elif node.operator in _LINKS:
            links.append(Link([source], [result], True, keeps_range=node.operator != "Clip"))
    outputs = {label for label, value in layers.model.values.items() if value.is_output}
    return spread_ranges(dequantized, quantized, links, layers.places, outputs) if dequantized else {}


def _qparams(node: Node, layers: Layers) -> QParams | None:
    """If it has one scale, for 8 bits."""
    scale, zero = (layers.constants.get(value) if (value := node.input(at)) else None for at in (1, 2))
    if not scale or not zero or scale.size != 1 or zero.size != 1 or zero.type not in (Type.INT8, Type.UINT8):
        return None
    step = float(scale.load().item())
    return QParams(step, int(zero.load().item()) - 128 * (zero.type == Type.UINT8)) if step > 0 else None

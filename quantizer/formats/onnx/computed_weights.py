"""Finds the weights and biases that an ONNX graph computes from other constants."""

from collections.abc import Iterator

from quantizer.core.layers import Layer
from quantizer.formats.onnx.graph import Node, Value
from quantizer.formats.onnx.layers import Layers
from quantizer.formats.onnx.operators import BIAS, WEIGHTS
from quantizer.formats.onnx.weights.constants import Constants, invariants
from quantizer.targets.onnxruntime import CONVOLUTIONS


def computed_operands(layers: Layers) -> Iterator[tuple[Layer, Value]]:
    constants = layers.constants
    handed_in = {inner: outer for node in layers.model.nodes if node.graphs for outer, inner in invariants(node)}
    for layer, place in layers.places.items():
        for value in _operands(place.node):
            if value in constants and constants[value] is None:
                yield layer, _first_unknown(value, constants, handed_in)


def _operands(node: Node) -> list[Value]:
    if node.operator not in WEIGHTS:
        return []
    positions = [*(WEIGHTS[node.operator][0] or range(len(node.inputs)))]
    positions += [BIAS] * (node.operator in (*CONVOLUTIONS, "Gemm"))
    return [value for position in positions if (value := node.input(position))]


def _is_seen_through(node: Node) -> bool:
    """Tell whether a weight is found through the node, so that only what comes before has to be stored."""
    if node.operator in ("Clip", "Cast"):
        return node.reads[0].comes_from("QuantizeLinear")
    return node.operator in ("Transpose", "Identity", "QuantizeLinear", "DequantizeLinear")


def _first_unknown(value: Value, constants: Constants, handed_in: dict[Value, Value]) -> Value:
    while True:
        maker = value.producer
        earlier = maker.input(0) if maker and maker.reads and _is_seen_through(maker) else handed_in.get(value)
        if earlier is None or constants[earlier]:
            return value
        value = earlier

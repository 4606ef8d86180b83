"""A model's nodes as layers."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from quantizer.core.encoding import FLOAT16, UNCHANGED, Encoding, Scheme
from quantizer.core.layers import NO_FORM, REPORTED_ELEMENTS, Layer, Operand
from quantizer.formats.onnx.file.protos import FLOATS, Type
from quantizer.formats.onnx.graph import ADDED, ModelGraph, Node, Value
from quantizer.formats.onnx.operators import BIAS, SIZES, WEIGHTS, find_operand, is_depthwise
from quantizer.formats.onnx.weights.coded import Coded, find_coded
from quantizer.formats.onnx.weights.constants import Constant, Constants, find_constants
from quantizer.formats.onnx.weights.sites import Use, find_uses
from quantizer.numerics import Array
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.rotation import PLAIN, Basis
from quantizer.targets.onnxruntime import CONVOLUTIONS, is_dense
from tflite_schema.graph import UniqueNames, printable

INT8 = Encoding("int8")


@dataclass(frozen=True, slots=True, eq=False)
class Place:
    """Where a layer lies in the graph."""

    node: Node
    uses: list[Use]
    bias: Constant | None = None  # if it is a constant that is added as it is, with a value for each channel

    def corrected_bias(self, encoded: Encoded) -> Array | None:
        values = None if self.bias is None else self.bias.load().astype(np.float32).reshape(-1)
        return values if values is None or encoded.bias_shift is None else values + encoded.bias_shift


class Layers:
    def __init__(self, model: ModelGraph) -> None:
        self.model = model
        self.constants = constants = find_constants(model)
        nodes = [node for node in model.nodes if node.outputs and node.outputs[0] not in constants]
        coded = {node: found for node in nodes if (found := find_coded(node, constants))}
        scaffolding = {node for node in nodes if node.proto.name.startswith(ADDED)}
        coded = {node: found for node, found in coded.items() if node not in scaffolding}
        scaffolding.update(node for found in coded.values() for node in (*found.tail, *found.helpers))
        uses, names = find_uses(model, constants, coded), UniqueNames()
        self.places: dict[Layer, Place] = {}
        for node in nodes:
            if node not in scaffolding:
                place = Place(node, uses.get(node, []), _bias(node, uses.get(node, []), constants))
                layer = _layer(place, coded.get(node), constants, scaffolding)
                if model.stored.namespace and node.proto.name:  # the name in the file selects it too
                    layer.aliases += (layer.name,)
                    layer.name = model.stored.qualified(layer.name.removeprefix("/"))
                layer.name = names.claim(layer.name)
                self.places[layer] = place

    def values(self, value: Value | None) -> Array | None:
        """Return the values of a constant that is not made of codes, or None if they cannot be had."""
        if value is None or value not in self.constants:
            return None
        if constant := self.constants[value]:
            return None if constant.source.bits else constant.load()
        return dict(self.compute([value])).get(value)

    def compute(self, wanted: Iterable[Value]) -> Iterator[tuple[Value, Array]]:
        from quantizer.formats.onnx.weights.evaluation import computed

        return computed(wanted, self.constants, self.model.opset)

    def with_computed_weights(self) -> list[Layer]:
        """Return the layers with a sizeable constant operand that only the runtime can work out, and so no weight."""
        large: set[Value] = set()
        for node in self.model.nodes:
            if node.outputs and node.outputs[0] in self.constants:
                sizes = (constant.size for value in node.reads if (constant := self.constants.get(value)))
                if max(sizes, default=0) >= REPORTED_ELEMENTS or not large.isdisjoint(node.reads):
                    large.update(value for value in node.outputs if not self.constants[value])
        return [
            layer
            for layer, place in self.places.items()
            if place.node.operator in WEIGHTS
            and any(place.node.input(at) in large for at in WEIGHTS[place.node.operator][0] or (0, 1))
        ]


def _layer(place: Place, coded: Coded | None, constants: Constants, scaffolding: Collection[Node]) -> Layer:
    node, uses = place.node, place.uses
    results = [_result(value) for value in (coded.tail[-1] if coded and coded.tail else node).outputs]
    outputs = tuple([value.label for value in results])
    around = [node, *(coded.tail if coded else ())]
    reads = _reads([*around, *_after(around[-1])], constants, coded.helpers if coded else ())
    name = printable(node.proto.name) or outputs[0]
    layer = Layer(name, printable(node.proto.op_type), tuple(dict.fromkeys(reads)), outputs, aliases=outputs, node=node)
    if node.operator == "If":
        results_of = {
            each.name: tuple(value.label for value in graph.outputs)
            for each, graph in zip((x for x in node.proto.attribute if x.HasField("g")), node.graphs, strict=False)
        }
        layer.branches = (results_of.get("else_branch", ()), results_of.get("then_branch", ()))
    layer.is_hidden = _is_hidden(node)
    if node.operator in SIZES:
        layer.sized_by = tuple([value.label for at in SIZES[node.operator] if (value := node.input(at))])
    if uses:
        layer.uses, layer.has_bias = uses, node.input(BIAS) is not None
        layer.weights = tuple(dict.fromkeys([use.weight for use in uses]))
        layer.aliases += tuple([source.origin.label for use in uses for source in use.weight.copies])
        layer.encoding = _encoding(uses[0], coded.scheme if coded else _scheme(uses[0]))
        layer.fixed = _why_fixed(node, uses)
        layer.bias = partial(_biases, place, constants)
        layer.is_depthwise = is_depthwise(node, uses[0].constant.shape)
        layer.operand = None if layer.fixed else _operand(place)
        is_lookup = node.operator == "Gather" and len(uses[0].shape) == 2 and uses[0].channel_axis == 0
        layer.looks_up_rows = is_lookup and not layer.fixed and uses[0].is_direct
        if is_lookup or (layer.encoding.scheme == "hybrid" and uses[0].position == 1):
            added = _after(around[-1]) if is_lookup else _before(node)
            layer.weights[0].basis = _basis(added, layer.weights[0].columns, is_lookup, constants)
    elif _is_within_qdq(node):
        layer.encoding = INT8
    return layer


def _is_hidden(node: Node) -> bool:
    owner = node.graph.owner
    return owner is not None and (owner.operator not in ("If", "Loop", "Scan") or _is_hidden(owner))


def _after(node: Node) -> Iterator[Node]:
    """Yield the added nodes that lead from a layer's own node to its outputs."""
    for value in node.outputs:
        while value.name.startswith(ADDED) and value.consumers and value.consumers[0].outputs:
            yield value.consumers[0]
            value = value.consumers[0].outputs[0]


def _result(value: Value) -> Value:
    while value.name.startswith(ADDED) and value.consumers and value.consumers[0].outputs:
        value = value.consumers[0].outputs[0]
    return value


def _reads(nodes: list[Node], constants: Constants, helpers: Collection[Node]) -> Iterator[str]:
    seen = set(nodes)
    for node in nodes:  # the loop appends to this list
        for value in node.reads:
            maker = value.producer
            if value in constants or maker in seen:
                continue
            if maker and (value.name.startswith(ADDED) or maker in helpers):
                seen.add(maker)
                nodes.append(maker)
            else:
                yield value.label


def _is_within_qdq(node: Node) -> bool:
    """Tell whether a node reads and writes quantized tensors.

    An activation function may be fused with what it follows.
    """
    reader = node.outputs[0].only_reader
    if node.operator.rpartition(".")[2].startswith("QLinear"):
        return True
    if reader is None or reader.operator != "QuantizeLinear" or not node.reads:
        return False
    source = node.reads[0]
    if node.operator in ("Relu", "Clip") and source.producer and source.producer.reads and source.only_reader:
        return source.comes_from("DequantizeLinear") or source.producer.reads[0].comes_from("DequantizeLinear")
    return source.comes_from("DequantizeLinear") and node.operator != "DequantizeLinear"


def _scheme(use: Use) -> Scheme:
    is_qdq = all(value.comes_from("DequantizeLinear") for value in use.node.reads[:2])
    return "int8" if is_qdq else "weight-only"


def _encoding(use: Use, scheme: Scheme) -> Encoding:
    source = use.constant.source
    if source.scales is None:
        return FLOAT16 if source.type == Type.FLOAT16 else UNCHANGED
    count = source.scales.size
    is_lstm = use.node.operator.endswith("QuantizeLSTM")  # which has scales for each direction
    if count == (use.constant.shape[0] if is_lstm else 1) and use.constant.shape[use.channel_axis] > 1:
        return Encoding(scheme, source.bits, "tensor")
    if source.scales.ndim < 2 or is_lstm:
        return Encoding(scheme, source.bits)
    return Encoding(scheme, source.bits, "block", max(use.node.attribute("block_size", 0), use.constant.size // count))


def _why_fixed(node: Node, uses: list[Use]) -> str:
    if any(use.constant.source.bits for use in uses):
        return "already quantized"
    if node.operator not in WEIGHTS:
        return NO_FORM
    if not all(use.constant.source.is_replaceable for use in uses):
        return "computed from a tensor that has to stay"
    return ""


def _bias(node: Node, uses: list[Use], constants: Constants) -> Constant | None:
    value = node.input(BIAS) if node.operator in (*CONVOLUTIONS, "Gemm") and len(uses) == 1 else None
    bias = constants.get(value) if value else None
    if bias is None or bias.source.bits or bias.type not in FLOATS or uses[0].position != 1:
        return None
    channels = uses[0].constant.shape[uses[0].channel_axis]
    is_plain = node.attribute("alpha", 1.0) == node.attribute("beta", 1.0) == 1
    return bias if is_plain and bias.shape in ((channels,), (1, channels)) else None


def _biases(place: Place, constants: Constants) -> Array:
    """Return the values of its float constants that are no weights, and of those of an Add that follows it."""
    node, weights = place.node, {use.constant for use in place.uses}
    after = node.outputs[0].only_reader
    reads = [*node.reads, *(after.reads if after and after.operator == "Add" else ())]
    found = [each for value in reads if (each := constants.get(value)) and each not in weights and each.type in FLOATS]
    return np.concatenate([np.zeros(0), *(each.load().reshape(-1) for each in found)])


def _operand(place: Place) -> Operand | None:
    use = place.uses[0]
    columns = [axis for position, axis in enumerate(use.order) if position != use.channel_axis]
    if len(place.uses) > 1 or not use.is_direct or columns != sorted(columns):
        return None
    corrects_bias = len(use.weight.uses) == 1 and place.bias is not None
    operand = find_operand(place.node, use.position, use.constant.shape, corrects_bias)
    if operand is None or not is_dense(use):
        return operand
    return replace(operand, rescales_input=True, rotates_input=True, is_linear=place.node.attribute("alpha", 1.0) == 1)


def _before(node: Node) -> Iterator[Node]:
    """Yield the added nodes that lead back from a layer's own node to its first input."""
    value = node.reads[0]
    while value.name.startswith(ADDED) and value.producer and value.producer.reads:
        yield value.producer
        value = value.producer.reads[0]


def _basis(added: Iterable[Node], columns: int, is_lookup: bool, constants: Constants) -> Basis:
    """Return what these nodes do to each row of activations. After a lookup, a Mul only decodes it."""
    factors, group = None, 0
    for node in added:
        constant = constants.get(node.reads[-1]) if node.operator in ("Mul", "MatMul") else None
        if constant and node.operator == "Mul" and constant.shape == (columns,) and not is_lookup:
            factors = constant.load()
        elif constant and node.operator == "MatMul" and constant.size and len(constant.shape) == 2:
            group = size if (size := constant.shape[0]).bit_count() == 1 and columns % size == 0 else 0
    return Basis(factors, group) if group or factors is not None else PLAIN

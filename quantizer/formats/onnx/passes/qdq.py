"""Full-integer layers, in QDQ form: QuantizeLinear and DequantizeLinear nodes that a runtime fuses into kernels."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from quantizer.core.layers import Layer
from quantizer.core.plan import IntegerInputs, Plan
from quantizer.formats.onnx.file.protos import Type
from quantizer.formats.onnx.graph import Node, Value
from quantizer.formats.onnx.layers import Place
from quantizer.formats.onnx.operators import BIAS
from quantizer.formats.onnx.passes.draft import Draft, Steps
from quantizer.formats.onnx.passes.storage import MIDDLE, Plain
from quantizer.formats.onnx.passes.weights import WeightsPass
from quantizer.numerics import Array
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.ranges import Distribution, QParams
from quantizer.targets.onnxruntime import CONVOLUTIONS, PRODUCTS

#: They only move or pick values, so their result keeps their input's scale and zero point.
_MOVING = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze")
_CLAMPS = ("Relu", "Clip")
#: For the others, how many of their first inputs are activations; None for all.
_COMPUTING = {"Add": 2, "Mul": 2, "Concat": None, "AveragePool": 1, "GlobalAveragePool": 1, "LeakyRelu": 1}
_COMPUTING |= dict.fromkeys(("Sigmoid", *_CLAMPS, *_MOVING), 1)
_LARGEST_BIAS = 2.0**30
_SCALE_SPREAD = 2.0**-16


def activations(node: Node) -> list[Value]:
    return node.reads[: _COMPUTING.get(node.operator, 1)]


def may_follow(node: Node) -> bool:
    """Tell whether a node without weights can stay in integers after an integer layer."""
    return node.operator in _COMPUTING and bool(node.reads) and len(node.outputs) == 1 and node.graph.owner is None


def obstacle(place: Place) -> str | None:
    node, use = place.node, place.uses[0]
    if node.graph.owner:
        return "full-integer layers are not made inside If, Loop and Scan"
    if use.constant.type != Type.FLOAT:
        return "does not compute in float32"
    is_dense = use.position == 1 and len(use.order) == 2 and node.attribute("alpha", 1.0) == 1
    if (node.operator in PRODUCTS and not is_dense) or (node.input(BIAS) and place.bias is None):
        return "no full-integer kernel for this form of the operator"
    return None


def integer_layers(places: Iterable[Place]) -> list[Place]:
    """Return the layers that are full-integer if all of these, in running order, are asked to be.

    A layer without weights is only if its inputs already are. A product gives float, which its kernel does for free.
    So masks, normalization and logits stay in float, where 8 bits would ruin them.
    """
    chosen, quantized = [], set[Value]()
    for place in places:
        node = place.node
        if place.uses or (may_follow(node) and quantized.issuperset(activations(node))):
            chosen.append(place)
            if node.operator not in PRODUCTS:
                quantized.add(node.outputs[0])
    return chosen


def needed_labels(place: Place) -> list[str]:
    results = [] if place.node.operator in PRODUCTS else place.node.outputs
    return [value.label for value in (*activations(place.node), *results)]


def why_uncalibrated(place: Place, distributions: Mapping[str, Distribution]) -> str:
    found = [distributions.get(label) for label in needed_labels(place)]
    if not all(found):
        return "no sample reached it"
    is_wild = any(each and (each.is_masked or each.has_nan) for each in found)
    return "its activations hold masks, NaN or infinity" if is_wild else ""


def decide(places: Mapping[Layer, Place], plan: Plan, distributions: Mapping[str, Distribution]) -> None:
    """Add these layers' quantization parameters and weights to the plan. They come in running order."""
    nodes, fused = {place.node for place in places.values()}, set()
    for layer, place in places.items():
        node, result = place.node, place.node.outputs[0]
        inputs = plan.integer[layer] = IntegerInputs()
        for position, value in enumerate(() if node in fused else activations(node)):
            inputs.qparams[position] = plan.activations.get(value.label) or distributions[value.label].qparams()
        if place.uses:
            encoded = plan.weights[layer.weights[0]]
            bias = place.corrected_bias(encoded)
            steps = None if bias is None else np.abs(bias) / inputs.qparams[0].scale
            inputs.weights[1] = _with_room_for_bias(encoded, steps)
        reader = result.only_reader
        if reader in nodes and reader and reader.operator in _CLAMPS and node.operator in ("Conv", "Add"):
            fused.add(reader)  # its range is narrower, and the runtime folds it into the QuantizeLinear
        elif node.operator not in PRODUCTS:
            is_moved = node.operator in _MOVING
            plan.activations[result.label] = inputs.qparams[0] if is_moved else distributions[result.label].qparams()


class Qdq:
    def __init__(self, draft: Draft, weights: WeightsPass) -> None:
        self._draft, self._weights = draft, weights
        self._quantized: dict[Value, str] = {}

    def apply(self, plan: Plan, places: Mapping[Layer, Place]) -> None:
        for layer, inputs in plan.integer.items():
            node, edit = places[layer].node, self._draft.edit(places[layer].node)
            for position, qparams in inputs.qparams.items():
                value = node.reads[position]
                if value not in self._quantized:
                    self._quantized[value] = self._qdq(edit.before, value.name, qparams)
                edit.core.input[position] = self._quantized[value]
            if inputs.weights:
                self._give_weights(places[layer], inputs.weights[1], inputs.qparams[0].scale)
            if written := plan.activations.get(node.outputs[0].label):
                self._qdq(edit.after, edit.divert(), written)
                self._quantized[node.outputs[0]] = node.outputs[0].name
        self._shield({places[layer].node for layer in plan.integer})

    def _qdq(self, steps: Steps, name: str, qparams: QParams) -> str:
        parameters = (
            self._draft.constant(np.float32(qparams.scale)),
            self._draft.constant(np.uint8(qparams.zero_point + 128)),
        )
        return steps.add("DequantizeLinear", steps.add("QuantizeLinear", name, *parameters), *parameters)

    def _give_weights(self, place: Place, widened: Encoded, input_scale: float) -> None:
        (use,), edit, draft = place.uses, self._draft.edit(place.node), self._draft
        encoded, bias = self._weights.encoded[use.weight], place.corrected_bias(widened)
        is_unsigned = self._weights.is_unsigned(use.weight)
        weight = self._weights.stored(use.weight) if widened is encoded else Plain(draft, widened, is_unsigned)
        assert isinstance(weight, Plain) and widened.scales is not None
        shape = widened.scales.shape if widened.scales.size > 1 else ()

        def dequantized(codes: str, scales: Array, *zero: str, axis: int) -> str:
            stored = draft.constant(scales.reshape(shape))
            return edit.before.add("DequantizeLinear", codes, stored, *zero, **({"axis": axis} if shape else {}))

        zero = draft.constant(np.full(shape, MIDDLE, np.uint8) if is_unsigned else np.zeros(shape, np.int8))
        edit.core.input[1] = dequantized(weight.codes(use.order), widened.scales, zero, axis=use.channel_axis)
        if bias is not None:
            scales = widened.scales * np.float32(input_scale)
            codes = np.rint(bias.astype(np.float64) / scales).astype(np.int32)
            edit.core.input[BIAS] = dequantized(draft.constant(codes), scales, axis=0)

    def _shield(self, integer: Collection[Node]) -> None:
        """Keep ONNX Runtime from quantizing a float convolution or Gemm that it finds between two QDQs.

        It does so per tensor and unasked. A Sum of one input hides the first of them.
        """
        reached = {value for value, name in self._quantized.items() if name == value.name}
        for node in self._draft.model.main.nodes:
            if node not in integer and node.reads and node.reads[0] in reached:
                if node.operator in (*CONVOLUTIONS, *PRODUCTS):
                    edit = self._draft.edit(node)
                    if edit.core.op_type == node.operator and edit.core.input[0] == node.reads[0].name:
                        edit.core.input[0] = edit.before.add("Sum", edit.core.input[0])
                elif node.operator in (*_MOVING, *_CLAMPS, "Slice", "Identity", "Dropout", "Cast", "Pad"):
                    reached.update(node.outputs)  # the runtime moves a QDQ across these, or removes them


def _with_room_for_bias(encoded: Encoded, bias_in_steps: Array | None) -> Encoded:
    """Widen the scales of channels whose weights are so near zero that their bias would overflow 32 bits."""
    assert encoded.scales is not None
    least = np.maximum(encoded.scales.max() * _SCALE_SPREAD, 1e-18)  # the runtime may fuse a later Add as the bias
    if bias_in_steps is not None:
        least = np.maximum(least, bias_in_steps / _LARGEST_BIAS)
    scales = np.maximum(encoded.scales, least.max() if encoded.scales.size == 1 else least).astype(np.float32)
    if np.array_equal(scales, encoded.scales):
        return encoded
    along = [-1 if axis == encoded.channel_axis else 1 for axis in range(len(encoded.shape))]
    codes = np.rint(encoded.codes() * (encoded.scales / scales).reshape(along)).astype(np.int8)
    return replace(encoded, data=codes.reshape(-1).view(np.uint8), scales=scales)

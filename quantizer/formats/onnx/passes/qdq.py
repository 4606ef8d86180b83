"""Full-integer layers, as the QuantizeLinear and DequantizeLinear pairs that a runtime fuses into integer kernels."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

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

#: They only move or pick values, so their result keeps their input's grid.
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
    """Whether a node without weights can stay in integers after an integer layer."""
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
    """Those that are full-integer if all of these, in running order, are asked to be.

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


class Qdq:
    def __init__(self, draft: Draft, weights: WeightsPass, distributions: Mapping[str, Distribution]) -> None:
        self._draft, self._weights, self._distributions = draft, weights, distributions
        self._quantized: dict[Value, tuple[str, QParams]] = {}

    def apply(self, places: Collection[Place]) -> None:
        nodes, fused = {place.node for place in places}, set()
        for place in places:
            node, edit = place.node, self._draft.edit(place.node)
            if node not in fused:
                for position, value in enumerate(activations(node)):
                    if value not in self._quantized:
                        qparams = self._distributions[value.label].qparams()
                        self._quantized[value] = self._qdq(edit.before, value.name, qparams), qparams
                    edit.core.input[position] = self._quantized[value][0]
            if place.uses:
                self._give_weights(place)
            result = node.outputs[0]
            reader = result.only_reader
            if reader in nodes and reader and reader.operator in _CLAMPS and node.operator in ("Conv", "Add"):
                fused.add(reader)  # its range is narrower, and the runtime folds it into the QuantizeLinear
            elif node.operator not in PRODUCTS:
                is_moved = node.operator in _MOVING
                qparams = self._quantized[node.reads[0]][1] if is_moved else self._distributions[result.label].qparams()
                self._qdq(edit.after, edit.divert(), qparams)
                self._quantized[result] = result.name, qparams
        self._shield(nodes)

    def _qdq(self, steps: Steps, name: str, qparams: QParams) -> str:
        parameters = (
            self._draft.constant(np.float32(qparams.scale)),
            self._draft.constant(np.uint8(qparams.zero_point + 128)),
        )
        return steps.add("DequantizeLinear", steps.add("QuantizeLinear", name, *parameters), *parameters)

    def _give_weights(self, place: Place) -> None:
        (use,), edit, draft = place.uses, self._draft.edit(place.node), self._draft
        input_scale, bias = self._quantized[place.node.reads[0]][1].scale, self._weights.bias(place)
        encoded = self._weights.encoded[use.weight]
        widened = _with_room_for_bias(encoded, None if bias is None else np.abs(bias) / input_scale)
        weight = self._weights.stored(use.weight) if widened is encoded else Plain(draft, widened, is_unsigned=True)
        assert isinstance(weight, Plain) and widened.scales is not None
        shape = widened.scales.shape if widened.scales.size > 1 else ()

        def dequantized(codes: str, scales: Array, *zero: str, axis: int) -> str:
            stored = draft.constant(scales.reshape(shape))
            return edit.before.add("DequantizeLinear", codes, stored, *zero, **({"axis": axis} if shape else {}))

        zero = draft.constant(np.full(shape, MIDDLE, np.uint8))
        edit.core.input[1] = dequantized(weight.codes(use.order), widened.scales, zero, axis=use.channel_axis)
        if bias is not None:
            scales = widened.scales * np.float32(input_scale)
            codes = np.rint(bias.astype(np.float64) / scales).astype(np.int32)
            edit.core.input[BIAS] = dequantized(draft.constant(codes), scales, axis=0)

    def _shield(self, integer: Collection[Node]) -> None:
        """ONNX Runtime quantizes the weights of a float convolution or Gemm that it finds between two pairs, per
        tensor and unasked. A Sum of one input hides the first pair."""
        reached = {value for value, (name, _) in self._quantized.items() if name == value.name}
        for node in self._draft.model.main.nodes:
            if node not in integer and node.reads and node.reads[0] in reached:
                if node.operator in (*CONVOLUTIONS, *PRODUCTS):
                    edit = self._draft.edit(node)
                    if edit.core.op_type == node.operator and edit.core.input[0] == node.reads[0].name:
                        edit.core.input[0] = edit.before.add("Sum", edit.core.input[0])
                elif node.operator in (*_MOVING, *_CLAMPS, "Slice", "Identity", "Dropout", "Cast", "Pad"):
                    reached.update(node.outputs)  # the runtime moves pairs across these, or removes them


def _with_room_for_bias(encoded: Encoded, bias_in_steps: Array | None) -> Encoded:
    """A channel whose weights are next to zero has so small a scale that its bias would overflow 32 bits."""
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

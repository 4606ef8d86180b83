"""The nodes of an ONNX model's main graph as the operations of a flow. Channels lie along the second axis."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from quantizer.core.flow import Flow, Kind, Linear, Operation
from quantizer.formats.onnx.file.protos import Type
from quantizer.formats.onnx.graph import Node, Value
from quantizer.formats.onnx.layers import Layers, Place
from quantizer.formats.onnx.operators import BIAS
from quantizer.graph.flow import arithmetic, clamping, joining, slicing, splitting, zero_padding
from quantizer.numerics import Array, curves
from quantizer.targets.onnxruntime import CONVOLUTIONS, PRODUCTS

_CURVES: dict[str, tuple[Kind, curves.Curve]] = {
    "Sigmoid": ("curve", curves.sigmoid),
    "Tanh": ("curve", np.tanh),
    "Softplus": ("curve", curves.softplus),
    "Exp": ("curve", np.exp),
    "Log": ("curve", np.log),
    "HardSwish": ("hard swish", curves.hard_swish),
    "Identity": ("moves", curves.identity),
}
#: Each keeps the channels apart if it keeps the first two axes.
_MOVING = ("MaxPool", "GlobalMaxPool", "GlobalAveragePool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Upsample")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Min", "Max")
_LINEAR = (*CONVOLUTIONS, *PRODUCTS)
_USUAL_SEQUENCE = (1, 1, 0)  # stands for a shape that cannot be inferred. The samples show whether it has this rank


def describe_flow(layers: Layers, shapes: Mapping[str, tuple[int, ...]]) -> Flow:
    """Describe the main graph as a flow. `shapes` are by name."""
    transformer = _of_sequences(layers, shapes)
    convolved = sum(layer.elements for layer, place in layers.places.items() if place.node.operator in CONVOLUTIONS)
    # A transformer of pictures or sound begins with convolutions, but most of its weights are dense.
    if sum(each.layer.elements for each in transformer.operations) > convolved:
        return transformer
    describer, operations, known = _Describer(layers, shapes), [], dict[str, tuple[int, ...]]()
    pinned = {label for label, value in layers.model.values.items() if value.is_output}
    for layer, place in layers.places.items():
        node = place.node
        reads = node.reads if node.operator in (*_ARITHMETIC, "Concat") else node.reads[:1]
        sources, found = [value for value in reads if value not in layers.constants], []
        ends = [*sources, *node.outputs]
        if sources and node.graph.owner is None and all(len(shapes.get(value.name, ())) > 1 for value in ends):
            plain = Operation(layer, "curve", tuple(value.label for value in sources), node.outputs[0].label)
            found = describer.operations(plain, place)
        if found:
            operations += found
            known |= {value.label: shapes[value.name] for value in ends}
            pinned.update(value.label for value in node.reads[len(reads) :])
        elif node.operator not in ("Shape", "Size"):
            pinned.update(layer.inputs)
    return Flow(operations, known, 1, pinned, has_hard_sigmoid=True)


def _of_sequences(layers: Layers, shapes: Mapping[str, tuple[int, ...]]) -> Flow:
    """Describe just the dense layers of a transformer, whose channels lie along the last axis."""
    operations, known = [], dict[str, tuple[int, ...]]()
    for layer, place in layers.places.items():
        node = place.node
        if node.operator != "MatMul" or layer.fixed or node.graph.owner or not _has_own_weights(place):
            continue
        (use,), source, result = place.uses, node.reads[0], node.outputs[0]
        leading = shapes.get(source.name, _USUAL_SEQUENCE)[:-1]
        if len(use.shape) == 2 and len(leading) > 1:
            linear = Linear(use.constant.load, 1, 0, open_ends=(True, False))  # an integer product gives float
            operations.append(Operation(layer, "linear", (source.label,), result.label, linear=linear))
            known |= {source.label: (*leading, use.shape[0]), result.label: (*leading, use.shape[1])}
    return Flow(operations, known, -1, known.keys())


def _has_own_weights(place: Place) -> bool:
    if len(place.uses) != 1 or len((use := place.uses[0]).weight.uses) > 1:
        return False
    return use.position == 1 and use.constant.type == Type.FLOAT and place.node.reads[1].only_reader is not None


class _Describer:
    def __init__(self, layers: Layers, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._layers, self._shapes = layers, shapes

    def operations(self, plain: Operation, place: Place) -> list[Operation]:
        node = place.node
        if node.operator == "Split" and self._is_along_channels(node):
            labels, widths = [x.label for x in node.outputs], [self._shape(x)[1] for x in node.outputs]
            return splitting(plain, labels, widths, self._shape(node.reads[0])[1])
        found = self._single(plain, place) if len(node.outputs) == 1 else None
        return [found] if found else []

    def _shape(self, value: Value) -> tuple[int, ...]:
        return self._shapes.get(value.name, ())

    def _is_along_channels(self, node: Node) -> bool:
        return bool(node.attribute("axis", 0) % len(self._shape(node.outputs[0])) == 1)

    def _given(self, node: Node, position: int, name: str) -> Array | None:
        """Return what older opsets give as an attribute, and newer ones as an input. Empty if it is left out."""
        value = node.input(position)
        given = self._layers.values(value) if value else np.array(node.attribute(name, None) or ())
        return None if given is None else given.reshape(-1)

    def _single(self, plain: Operation, place: Place) -> Operation | None:
        node, name = place.node, place.node.operator
        before, after = self._shape(node.reads[0]), self._shape(node.outputs[0])
        if name in _ARITHMETIC and len(node.reads) == 2:
            is_first = node.reads[0] in self._layers.constants
            constant = self._layers.values(node.reads[0 if is_first else 1])
            ranks = {len(self._shape(value)) for value in node.reads if value.label in plain.inputs}
            return arithmetic(plain, name.lower(), constant, is_first) if ranks == {len(after)} else None
        if name == "Concat" and self._is_along_channels(node) and len(plain.inputs) == len(node.reads):
            return joining(plain, [self._shape(value)[1] for value in node.reads], after[1])
        if name in _LINEAR:
            linear = None if plain.layer.fixed else _linear(place, before, after)
            return replace(plain, kind="linear", linear=linear) if linear else None
        if name == "Pad":
            return self._pad(plain, node, before, after)
        if name == "Slice":
            return self._slice(plain, node, before, after)
        if name in ("Reshape", "Flatten") and math.prod(before) != math.prod(after):  # some length was only guessed
            return None
        return self._of_one_input(plain, node, len(before)) if before[:2] == after[:2] else None

    def _of_one_input(self, plain: Operation, node: Node, rank: int) -> Operation | None:
        match node.operator:
            case name if name in _CURVES:
                return replace(plain, kind=_CURVES[name][0], function=_CURVES[name][1])
            case name if name in _MOVING:
                return replace(plain, kind="moves")
            case "HardSigmoid":
                alpha, beta = node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
                return replace(plain, function=partial(curves.hard_sigmoid, alpha=alpha, beta=beta))
            case "Relu":
                return clamping(plain, 0, np.inf)
            case "Clip":
                low, high = self._bound(node, 1, "min", -np.inf), self._bound(node, 2, "max", np.inf)
                return None if low is None or high is None else clamping(plain, low, high)
            case "LeakyRelu" | "PRelu":
                return replace(plain, kind="scales")
            case "AveragePool":
                return replace(plain, kind="scales" if node.attribute("count_include_pad", 0) else "moves")
            case "Resize" if node.attribute("coordinate_transformation_mode", b"") != b"tf_crop_and_resize":
                return replace(plain, kind="moves")
            case "ReduceMean" | "ReduceMax":
                axes = self._given(node, 1, "axes")
                return replace(plain, kind="moves") if axes is not None and axes.size and min(axes % rank) > 1 else None
        return None

    def _bound(self, node: Node, position: int, name: str, absent: float) -> float | None:
        if node.input(position) is None:
            return float(node.attribute(name, absent))
        values = self._layers.values(node.input(position))
        return float(values.item()) if values is not None and values.size == 1 else None

    def _pad(self, plain: Operation, node: Node, before: tuple[int, ...], after: tuple[int, ...]) -> Operation | None:
        if node.attribute("mode", b"constant") != b"constant":
            return replace(plain, kind="moves") if before[:2] == after[:2] else None
        pads = self._given(node, 1, "pads")
        if pads is None or pads.size != 2 * len(before) or node.input(3) or self._bound(node, 2, "value", 0.0) != 0:
            return None
        return zero_padding(plain, pads.reshape(2, -1).T, 1, before[1], after[1])

    def _slice(self, plain: Operation, node: Node, before: tuple[int, ...], after: tuple[int, ...]) -> Operation | None:
        starts, axes, steps = (self._given(node, *each) for each in ((1, "starts"), (3, "axes"), (4, "steps")))
        if starts is None or axes is None or steps is None:
            return None
        sliced = (axes % len(before)).tolist() if axes.size else list(range(starts.size))
        if 1 not in sliced:
            return replace(plain, kind="moves")
        return slicing(plain, int(starts[sliced.index(1)]), before[1], after[1]) if (steps == 1).all() else None


def _linear(place: Place, before: tuple[int, ...], after: tuple[int, ...]) -> Linear | None:
    if not _has_own_weights(place):
        return None
    node, (use,) = place.node, place.uses
    groups, output_axis = node.attribute("group", 1), use.channel_axis
    is_plain = node.attribute("alpha", 1.0) == node.attribute("beta", 1.0) == 1 and not node.attribute("transA", 0)
    if not is_plain or (node.input(BIAS) and place.bias is None):
        return None
    if len(before) != len(use.shape) or (node.operator == "MatMul" and len(before) != 2) or output_axis > 1:
        return None
    fits = groups > 0 and (before[1], after[1]) == (use.shape[1 - output_axis] * groups, use.shape[output_axis])
    is_transposed = node.operator == "ConvTranspose"
    if not fits or after[1] % groups or (is_transposed and groups > 1):
        return None

    def bias() -> Array:
        return np.zeros(after[1]) if place.bias is None else place.bias.load().reshape(-1)

    is_same = node.attribute("auto_pad", b"").startswith(b"SAME") and max(use.shape[2:], default=1) > 1
    pads = is_transposed or is_same or any(node.attribute("pads", ()))
    return Linear(
        use.constant.load, output_axis, 1 - output_axis, groups, None if node.operator == "MatMul" else bias, pads
    )

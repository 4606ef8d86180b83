"""A model's operators as layers."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from quantizer.core.encoding import FLOAT16, UNCHANGED, Encoding, Granularity
from quantizer.core.errors import ModelError
from quantizer.core.layers import NO_FORM, UNDECLARED, UNUSUAL_FORM, CustomOperator, Layer, Operand, Weight
from quantizer.formats.tflite.bases import Rotation, basis_of, find_rotations
from quantizer.formats.tflite.constants import Constant, find_constants
from quantizer.formats.tflite.operands import find_operand, looks_up_rows
from quantizer.formats.tflite.sites import Use, find_uses
from quantizer.numerics import Array
from quantizer.targets.tflite.calls import called_indices
from quantizer.targets.tflite.operators import Weights, weight_facts
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import BITS, FormatError, Model, Operator, Subgraph, Tensor, UniqueNames

_INTEGER_SCHEMES: dict[int, Encoding] = {
    TensorType.INT8: Encoding("int8"),
    TensorType.UINT8: Encoding("int8"),
    TensorType.INT16: Encoding("int16x8"),
}
_ADDED_AFTER = (Op.QUANTIZE, Op.DEQUANTIZE, Op.RELU, Op.RELU6, Op.RELU_N1_TO_1)
#: The positions of the inputs whose values can make an operator's output any size.
_SIZES: dict[int, tuple[int, ...]] = {
    Op.RANGE: (0, 1, 2), Op.FILL: (0,), Op.BROADCAST_TO: (1,), Op.TILE: (1,), Op.PAD: (1,), Op.PADV2: (1,),
    Op.ONE_HOT: (1,), Op.RESIZE_BILINEAR: (1,), Op.RESIZE_NEAREST_NEIGHBOR: (1,),
}  # fmt: skip
_STAND_IN, _GENERATED = re.compile(r"(result|linear):\d+"), re.compile(r"[a-z0-9]+:\d+")

_STATEFUL = (Op.ASSIGN_VARIABLE, Op.HASHTABLE_IMPORT, Op.CUSTOM)


@dataclass(frozen=True, slots=True)
class Place:
    """Where a layer lies in the graph."""

    graph: Subgraph
    operator: Operator
    facts: Weights | None
    uses: list[Use]


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise ModelError(f"cannot read {name}: {error}") from error


class Layers:
    """A graph with its constants and layers, each found when it is first needed."""

    def __init__(self, graph: Model, name: str, declared: Mapping[str, CustomOperator]) -> None:
        self.graph, self.name, self.declared = graph, name, declared
        self.inherited_names: dict[Operator, str] = {}  # of the layers, as they were before an edit

    @cached_property
    def constants(self) -> dict[Tensor, Constant]:
        return find_constants(self.graph)

    @cached_property
    def outputs(self) -> set[Tensor]:
        return self.graph.outputs()

    @cached_property
    def places(self) -> dict[Layer, Place]:
        with reading(self.name):
            places = _find_layers(self.graph, self.constants, self.declared)
        for layer in places:
            layer.name = self.inherited_names.get(layer.node, layer.name)
        return places

    @cached_property
    def layers(self) -> list[Layer]:
        return list(self.places)


def _find_layers(
    model: Model, constants: Mapping[Tensor, Constant], declared: Mapping[str, CustomOperator]
) -> dict[Layer, Place]:
    uses = find_uses(model, constants, declared)
    tails = {operator: _gather_tail(found[0], constants) for operator, found in uses.items()}
    rotations = find_rotations(model, constants)
    absorbed = {operator for tail in tails.values() for operator in tail}
    absorbed.update(operator for rotation in rotations.values() for operator in rotation.operators)
    layers = {}
    for graph in model.subgraphs:
        for operator in graph.operators:
            if operator not in absorbed and not (operator.outputs and operator.outputs[0] in constants):
                custom = declared.get(operator.kind)
                place = Place(graph, operator, weight_facts(operator.code, custom), uses.get(operator, []))
                layer = _layer(place, tails.get(operator, []), rotations, constants)
                layer.name = layer.name if layer.outputs else model.qualified(layer.name)
                layer.declared, layers[layer] = custom, place
    if model.subgraphs[1:]:
        turns = {operator: turn for turn, operator in enumerate(_as_they_run(model))}
        for layer in layers:
            layer.turn = turns[layer.node]
    _share_zero_points([weight for layer in layers if not layer.fixed for weight in layer.weights])
    _restore_names(model, layers)
    _shorten_names(list(layers))
    return layers


def _as_they_run(model: Model) -> Iterator[Operator]:
    """Yield every operator once, with those of a subgraph right after the first one that calls it."""
    waiting = dict(enumerate(model.subgraphs))
    while waiting:
        stack = [iter(waiting.pop(min(waiting)).operators)]
        while stack:
            if (operator := next(stack[-1], None)) is None:
                stack.pop()
                continue
            yield operator
            called = [index for index in dict.fromkeys(called_indices(operator)) if index in waiting]
            stack += [iter(waiting.pop(index).operators) for index in reversed(called)]


def _share_zero_points(weights: list[Weight]) -> None:
    """Count zero points only for the largest of the weights with as many channels, since the writer shares them."""
    largest = {weight.channels: weight for weight in sorted(weights, key=lambda weight: weight.size)}
    for weight in weights:
        weight.shares_zero_points = largest[weight.channels] is not weight


def _layer(
    place: Place, tail: list[Operator], rotations: Mapping[Tensor, Rotation], constants: Mapping[Tensor, Constant]
) -> Layer:
    operator = place.operator
    results = (tail[-1] if tail else operator).outputs
    outputs = tuple([tensor.label for tensor in results])
    inputs = tuple([x.label for x in operator.inputs if x is not None and x not in constants and not x.is_variable])
    layer = Layer(outputs[0] if outputs else operator.kind, operator.kind, inputs, outputs, aliases=outputs)
    layer.node, layer.uses = operator, place.uses
    layer.may_keep_state = operator.code in _STATEFUL or any(x and x.is_variable for x in operator.inputs)
    if operator.code in _SIZES:
        layer.sized_by = tuple([tensor.label for at in _SIZES[operator.code] if (tensor := operator.input(at))])
    if results and results[0].quantization:
        layer.encoding = _INTEGER_SCHEMES.get(results[0].type, UNCHANGED)
    if place.uses:
        layer.weights = tuple(dict.fromkeys([use.weight for use in place.uses]))
        layer.aliases += tuple([weight.name for weight in layer.weights])
        layer.encoding = _encoding(place.uses[0], layer.encoding)
        layer.fixed = _why_fixed(place)
        layer.has_bias = bool(place.facts and place.facts.bias and operator.input(place.facts.bias))
        layer.bias = partial(_biases, place, constants)
        layer.is_depthwise = operator.code == Op.DEPTHWISE_CONV_2D
        layer.operand = None if layer.fixed else _operand(place, constants)
        layer.looks_up_rows = not layer.fixed and place.uses[0].is_direct and looks_up_rows(operator)
        _take_in_basis(layer, results[0] if results else None, rotations, constants)
    if len(tail) == 3:
        layer.encoding = Encoding("weight-only", layer.encoding.bits)
        _apply_row_scales(place.uses[0], constants[tail[1].inputs[0] or results[0]])
    return layer


def _encoding(use: Use, by_output: Encoding) -> Encoding:
    root = use.constant.root
    if root.type == TensorType.FLOAT16:
        return FLOAT16
    if root.quantization is None and root.blocks is None:
        return UNCHANGED
    per_channel = root.quantization is not None and len(root.quantization.scale) > 1
    block_size = 0
    if root.blocks:  # without a size or a shape, it has a scale for each index of several axes
        has_blocks = root.blocks.size or root.blocks.details.get("block_shape")
        per_channel, block_size = True, math.prod(root.blocks.extents(root.shape)) if has_blocks else 0
    granularity: Granularity = "block" if block_size else "channel" if per_channel else "tensor"
    is_hybrid = use.tensor.type == root.type and use.node.code != Op.GATHER
    scheme = by_output.scheme if by_output.is_full_integer else "hybrid" if is_hybrid else "weight-only"
    return Encoding(scheme, BITS.get(root.type, 8), granularity, block_size)


def _why_fixed(place: Place) -> str:
    operator, facts = place.operator, place.facts
    if reason := next((use.weight.fixed for use in place.uses if use.weight.fixed), ""):
        return reason
    if facts is None and operator.code == Op.CUSTOM:
        return UNDECLARED
    if facts is None:
        return NO_FORM
    if not operator.outputs or any(x.type != TensorType.FLOAT32 for x in [*operator.outputs, place.uses[0].tensor]):
        return "does not compute in float32"
    rank = len(facts.kernel_axes) + 2 if facts.kernel_axes else 2 if operator.code == Op.FULLY_CONNECTED else None
    is_unusual = rank not in (None, len(place.uses[0].tensor.shape)) or operator.input(facts.activation) is None
    if is_unusual or operator.option("weights_format") or operator.option("kernel_type"):
        return UNUSUAL_FORM
    return ""


def _operand(place: Place, constants: Mapping[Tensor, Constant]) -> Operand | None:
    use, facts = place.uses[0], place.facts
    if facts is None or len(place.uses) > 1 or not use.is_direct or place.operator.input(facts.activation) in constants:
        return None
    corrects_bias = len(use.weight.uses) == 1 and bias_of(place, constants) is not None
    return find_operand(place.operator, facts, use.tensor.shape, corrects_bias)


def bias_of(place: Place, constants: Mapping[Tensor, Constant]) -> Constant | None:
    """Return the layer's bias, if it is a float constant with a value for each channel."""
    bias = None if place.facts is None or place.facts.bias is None else place.operator.input(place.facts.bias)
    if bias is None or bias not in constants or bias.type != TensorType.FLOAT32 or not place.uses:
        return None
    constant, use = constants[bias], place.uses[0]
    return constant if constant.is_plain and bias.size == use.tensor.shape[use.channel_axis] else None


def _biases(place: Place, constants: Mapping[Tensor, Constant]) -> Array:
    """Return the values of all its constant float vectors, of which a recurrent layer has one for each gate."""
    floats = [x for x in place.operator.inputs if x and x in constants and x.type == TensorType.FLOAT32]
    vectors = [constants[x] for x in floats if len(x.shape) == 1 and constants[x].root.data is not None]
    return np.concatenate([np.zeros(0), *(each.values() for each in vectors)])


def _gather_tail(use: Use, constants: Mapping[Tensor, Constant]) -> list[Operator]:
    """Return the operators that turn rows gathered from an encoded table into real values.

    They are a DEQUANTIZE and, with a scale for each row, a GATHER of those scales and a MUL.
    """
    gather = use.node
    widen = _only_reader(gather) if gather.code == Op.GATHER else None
    if widen is None or widen.code != Op.DEQUANTIZE or not widen.outputs:
        return []
    multiply = _only_reader(widen)
    factor = multiply.input(1) if multiply and multiply.code == Op.MUL and multiply.outputs else None
    lookup = factor.producer if factor else None
    if multiply and lookup and lookup.code == Op.GATHER and lookup.input(1) is gather.input(1):
        scales, shape = lookup.inputs[0], use.tensor.shape
        along = tuple(size if axis == use.channel_axis else 1 for axis, size in enumerate(shape))
        if scales is not None and scales.data is not None and scales in constants and scales.shape == along:
            return [widen, lookup, multiply]
    return [widen]


def _take_in_basis(
    layer: Layer, result: Tensor | None, rotations: Mapping[Tensor, Rotation], constants: Mapping[Tensor, Constant]
) -> None:
    source, weight = layer.node.inputs[0], layer.weights[0]
    group = 0
    if result and result in rotations:
        source, group = None, rotations[result].group
        layer.name, layer.aliases = (label := rotations[result].result.label), (label, *layer.aliases[1:])
        layer.outputs = (label,)
    elif source in rotations:
        source, group = rotations[source].source, rotations[source].group
        layer.inputs = (source.label, *layer.inputs[1:])
    weight.basis = basis_of(source, group, weight.columns, constants)


def _only_reader(operator: Operator) -> Operator | None:
    readers = operator.outputs[0].consumers if operator.outputs else []
    return readers[0] if len(readers) == 1 else None


def _apply_row_scales(use: Use, scales: Constant) -> None:
    weight = use.weight
    if weight.scales is not None and len(weight.scales) == 1 and use.has_stored_layout:
        weight.scales = scales.values().reshape(-1) * weight.scales
        weight.load = lambda: use.constant.values() * scales.values()
        weight.stored_bytes += 4 * len(weight.scales)


def _restore_names(model: Model, layers: Mapping[Layer, Place]) -> None:
    """Give a layer its name back where a rewrite moved its output tensor to an operator added after it."""
    by_operator = {place.operator: layer for layer, place in layers.items()}
    for layer, place in layers.items():
        if place.operator.code in _ADDED_AFTER or not _STAND_IN.fullmatch(model.unqualified(layer.name)):
            continue
        last = place.operator
        for _ in range(2):
            reader = _only_reader(last) if last.outputs and _GENERATED.fullmatch(last.outputs[0].name) else None
            last = reader if reader and reader.code in _ADDED_AFTER else last
        holder = by_operator.get(last, layer)
        layer.name, holder.name = holder.name, layer.name


def _shorten_names(layers: list[Layer]) -> None:
    """Keep only the first of the names that the converter joins with semicolons, where that is unique."""
    heads = [layer.name.partition(";")[0] for layer in layers]
    counts, names = Counter(heads), UniqueNames()
    for layer, head in zip(layers, heads, strict=True):
        layer.name = names.claim(head if head and counts[head] == 1 else layer.name)

"""The values that do not depend on a model's inputs, and how to compute those that can be weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from quantizer.formats.onnx.file.protos import BITS, FLOATS, MICROSOFT, Type
from quantizer.formats.onnx.file.stored import byte_count
from quantizer.formats.onnx.graph import ADDED, ModelGraph, Node, Value
from quantizer.numerics import Array
from tflite_schema.pages import release

_CODES = (Type.INT8, Type.UINT8, Type.INT4, Type.UINT4, Type.INT16, Type.UINT16)
_VARYING = ("RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial", "Dropout")
BYTE_SHIFTS = np.array([1 << 24, 1 << 16, 1 << 8, 1], np.uint32)  # that bring each byte of a word to its top
_MAX_STEPS = 32
#: By bits, the signed codes that each byte of unsigned ones holds. Gathering from it unpacks them in any opset.
UNPACKED = {
    bits: ((np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits - 2 ** (bits - 1)).astype(np.int8)
    for bits in (4, 2)
}


@dataclass(frozen=True, slots=True, eq=False)
class ConstantSource:
    """A tensor as it is stored or decoded, before any Transpose or Cast."""

    value: Value
    origin: Value  # the stored tensor that its elements come from
    shape: tuple[int, ...]
    type: int
    load: Callable[[], Array]
    stored_bytes: int
    bits: int = 0  # of its codes, if it is made of any
    scales: Array | None = None  # once they are applied; blocks give them more than one axis
    is_replaceable: bool = True  # whether dropping `value` would drop the stored tensor too
    steps: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Constant:
    source: ConstantSource
    order: tuple[int, ...]  # the source's axes, as this value has them
    type: int

    @classmethod
    def of(cls, source: ConstantSource) -> "Constant":
        return cls(source, tuple(range(len(source.shape))), source.type)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape[axis] for axis in self.order)

    @property
    def size(self) -> int:
        return math.prod(self.source.shape)

    @property
    def is_codes(self) -> bool:
        return bool(self.source.bits) and self.source.scales is None

    def load(self) -> Array:
        return self.source.load().transpose(self.order)


#: None stands for a constant that only the runtime can compute.
Constants = dict[Value, Constant | None]
Operands = Sequence[Constant | None]


def find_constants(model: ModelGraph) -> Constants:
    found: Constants = {}
    for graph in model.graphs:
        for value in graph.values.values():
            if value.tensor is not None and not (value.is_input and graph.owner):
                found[value] = _stored(model, value)
            elif value.comes_from("Constant") or not (value.producer or value.is_input):
                found[value] = None

    def visit(nodes: list[Node]) -> None:
        for node in nodes:
            for outer, inner in invariants(node):
                if outer in found:
                    found[inner] = found[outer]
            for graph in node.graphs:
                visit(graph.nodes)
            if node.reads and all(value in found for value in node.reads) and not node.graphs:
                operands = [found[value] if value else None for value in node.inputs]
                if node.operator not in _VARYING and not _is_lookup(node, operands):
                    found.update(dict.fromkeys(node.outputs, derive(node, operands)))

    visit(model.main.nodes)
    return found


def _stored(model: ModelGraph, value: Value) -> Constant | None:
    tensor = value.tensor
    if tensor is None or (size := byte_count(tensor)) is None or min(tensor.dims, default=0) < 0:
        return None
    bits = BITS[tensor.data_type] if tensor.data_type in _CODES else 0
    load = partial(model.stored.values, tensor)
    if not tensor.external_data:
        load()  # a wrong length is found now, not halfway through the work
    return Constant.of(ConstantSource(value, value, tuple(tensor.dims), tensor.data_type, load, size, bits))


def _is_lookup(node: Node, operands: Operands) -> bool:
    """Tell whether a node gathers from a table, which is worth quantizing even for fixed rows such as positions."""
    table = operands[0]
    return node.operator == "Gather" and table is not None and len(table.shape) > 1 and not _unpacks(table)


def invariants(node: Node) -> list[tuple[Value, Value]]:
    """Return each value that a loop hands to its body and never changes, with the body's name for it."""
    if node.operator not in ("Loop", "Scan") or len(node.graphs) != 1:
        return []
    body = node.graphs[0]
    if node.operator == "Loop":
        states = zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False)
    else:
        count = len(node.inputs) - node.attribute("num_scan_inputs", 0)
        states = zip(node.inputs[:count], body.inputs, body.outputs, strict=False)
    pairs = []
    for outer, inner, result in states:
        while result.producer and result.producer.operator == "Identity" and result.producer.reads:
            result = result.producer.reads[0]
        if outer and result is inner:
            pairs.append((outer, inner))
    return pairs


def derive(node: Node, operands: Operands) -> Constant | None:
    """Return a node's result from its constant inputs, for the operators that move, quantize or decode a weight."""
    rule = _RULES.get(node.operator)
    first = operands[0] if operands else None
    if rule is None or first is None or len(node.outputs) != 1 or first.source.steps > _MAX_STEPS:
        return None
    if any(value and not operand for value, operand in zip(node.inputs, operands, strict=True)):
        return None
    try:
        return rule(node, first, *operands[1:])
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError):  # inputs that the operator does not take
        return None


def _made(
    node: Node, x: Constant, shape: Sequence[int], load: Callable[[], Array], *parts: Constant | None
) -> ConstantSource:
    size = x.source.stored_bytes + sum(part.source.stored_bytes for part in parts if part)
    return replace(
        x.source, value=node.outputs[0], shape=tuple(shape), load=load, stored_bytes=size, steps=x.source.steps + 1
    )


def _cast(node: Node, x: Constant) -> Constant | None:
    to = node.attribute("to", 0)
    keeps_values = (
        to in FLOATS or (x.is_codes and to in (Type.INT32, x.type)) or (to == Type.INT8 and x.type == Type.INT32)
    )
    return replace(x, type=to) if keeps_values and (x.source.type in FLOATS or x.source.bits) else None


def _transpose(node: Node, x: Constant) -> Constant | None:
    axes = list(range(len(x.order)))
    perm = node.attribute("perm", tuple(axes[::-1]))
    return replace(x, order=tuple(x.order[axis] for axis in perm)) if sorted(perm) == axes else None


def _reshape(node: Node, x: Constant, given: Constant | None = None) -> Constant:
    hollow = np.broadcast_to(np.int8(0), x.shape)
    numbers = node.attribute("axes") if given is None else tuple(given.load().tolist())
    if node.operator == "Reshape":
        shape = hollow.reshape([size or x.shape[axis] for axis, size in enumerate(numbers)]).shape
    else:
        shape = (np.squeeze(hollow, numbers) if node.operator == "Squeeze" else np.expand_dims(hollow, numbers)).shape
    source = _made(node, x, shape, lambda: x.load().reshape(shape))
    is_alone = node.reads[0] is x.source.value and x.source.value.only_reader is node
    return replace(Constant.of(replace(source, is_replaceable=source.is_replaceable and is_alone)), type=x.type)


def _expand(node: Node, x: Constant, shape: Constant) -> Constant:
    wide = np.broadcast_shapes(x.shape, tuple(shape.load().tolist()))
    source = replace(_made(node, x, wide, lambda: np.broadcast_to(x.load(), wide)), is_replaceable=False)
    return replace(Constant.of(source), type=x.type)


def _slice(node: Node, x: Constant, *bounds: Constant) -> Constant | None:
    """Follow only the Slices that this tool writes, which cut the padding off decoded rows or a weight into parts."""
    if node.proto.name.startswith(ADDED) and x.source.scales is None:
        # A product that is written in parts is one layer, so its first part stands for the whole weight.
        return replace(x, source=replace(x.source, is_replaceable=False))
    found = [tuple(each.load().tolist()) for each in bounds] or [node.attribute(n) for n in ("starts", "ends", "axes")]
    (start,), (end,), (axis,) = found
    if not x.source.bits or (start, axis) != (0, 1) or not 0 < end <= x.shape[1] or len(x.shape) != 2:
        return None
    return replace(Constant.of(_made(node, x, (x.shape[0], end), lambda: x.load()[:, :end])), type=x.type)


def _unpacks(table: Constant) -> int | None:
    """Return the bits of the codes, if this is a table that unpacks bytes."""
    alike = (bits for bits, known in UNPACKED.items() if table.shape == known.shape)
    return next((bits for bits in alike if np.array_equal(table.load(), UNPACKED[bits])), None)


def _unpack(node: Node, table: Constant, x: Constant) -> Constant | None:
    if not (bits := _unpacks(table)) or x.source.type != Type.UINT8:
        return None
    source = replace(_made(node, x, (*x.shape, 8 // bits), lambda: UNPACKED[bits][x.load()]), bits=bits, type=Type.INT8)
    return replace(Constant.of(source), type=table.type)


def _subtract(node: Node, x: Constant, zero: Constant) -> Constant | None:
    if not x.is_codes or np.broadcast_shapes(x.shape, zero.shape) != x.shape:
        return None
    return replace(Constant.of(_made(node, x, x.shape, lambda: x.load().astype(np.float32) - zero.load())), type=x.type)


def _bytes_of_words(node: Node, x: Constant, divisor: Constant) -> Constant | None:
    """Follow the Div that ends taking 32-bit words apart."""
    if x.source.type != Type.UINT32 or x.shape[-1:] != (1,) or not node.proto.name.startswith(ADDED):
        return None
    source = _made(node, x, (*x.shape[:-1], len(BYTE_SHIFTS)), lambda: x.load().astype("<u4").view(np.uint8))
    return Constant.of(replace(source, bits=8, type=Type.UINT8))


def _multiply(node: Node, x: Constant, scale: Constant) -> Constant | None:
    if x.source.type == Type.UINT32:  # it begins taking words apart
        return x if node.proto.name.startswith(ADDED) else None
    x, scale = (scale, x) if scale.is_codes else (x, scale)
    return scaled(node, x, scale, None, None) if x.is_codes else None


def _along(node: Node, x: Constant, parameter: Constant, axis: int | None) -> Array:
    """Return a scale or zero point, shaped to broadcast against `x`."""
    values: Array = parameter.load().astype(np.float32)
    if block := node.attribute("block_size", 0):
        return np.asarray(values.take(np.arange(x.shape[axis or 0]) // block, axis))
    if values.ndim == 1 and values.size > 1 and axis is not None:
        return values.reshape([-1 if each == axis % len(x.shape) else 1 for each in range(len(x.shape))])
    return values.reshape([1] * len(x.shape)) if values.size == 1 else values


def scaled(node: Node, x: Constant, scale: Constant, zero: Constant | None, axis: int | None) -> Constant:
    """Return the constant `(x - zero) * scale`. Raises ValueError if they do not fit."""
    if not node.attribute("block_size", 0):
        for each in filter(None, (scale, zero)):
            np.broadcast_to(_along(node, x, each, axis), x.shape)

    def load() -> Array:
        values: Array = x.load().astype(np.float32)
        values -= _along(node, x, zero, axis) if zero else 0
        values *= _along(node, x, scale, axis)
        return values.transpose(np.argsort(x.order))  # in the layout in which the codes are stored

    scales = scale.load().astype(np.float32)
    if node.attribute("block_size", 0):
        scales = np.moveaxis(scales, axis or 0, -1)
    source = _made(node, x, x.source.shape, load, scale, zero if zero and zero.size > 1 else None)
    return Constant(replace(source, scales=scales.squeeze(), bits=source.bits or 32), x.order, scale.type)


def _dequantize(node: Node, x: Constant, scale: Constant, zero: Constant | None = None) -> Constant:
    return scaled(node, x, scale, zero, node.attribute("axis", 1))


def _quantize(node: Node, x: Constant, scale: Constant, zero: Constant | None = None) -> Constant | None:
    """Return the codes that fake quantization makes of float weights."""
    kind = zero.type if zero else node.attribute("output_dtype", 0) or Type.UINT8
    if kind not in _CODES:
        return None
    axis, bits = node.attribute("axis", 1), BITS[kind]
    low = 0 if kind in (Type.UINT4, Type.UINT8, Type.UINT16) else -(1 << bits - 1)

    def load() -> Array:
        codes = np.rint((values := x.load()) / _along(node, x, scale, axis))
        codes += _along(node, x, zero, axis) if zero else 0
        release(values)
        return np.asarray(codes.clip(low, low + (1 << bits) - 1))

    return Constant.of(replace(_made(node, x, x.shape, load), bits=bits, type=kind, scales=None))


def _clip(node: Node, x: Constant, *bounds: Constant | None) -> Constant | None:
    """Follow a Clip of codes, which is how QAT spells a narrow range, or fewer bits than a type has."""
    if not x.is_codes or x.type in FLOATS:
        return None
    given = zip((*bounds, None, None), (-math.inf, math.inf), strict=False)
    low, high = (float(each.load().item()) if each else widest for each, widest in given)
    return replace(Constant.of(_made(node, x, x.shape, lambda: x.load().clip(low, high))), type=x.type)


_RULES: dict[str, Callable[..., Constant | None]] = {
    "Identity": lambda node, x: x,
    "Max": lambda node, x: x,  # of one input
    "Cast": _cast,
    "Transpose": _transpose,
    "Reshape": _reshape,
    "Squeeze": _reshape,
    "Unsqueeze": _reshape,
    "Expand": _expand,
    "Slice": _slice,
    "Clip": _clip,
    "Gather": _unpack,
    "Sub": _subtract,
    "Mul": _multiply,
    "Div": _bytes_of_words,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    f"{MICROSOFT}.QuantizeLinear": _quantize,
    f"{MICROSOFT}.DequantizeLinear": _dequantize,
}

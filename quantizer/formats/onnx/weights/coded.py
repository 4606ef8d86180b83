"""The real weights of operators that read integer codes, as this tool and ONNX Runtime's quantizers write them."""

from dataclasses import dataclass, replace

import numpy as np

from quantizer.core.encoding import Scheme
from quantizer.formats.onnx.file.protos import MICROSOFT
from quantizer.formats.onnx.graph import ADDED, Node, Value
from quantizer.formats.onnx.weights.constants import Constant, Constants, derive, scaled
from quantizer.numerics import Array
from tflite_schema.values import unpack

MATMUL_NBITS = f"{MICROSOFT}.MatMulNBits"
#: The accuracy level at which MatMulNBits quantizes its activations.
INT8_ACTIVATIONS = 4
#: The positions of each weight's codes, scale and zero point, and its channel axis.
_SCALED_INPUTS: dict[str, tuple[Scheme, tuple[tuple[int, int, int], ...], int]] = {
    "QLinearConv": ("int8", ((3, 4, 5),), 0),
    "QLinearMatMul": ("int8", ((3, 4, 5),), -1),
    f"{MICROSOFT}.QGemm": ("int8", ((3, 4, 5),), -1),
    f"{MICROSOFT}.DynamicQuantizeMatMul": ("hybrid", ((1, 2, 3),), -1),
    f"{MICROSOFT}.MatMulIntegerToFloat": ("hybrid", ((1, 3, 5),), -1),
    f"{MICROSOFT}.QAttention": ("hybrid", ((1, 4, 7),), -1),
    f"{MICROSOFT}.QEmbedLayerNormalization": ("weight-only", ((2, 8, 13), (3, 9, 14)), 0),
    f"{MICROSOFT}.DynamicQuantizeLSTM": ("hybrid", ((1, 8, 9), (2, 10, 11)), -1),
}


@dataclass(frozen=True, slots=True)
class Coded:
    scheme: Scheme
    weights: list[tuple[int, Constant, int]]  # each one's position, real values and channel axis
    tail: tuple[Node, ...] = ()  # the nodes after it that make its result real
    helpers: tuple[Node, ...] = ()  # those that only prepare their inputs


def find_coded(node: Node, constants: Constants) -> Coded | None:
    try:
        if node.operator in ("MatMulInteger", "ConvInteger"):
            return _integer_product(node, constants)
        if node.operator == "Gather":
            return _lookup(node, constants)
        if node.operator == MATMUL_NBITS:
            return _blockwise(node, constants)
        return _with_scales(node, constants) if node.operator in _SCALED_INPUTS else None
    except (ValueError, IndexError, ZeroDivisionError):  # scales that do not fit their codes
        return None


def _constant(node: Node, position: int, constants: Constants) -> Constant | None:
    value = node.input(position)
    return constants.get(value) if value else None


def _with_scales(node: Node, constants: Constants) -> Coded | None:
    scheme, inputs, axis = _SCALED_INPUTS[node.operator]
    axis = 0 if node.attribute("transB", 0) else axis
    weights = []
    for positions in inputs:
        codes, scale, zero = (_constant(node, position, constants) for position in positions)
        if codes is None or scale is None:
            return None
        if node.operator.endswith("LSTM"):
            scale, zero = _by_direction(scale), zero and _by_direction(zero)
        weights.append((positions[0], scaled(node, codes, scale, zero, axis), axis))
    return Coded(scheme, weights)


def _by_direction(parameter: Constant) -> Constant:
    values = parameter.load().reshape(parameter.shape[0], 1, -1)
    return Constant.of(replace(parameter.source, shape=values.shape, load=lambda: values))


def _integer_product(node: Node, constants: Constants) -> Coded | None:
    position = 1 if node.input(1) in constants else 0
    codes, cast = _constant(node, position, constants), node.outputs[0].only_reader
    multiply = cast.outputs[0].only_reader if cast and cast.operator == "Cast" else None
    if codes is None or cast is None or multiply is None or multiply.operator != "Mul":
        return None
    factor = multiply.reads[multiply.reads[0] is cast.outputs[0]]
    helpers = [value.producer for value in node.reads if value.producer and value.comes_from("DynamicQuantizeLinear")]
    if not constants.get(factor) and factor.producer and factor.comes_from("Mul"):  # the activations' scale by its own
        helpers.append(factor.producer)
        factor = next((value for value in factor.producer.reads[::-1] if value in constants), factor)
    scale, axis = constants.get(factor), 0 if node.operator == "ConvInteger" else position - 2
    if scale is None:
        return None
    real = scaled(node, codes, scale, _constant(node, position + 2, constants), axis)
    return Coded("hybrid", [(position, real, axis)], (cast, multiply), tuple(helpers))


def _lookup(node: Node, constants: Constants) -> Coded | None:
    """Return the real table behind a Gather of codes, by applying what follows the Gather to the whole table."""
    table, value, tail = _constant(node, 0, constants), node.outputs[0], []

    def operand(read: Value | None) -> Constant | None:
        if read is value:
            return table
        if read and read.producer and read.comes_from("Gather") and read.producer.input(1) is node.input(1):
            return _constant(read.producer, 0, constants)
        return constants.get(read) if read else None

    while table and value.consumers:
        reader = min(value.consumers, key=lambda each: each.operator != "DequantizeLinear")
        if not value.name.startswith(ADDED) and not (table.is_codes and reader.operator == "DequantizeLinear"):
            break
        if _begins_rotation(reader):
            break
        if reader.operator == "Reshape" and (shape := reader.reads[1].producer):
            table = _in_rows(table, _constant(shape, 1, constants))
        else:
            table = derive(reader, [operand(read) for read in reader.inputs])
        value = reader.outputs[0]
        tail.append(reader)
    if table is None or table.source.scales is None or not tail:
        return None
    return Coded("weight-only", [(0, table, node.attribute("axis", 0))], tuple(tail))


def _begins_rotation(node: Node) -> bool:
    then = node.outputs[0].only_reader if node.operator == "Reshape" and node.outputs else None
    return then is not None and then.operator == "MatMul" and then.proto.name.startswith(ADDED)


def _in_rows(table: Constant, row_shape: Constant | None) -> Constant | None:
    if row_shape is None:
        return None
    shape = (table.shape[0], *row_shape.load().reshape(-1).tolist())
    if np.broadcast_to(0, shape).size != table.size:
        return None
    return Constant.of(replace(table.source, shape=shape, load=lambda: table.load().reshape(shape)))


def _blockwise(node: Node, constants: Constants) -> Coded | None:
    codes, scale, zero = (_constant(node, position, constants) for position in (1, 2, 3))
    columns, rows, block = (node.attribute(name, 0) for name in ("K", "N", "block_size"))
    bits, blocks = node.attribute("bits", 4), -(-columns // block)
    if codes is None or scale is None or node.input(4) or bits not in (2, 4, 8):
        return None
    if codes.size * 8 != rows * blocks * block * bits:
        return None
    scales = scale.load().astype(np.float32).reshape(rows, blocks, 1)

    def unpacked(packed: Constant) -> Array:
        return unpack(packed.load().reshape(-1), packed.size * 8 // bits, bits, signed=False).reshape(rows, -1)

    def load() -> Array:
        values = unpacked(codes).reshape(rows, blocks, block).astype(np.float32)
        if zero is None:
            values -= 1 << bits - 1
        else:
            values -= (unpacked(zero) if zero.source.bits else zero.load().reshape(rows, -1))[:, :blocks, None]
        values *= scales
        return values.reshape(rows, -1)[:, :columns].T

    stored = scale.source.origin.tensor
    count = int(np.prod(stored.dims)) if stored else 0  # one stored scale may stand for many blocks
    distinct = (scales[:1, :1] if count == 1 else scales[:, :: max(scales.size // (count or scales.size), 1)]).squeeze()
    size = sum(part.source.stored_bytes for part in (codes, scale, zero) if part)
    source = replace(codes.source, shape=(columns, rows), load=load, stored_bytes=size, bits=bits, scales=distinct)
    scheme: Scheme = "hybrid" if node.attribute("accuracy_level", 0) == INT8_ACTIVATIONS else "weight-only"
    return Coded(scheme, [(1, Constant.of(source), 1)])

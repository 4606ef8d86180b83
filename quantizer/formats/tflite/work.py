"""How much each operator computes, and in what arithmetic, from its tensors' shapes and types."""

import math
from collections.abc import Container

from quantizer.core.encoding import UNCHANGED, Encoding
from quantizer.core.model import EntryPoint
from quantizer.core.timing import Phase, Work
from quantizer.targets.tflite.operators import weight_facts
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import BITS, Operator, Tensor

_FREE = (Op.RESHAPE, Op.SQUEEZE, Op.EXPAND_DIMS, Op.SHAPE)
_LOOKUPS = (Op.GATHER, Op.EMBEDDING_LOOKUP)
_TRANSPOSED = (Op.TRANSPOSE_CONV, Op.CONV_3D_TRANSPOSE)
_INTEGERS: dict[int, Encoding] = {
    TensorType.INT8: Encoding("int8"),
    TensorType.UINT8: Encoding("int8"),
    TensorType.INT16: Encoding("int16x8"),
}


def work_of(operator: Operator, constants: Container[Tensor]) -> Work:
    written = sum(abs(tensor.size) for tensor in operator.outputs)
    if operator.code in _FREE or operator.code in _LOOKUPS:
        return Work(elements=2 * written * (operator.code in _LOOKUPS))
    elements = written + sum(abs(tensor.size) for tensor in operator.inputs if tensor and tensor not in constants)
    facts = weight_facts(operator.code)
    source, matrices = operator.input(facts.activation if facts else 0), _matrices(operator)
    if not (facts and matrices and source and source.shape and operator.outputs[0].shape):
        return Work(elements=elements)
    weights = sum(abs(tensor.size) for tensor in matrices)
    if operator.code == Op.BATCH_MATMUL:
        depth = source.shape[-2:][0 if operator.option("adj_x") else -1]
        return Work(written * depth, elements, weights * (matrices[0] in constants))
    # Every weight is used once at each position.
    walked = source if operator.code in _TRANSPOSED else operator.outputs[0]
    positions = abs(walked.size) // max(walked.shape[-1], 1)
    return Work(positions * weights, elements, weights, operator.code == Op.DEPTHWISE_CONV_2D)


def stretch_of(entry: EntryPoint, phase: Phase) -> float:
    """Return how many times larger than declared the call's inputs are. The file's shapes are for the declared ones."""
    resized = (port for port in entry.inputs if phase.shapes.get(port.name, port.shape) != port.shape)
    return min((math.prod(phase.shapes[port.name]) / max(math.prod(port.shape), 1) for port in resized), default=1)


def stretched(work: Work, factor: float) -> Work:
    if factor == 1:
        return work
    return work._replace(products=round(work.products * factor), elements=round(work.elements * factor))


def arithmetic_of(operator: Operator) -> Encoding:
    """Only its scheme and its weights' bits are filled in."""
    matrices = _matrices(operator)
    bits = BITS.get(matrices[0].type, 32) if matrices else 32
    if operator.code in (Op.QUANTIZE, Op.DEQUANTIZE):  # quick at any width
        return _INTEGERS[TensorType.INT8]
    result = operator.outputs[0] if operator.outputs else None
    if result and result.quantization and result.type in _INTEGERS:
        return Encoding(_INTEGERS[result.type].scheme, min(bits, 8))
    return Encoding("hybrid", bits) if bits <= 8 and operator.code not in _LOOKUPS else UNCHANGED


def _matrices(operator: Operator) -> list[Tensor]:
    facts = weight_facts(operator.code)
    return (
        [tensor for position in facts.inputs if (tensor := operator.input(position))]
        if facts and operator.outputs
        else []
    )

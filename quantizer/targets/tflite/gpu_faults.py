"""What LiteRT's GPU accelerator accepts and then gets wrong or fails on, in ai-edge-litert 2.3 or 2.4."""

from collections import Counter
from collections.abc import Callable

from quantizer.targets.tflite.versions import is_grouped
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Model, Operator, Tensor

ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MAXIMUM, Op.MINIMUM, Op.SQUARED_DIFFERENCE)
_COMPARISONS = (Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL, Op.GREATER, Op.GREATER_EQUAL)
_TEXEL = 4  # channels


def is_pointwise(operator: Operator) -> bool:
    """Tell whether the GPU runs a convolution as a dense layer, ignoring strides and groups, once it is quantized."""
    weights = operator.input(1)
    return operator.code == Op.CONV_2D and weights is not None and weights.shape[1:3] == (1, 1)


def is_strided_pointwise(operator: Operator) -> bool:
    is_strided = max(operator.option("stride_h"), operator.option("stride_w")) > 1
    return is_pointwise(operator) and is_strided and not is_grouped(operator)


def merges_rows(operator: Operator) -> bool:
    """Tell whether this is a dense layer whose result has one axis for several of its input's.

    With quantized weights the GPU keeps them apart.
    """
    source, weights = operator.input(0), operator.input(1)
    if operator.code != Op.FULLY_CONNECTED or operator.option("keep_num_dims") or not (source and weights):
        return False
    inner = (source.shape_signature or source.shape)[1:-1]
    return source.shape[-1:] == weights.shape[-1:] and any(size != 1 for size in inner)


def adds_axes(operator: Operator) -> bool:
    """Tell whether the operator broadcasts a computed tensor against one of a higher rank."""
    if operator.code not in (*ARITHMETIC, *_COMPARISONS) or not operator.outputs:
        return False
    rank = len(operator.outputs[0].shape)
    return any(x is not None and len(x.shape) < rank and not is_stored(x) for x in operator.inputs)


def meets_constant_rows(operator: Operator) -> bool:
    """Tell whether the operator is arithmetic between a computed matrix and a constant one with several rows."""
    matrices = [x for x in operator.inputs if x and len(x.shape) == 2] if operator.code in ARITHMETIC else []
    stored = [x for x in matrices if is_stored(x)]
    is_binary = len(matrices) == len(operator.inputs) == 2 and len(operator.outputs) == 1
    return is_binary and len(stored) == 1 and stored[0].shape[0] > 1


def is_stored(tensor: Tensor) -> bool:
    """Tell whether the tensor is a constant, perhaps behind the operators that decode it."""
    while tensor.producer and tensor.producer.code in (Op.DEQUANTIZE, Op.DENSIFY) and tensor.producer.inputs[0]:
        tensor = tensor.producer.inputs[0]
    return tensor.data is not None


def quantized_fault(operator: Operator) -> str:
    """Return what is wrong with the operator on the GPU that quantizing can cause, if anything."""
    source, weights = operator.input(0), operator.input(1)
    if source is None:
        return ""
    if operator.code == Op.DEQUANTIZE and source.quantization and operator.outputs:
        return _dequantized_fault(source, operator.outputs[0])
    if operator.code == Op.SPACE_TO_DEPTH and source.shape[:1] > (1,):
        return "SPACE_TO_DEPTH on a batch"  # in 2.3; it cuts the patches of a strided int4 convolution
    if weights is not None and weights.blocks:
        return "int4 in blocks"
    if weights is None or not weights.quantization or source.type == TensorType.INT16:
        return ""
    if is_pointwise(operator) and (is_grouped(operator) or is_strided_pointwise(operator)):
        return "quantized 1x1 convolutions with groups or a stride"
    if merges_rows(operator):
        return "quantized dense layers that merge axes"
    if operator.code == Op.EMBEDDING_LOOKUP and len(weights.shape) == 2 and len(weights.quantization.scale) == 1:
        return "EMBEDDING_LOOKUP with one scale"
    return "int8 broadcasts between ranks" if adds_axes(operator) else ""


def _dequantized_fault(codes: Tensor, values: Tensor) -> str:
    if codes.data is None:
        return "int4 GATHER" if codes.type == TensorType.INT4 else ""
    if len(codes.shape) in (2, 3) and codes.type != TensorType.INT16:
        return "weight-only matrices"
    if any(is_grouped(reader) or reader.option("depth_multiplier") > 1 for reader in values.consumers):
        return "weight-only convolutions with groups or a depth multiplier"
    return ""


def float_fault(operator: Operator) -> str:
    """Return what is wrong with the operator on the GPU even in float.

    These are the faults met so far, not all of them.
    """
    source, other, code = operator.input(0), operator.input(1), operator.code
    if source is None or other is None:
        return ""
    if code == Op.FULLY_CONNECTED and (len(source.shape) == 1 or source.shape[-1:] != other.shape[-1:]):
        return "dense layers that reshape their input"
    if code == Op.BATCH_MATMUL and is_stored(other):
        is_transposed = len(other.shape) == 2 and (operator.option("adj_x") or operator.option("adj_y"))
        is_broadcast = len(other.shape) > 2 and other.shape[:-2] != source.shape[:-2]
        return "BATCH_MATMUL that transposes or broadcasts beside a constant" if is_transposed or is_broadcast else ""
    if is_grouped(operator):
        rows = other.shape[0] * other.shape[3] // source.shape[3]
        return "groups whose channels do not divide by 4" if other.shape[3] % _TEXEL or rows % _TEXEL else ""
    if meets_constant_rows(operator):
        return "arithmetic between a matrix and a constant with several rows"
    is_unusual_sum = code == Op.CUMSUM and (operator.option("exclusive") or operator.option("reverse"))
    return "exclusive or reversed CUMSUM" if is_unusual_sum else ""


def listed(model: Model, fault: Callable[[Operator], str]) -> str:
    """Return the model's faults of one sort, each with how often it occurs."""
    counts = Counter(filter(None, map(fault, model.operators())))
    return ", ".join(f"{what} ({count})" for what, count in counts.items())

"""Which operators XNNPACK takes. LiteRT runs the others on its built-in kernels, often several times slower.

The rules are those of ai-edge-litert 2.3, and the tests hold them to it.
"""

from collections.abc import Container, Sequence

from quantizer.targets.tflite.operators import weight_facts
from tflite_schema.enums import Activation, Op, TensorType
from tflite_schema.graph import Model, Operator, Subgraph, Tensor
from tflite_schema.values import stored_values


def _codes(names: str) -> frozenset[int]:
    return frozenset(Op[name] for name in names.split())


_FLOAT_ONLY = _codes(
    """ABS AVERAGE_POOL_2D CEIL COS DIV EXP FLOOR GELU HARD_SWISH LOG MAXIMUM MINIMUM NEG PRELU RELU RELU6 RELU_N1_TO_1
    ROUND RSQRT SIN SOFTMAX SQRT SQUARE SQUARED_DIFFERENCE"""
)
_FLOAT_OR_INT8 = _codes(
    """ADD BATCH_MATMUL CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE ELU
    FULLY_CONNECTED LEAKY_RELU LOGISTIC MAX_POOL_2D MEAN MUL PAD QUANTIZE REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR
    SLICE SPACE_TO_DEPTH SPLIT STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV"""
)
_MEDIAPIPE = ("Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D")
#: The activations that it fuses, by the operator that does the same.
CLAMPS: dict[int, int] = {
    Op.RELU: Activation.RELU,
    Op.RELU6: Activation.RELU6,
    Op.RELU_N1_TO_1: Activation.RELU_N1_TO_1,
}
#: The operators that it takes in float, and that no pass writes as an int8 one that it takes.
NO_INT8_FORM = _FLOAT_ONLY - {*CLAMPS, Op.SQUARE}
#: The operators whose int8 kernels take only some ratios of scales.
LIMITED_GAIN = (Op.ADD, Op.SUB, Op.MUL, Op.LEAKY_RELU)
_BYTES = (TensorType.INT8, TensorType.UINT8)
_INDICES = (TensorType.INT32, TensorType.INT64)
_MAX_RANK, _MAX_PARTS = 6, 4
MAX_JOINED = 5
#: The weights that it multiplies float activations by, besides float ones.
HYBRID: dict[int, tuple[int, ...]] = {
    Op.FULLY_CONNECTED: (TensorType.INT8, TensorType.INT4, TensorType.INT2),
    Op.CONV_2D: (TensorType.INT8,),
    Op.TRANSPOSE_CONV: (TensorType.INT8,),
    Op.BATCH_MATMUL: (TensorType.INT8,),
}
PRODUCTS = frozenset({*HYBRID, Op.DEPTHWISE_CONV_2D})


def left_behind(model: Model) -> list[Operator]:
    """Return the operators that XNNPACK does not take, in the order in which they run."""
    return [operator for graph in model.subgraphs for operator in _left_in(graph)]


def _left_in(graph: Subgraph) -> list[Operator]:
    stored = {tensor for tensor in graph.tensors if tensor.data is not None and not tensor.is_variable}
    folded = set()
    for operator in graph.operators:
        if _is_folded(operator, stored):
            folded.add(operator)
            stored.update(operator.outputs)
    left = {operator for operator in graph.operators if operator not in folded and not _takes(operator, stored)}
    for operator in reversed(graph.operators):  # a built-in kernel needs its constants worked out for it
        if operator in folded and left.intersection(operator.outputs[0].consumers):
            left.add(operator)
    return [operator for operator in graph.operators if operator in left]


def _is_folded(operator: Operator, stored: Container[Tensor]) -> bool:
    """Tell whether XNNPACK works the result out once, as the model loads."""
    source = operator.input(0)
    if source is None or source not in stored or not operator.outputs:
        return False
    is_decoded = operator.code == Op.DEQUANTIZE and source.type in (TensorType.FLOAT16, TensorType.INT8)
    return is_decoded or operator.code == Op.DENSIFY


def _takes(operator: Operator, stored: Container[Tensor]) -> bool:
    if operator.code == Op.CUSTOM:
        return operator.kind in _MEDIAPIPE
    if not _has_kernel(operator, stored):
        return False
    facts = weight_facts(operator.code)
    sources = [operator.input(facts.activation)] if facts else operator.inputs
    values = [tensor for tensor in sources if tensor and tensor.type not in _INDICES] + operator.outputs
    types = {tensor.type for tensor in values}
    if not types <= {TensorType.FLOAT32, *(_BYTES if operator.code in _FLOAT_OR_INT8 else ())}:
        return False
    if operator.code == Op.QUANTIZE and types == set(_BYTES):
        return False
    if facts and not _takes_weights(operator, values[0].type):
        return False
    scales = [float(t.quantization.scale[0]) for t in values if t.type in _BYTES and t.quantization]
    return len(scales) < len(values) or takes_scales(operator, scales[:-1], scales[-1])


def _takes_weights(operator: Operator, activations: int) -> bool:
    weights = operator.input(1)
    if weights is None:
        return False
    if weights.type != activations:
        return weights.type in HYBRID.get(operator.code, ())
    is_shifted = weights.type == TensorType.INT8 and weights.quantization and weights.quantization.zero_point.any()
    return not is_shifted


def _has_kernel(operator: Operator, stored: Container[Tensor]) -> bool:
    """Tell whether XNNPACK would take the operator, with these options and constants, in float."""
    code, inputs = operator.code, [tensor for tensor in operator.inputs if tensor is not None]
    if (code not in _FLOAT_ONLY and code not in _FLOAT_OR_INT8) or not operator.outputs:
        return False
    if operator.option("fused_activation_function") not in (Activation.NONE, *CLAMPS.values()):
        return False
    if any(len(tensor.shape) > _MAX_RANK or (tensor.type in _INDICES and tensor not in stored) for tensor in inputs):
        return False
    match code:
        case Op.CONV_2D | Op.DEPTHWISE_CONV_2D:
            return len(inputs) == 3 and all(tensor in stored for tensor in inputs[1:])
        case Op.FULLY_CONNECTED:
            return all(tensor in stored for tensor in inputs[1:])
        case Op.TRANSPOSE_CONV | Op.PRELU:
            return operator.input(1) in stored
        case Op.CONCATENATION:
            return 2 <= len(inputs) <= MAX_JOINED
        case Op.SPLIT:
            return 2 <= len(operator.outputs) <= _MAX_PARTS
        case Op.LEAKY_RELU:
            return bool(operator.option("alpha"))
        case Op.SOFTMAX:
            return bool(operator.option("beta") == 1)
        case Op.MAX_POOL_2D | Op.AVERAGE_POOL_2D:
            sides = ("width", "height")
            return all(operator.option(f"stride_{side[0]}") <= operator.option(f"filter_{side}") for side in sides)
        case Op.SLICE:  # a size of -1 means the rest of the axis
            return all(size > 0 for size in _integers(operator.input(2)))
        case Op.STRIDED_SLICE:
            changes_rank = any(map(operator.option, ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")))
            return not changes_rank and _integers(operator.input(3)) == [1] * len(inputs[0].shape)
    return True


def _integers(tensor: Tensor | None) -> list[int]:
    return [] if tensor is None or tensor.data is None else list(stored_values(tensor).reshape(-1))


def takes_scales(operator: Operator, sources: Sequence[float], result: float) -> bool:
    """Tell whether XNNPACK's int8 kernel reaches from the scales of the operator's inputs to that of its output."""
    gains = [scale / result for scale in sources] if result > 0 else [0.0]
    match operator.code:
        case Op.ADD | Op.SUB:
            return all(2**-10 <= gain < 2**8 for gain in gains)
        case Op.MUL:
            return 2**-16 <= gains[0] * sources[-1] < 2**8
        case Op.LEAKY_RELU:
            return all(2**-8 <= abs(gain) <= 2**7 for gain in (gains[0], gains[0] * operator.option("alpha")))
        case Op.QUANTIZE:
            return 2**-8 <= gains[0] <= 2**7
    return True


def takes_only_in_float(operator: Operator, constants: Container[Tensor]) -> bool:
    """Tell whether quantizing a float operator to int8 would take it off XNNPACK, whatever its scales."""
    # The second matrix of a product must have no zero point, and an activation has one.
    has_shifted_matrix = operator.code == Op.BATCH_MATMUL and not any(t in constants for t in operator.inputs)
    return (operator.code in NO_INT8_FORM or has_shifted_matrix) and _has_kernel(operator, constants)

"""Which operators LiteRT's GPU accelerator takes, in both ai-edge-litert 2.3 and 2.4."""

from quantizer.targets.tflite.gpu_faults import ARITHMETIC, is_stored
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator

_KERNELS = frozenset(
    """ABS ADD ADD_N ARG_MAX ATAN2 AVERAGE_POOL_2D BATCH_MATMUL BITCAST CAST CEIL CONCATENATION CONV_2D COS CUMSUM
    DEPTH_TO_SPACE DEPTHWISE_CONV_2D DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP FLOOR FLOOR_DIV
    FLOOR_MOD FULLY_CONNECTED GATHER GELU GREATER GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND
    LOGICAL_NOT LOGICAL_OR LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL ONE_HOT PACK PAD PADV2
    POW PRELU QUANTIZE REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RELU_N1_TO_1 RESHAPE
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT SELECT_V2 SIGN SIN SLICE SOFTMAX
    SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TILE TOPK_V2 TRANSPOSE
    TRANSPOSE_CONV UNPACK DENSIFY Convolution2DTransposeBias""".split()  # noqa: SIM905
)
#: Only where the passes can write a higher one. DEQUANTIZE's is that of 2.3.
NEWEST_VERSIONS: dict[int, int] = {
    Op.DEQUANTIZE: 3,
    Op.CONV_2D: 6,
    Op.DEPTHWISE_CONV_2D: 6,
    Op.SELECT: 1,
    Op.TOPK_V2: 1,
}
_TYPES = (TensorType.FLOAT32, TensorType.INT8, TensorType.UINT8, TensorType.INT32, TensorType.BOOL)
_TAKE_SCALARS = (*ARITHMETIC, Op.QUANTIZE, Op.DEQUANTIZE)
_MAX_RANK = 4
_SYMMETRIC = 1  # MIRROR_PAD's mode


def takes(operator: Operator) -> bool:
    if operator.kind not in _KERNELS or operator.version > NEWEST_VERSIONS.get(operator.code, operator.version):
        return False
    inputs = [tensor for tensor in operator.inputs if tensor is not None]
    computed = [tensor for tensor in inputs if not is_stored(tensor)]
    if not computed:
        return operator.code in (Op.DEQUANTIZE, Op.DENSIFY) and all(len(x.shape) <= _MAX_RANK for x in inputs)
    if any(x.type not in _TYPES or len(x.shape) > _MAX_RANK for x in (*computed, *operator.outputs)):
        return False
    has_scalar = not all(tensor.shape for tensor in computed)
    takes_scalar = operator.code in _TAKE_SCALARS and len(computed) == 1
    return (takes_scalar or not has_scalar) and not _is_other_form(operator)


def _is_other_form(operator: Operator) -> bool:
    """Tell whether the GPU has the operator, but not with these options or operands."""
    first, second, option = operator.input(0), operator.input(1), operator.option
    match operator.code:
        case Op.ADD_N:
            return len(operator.inputs) != 2
        case Op.BATCH_MATMUL:
            return bool(first and first.quantization and is_stored(first))
        case Op.EMBEDDING_LOOKUP:
            return bool(second and (len(second.shape) != 2 or second.data is None))
        case Op.GATHER:
            return bool(first and second and (len(second.shape) != 1 or (first.producer and is_stored(first))))
        case Op.MIRROR_PAD:
            return bool(option("mode") == _SYMMETRIC)
        case Op.SELECT_V2:
            shapes = [x.shape for x in operator.inputs[1:] if x and (x.size > 1 or not is_stored(x))]
            return any(shape != result.shape for shape in shapes for result in operator.outputs)
        case Op.SOFTMAX:
            return bool(option("beta") != 1)
        case Op.STRIDED_SLICE:
            steps = operator.input(3)
            is_forward = steps is not None and steps.data is not None and (steps.data[:].view("<i4") > 0).all()
            return not is_forward or any(map(option, ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")))
    return False

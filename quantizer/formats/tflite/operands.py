"""What each kind of layer multiplies its weights by."""

from quantizer.core.layers import Operand
from quantizer.numerics.patches import Rows, Window
from quantizer.targets.tflite.operators import Weights
from tflite_schema.enums import Op, Padding
from tflite_schema.graph import Operator, Tensor

_CONVOLUTIONS = (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.TRANSPOSE_CONV, Op.CONV_3D, Op.CONV_3D_TRANSPOSE)


def find_operand(operator: Operator, facts: Weights, shape: tuple[int, ...], corrects_bias: bool) -> Operand | None:
    source = operator.input(facts.activation)
    if source is None:
        return None
    is_linear = not operator.option("fused_activation_function")
    if operator.code == Op.FULLY_CONNECTED:
        rescales = source.shape[-1:] == shape[-1:] and _has_fixed_rows(source)
        rotates = rescales and _can_be_reshaped(source)
        return Operand(source.label, Rows(shape[-1]), 1, corrects_bias, rescales, rotates, is_linear)
    if operator.code == Op.BATCH_MATMUL and len(shape) >= 2 and set(shape[:-2]) <= {1}:
        columns, is_transposed = shape[-1 if operator.option("adj_y") else -2], operator.option("adj_x")
        rescales = not is_transposed and _has_fixed_rows(source)
        rotates = rescales and _can_be_reshaped(source)
        return Operand(source.label, Rows(columns, bool(is_transposed)), 1, False, rescales, rotates, is_linear)
    if operator.code in _CONVOLUTIONS and len(source.shape) == len(shape):
        groups = 1
        if operator.code in (Op.CONV_2D, Op.DEPTHWISE_CONV_2D):
            groups = source.shape[3] // (shape[3] if operator.code == Op.CONV_2D else 1)
        axes = "dhw"[-len(facts.kernel_axes) :]
        window = Window(
            tuple(shape[axis] for axis in facts.kernel_axes),
            tuple(operator.option(f"stride_{axis}", 1) for axis in axes),
            tuple(operator.option(f"dilation_{axis}_factor", 1) for axis in axes),
            None if operator.option("padding") == Padding.SAME else ((0, 0),) * len(axes),
            groups,
            transposed=operator.code in (Op.TRANSPOSE_CONV, Op.CONV_3D_TRANSPOSE),
        )
        if groups > 0 and shape[facts.channel_axis] % groups == 0:
            is_pointwise = operator.code == Op.CONV_2D and groups == 1 and window.kernel == (1, 1)
            return Operand(source.label, window, groups, corrects_bias, is_pointwise and _has_fixed_rows(source))
    return None


def looks_up_rows(operator: Operator) -> bool:
    """Tell whether the operator takes whole rows of a matrix, into a result that a rotation could follow."""
    if (
        operator.code not in (Op.GATHER, Op.EMBEDDING_LOOKUP)
        or operator.option("axis")
        or operator.option("batch_dims")
    ):
        return False
    table, result = operator.input(operator.code == Op.EMBEDDING_LOOKUP), operator.outputs[0]
    return bool(table and len(table.shape) == 2 and result.shape[-1:] == table.shape[1:] and _can_be_reshaped(result))


def _can_be_reshaped(tensor: Tensor) -> bool:
    """Tell whether a RESHAPE to a constant shape can give the tensor back."""
    return _has_fixed_rows(tensor) and (tensor.shape_signature or ()).count(-1) <= 1 and tensor.size > 0


def _has_fixed_rows(source: Tensor) -> bool:
    """Tell whether a MUL can broadcast a vector along the tensor's last axis, on any runtime."""
    return 0 < len(source.shape) <= 4 and (source.shape_signature or source.shape)[-1] > 0

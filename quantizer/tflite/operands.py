"""What each kind of layer multiplies its weights by."""

from functools import partial

from quantizer.adapter import Operand
from quantizer.numerics.patches import Window, dense_rows
from quantizer.tflite.operators import Weights
from tflite_schema.enums import Op, Padding
from tflite_schema.graph import Operator

_CONVOLUTIONS = (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.TRANSPOSE_CONV, Op.CONV_3D, Op.CONV_3D_TRANSPOSE)


def find_operand(operator: Operator, facts: Weights, shape: tuple[int, ...], corrects_bias: bool) -> Operand | None:
    source = operator.input(facts.activation)
    if source is None:
        return None
    if operator.code == Op.FULLY_CONNECTED:
        return Operand(source.label, partial(dense_rows, columns=shape[-1]), 1, corrects_bias)
    if operator.code == Op.BATCH_MATMUL and len(shape) >= 2 and set(shape[:-2]) <= {1}:
        columns = shape[-1 if operator.option("adj_y") else -2]
        return Operand(source.label, partial(dense_rows, columns=columns, transposed=operator.option("adj_x")))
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
            return Operand(source.label, window.unfold, groups, corrects_bias)
    return None

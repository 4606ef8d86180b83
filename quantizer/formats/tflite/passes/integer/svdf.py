"""The integer SVDF: int8 feature weights, and int16 time weights over an int16 memory."""

from collections.abc import Mapping

import numpy as np

from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.passes.integer.graph import Graph
from quantizer.numerics import Array
from quantizer.numerics.ranges import QParams
from tflite_schema.enums import Activation
from tflite_schema.graph import Operator, Tensor

FEATURE_WEIGHTS, TIME_WEIGHTS, BIAS, STATE = 1, 2, 3, 4
_LARGEST_SUM = 2.0**29  # of the products, and of the bias: together they have to fit an int32


def obstacle(operator: Operator, constants: Mapping[Tensor, Constant]) -> str:
    state = operator.input(STATE)
    if operator.option("fused_activation_function") != Activation.RELU:
        return "the integer SVDF has no activation but RELU"
    if any(tensor is not None and tensor not in constants for tensor in operator.inputs[1:STATE]):
        return "its weights are not constant"
    return "" if state and state.is_variable and state.consumers == [operator] else "its state is shared"


def output_qparams(graph: Graph, operator: Operator) -> QParams:
    """The kernel leaves its RELU to the lower end of the grid."""
    return QParams.spanning(0, graph.seen(operator.outputs[0]).qparams().high)


def time_qparams(operator: Operator, weights: Array, bias: Array, memory: QParams) -> QParams:
    reach = np.abs(weights).reshape(-1, max(operator.option("rank"), 1) * weights.shape[-1]).sum(1).max()
    finest = QParams.spanning(0, float(np.abs(weights).max()), 16, symmetric=True).scale
    needed = max(reach * 32768, np.abs(bias).max(initial=0) / memory.scale) / _LARGEST_SUM
    return QParams(float(np.float32(max(finest, needed))), 0, 16)

"""The integer SVDF: int8 feature weights, and int16 time weights over an int16 memory."""

from collections.abc import Mapping

import numpy as np

from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.passes.integer.subgraph import IntegerSubgraph
from quantizer.formats.tflite.passes.integer.weights import finite_values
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


def output_qparams(graph: IntegerSubgraph, operator: Operator) -> QParams:
    """Return parameters whose lowest code stands for zero, since the kernel does not apply its RELU."""
    return QParams.spanning(0, graph.seen(operator.outputs[0]).qparams().high)


def real_values(constants: Mapping[Tensor, Constant], operator: Operator) -> tuple[Array, Array]:
    """Return the time weights and the bias."""
    times, bias = operator.inputs[TIME_WEIGHTS], operator.input(BIAS)
    assert times is not None
    offsets = finite_values(constants, bias) if bias else np.zeros(operator.outputs[0].shape[-1])
    return finite_values(constants, times).reshape(times.shape), offsets


def input_qparams(graph: IntegerSubgraph, operator: Operator) -> dict[int, QParams]:
    """Return the parameters of the memory and of the time weights, by position."""
    (weights, bias), state = real_values(graph.constants, operator), operator.inputs[STATE]
    assert state is not None
    memory = graph.seen(state).qparams(16, symmetric=True)
    reach = np.abs(weights).reshape(-1, max(operator.option("rank"), 1) * weights.shape[-1]).sum(1).max()
    finest = QParams.spanning(0, float(np.abs(weights).max()), 16, symmetric=True).scale
    needed = max(reach * 32768, np.abs(bias).max(initial=0) / memory.scale) / _LARGEST_SUM
    return {STATE: memory, TIME_WEIGHTS: QParams(float(np.float32(max(finest, needed))), 0, 16)}

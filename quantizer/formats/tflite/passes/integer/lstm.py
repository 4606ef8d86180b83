"""The integer LSTM: int8 matrices, input and output, and an int16 cell."""

import math
from collections.abc import Mapping

from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.integer.subgraph import IntegerSubgraph
from quantizer.formats.tflite.passes.integer.weights import Sum
from quantizer.numerics.ranges import QParams
from tflite_schema.enums import Activation, Op
from tflite_schema.graph import Operator, Tensor

CODES = (Op.LSTM, Op.UNIDIRECTIONAL_SEQUENCE_LSTM)
INPUT_MATRICES, PEEPHOLES, BIASES = range(1, 5), range(9, 12), range(12, 16)
PROJECTION, PROJECTION_BIAS, STATE, CELL, NORMS = 16, 17, 18, 19, range(20, 24)
#: Before a projection the output is a product of a sigmoid and a tanh.
_UNPROJECTED = QParams(1 / 128, 0)
GATE = QParams(2.0**-12, 0, 16)  # what the kernel adds up each gate's products in
ALL_BIASES = (*BIASES, PROJECTION_BIAS)
_CELL_POWERS = (-15, -9)  # the scales at which the kernel's tanh is right
_CELL_HEADROOM = 1.25


def obstacle(place: Place, constants: Mapping[Tensor, Constant]) -> str:
    operator = place.operator
    states = [operator.input(STATE), operator.input(CELL)]
    if operator.option("fused_activation_function") != Activation.TANH:
        return "the integer LSTM has no activation but tanh"
    if any(operator.input(position) is not None for position in NORMS):
        return "an LSTM with layer normalization"
    if operator.option("diagonal_recurrent_tensors") or (operator.input(PROJECTION) and operator.option("proj_clip")):
        return "the integer LSTM cannot clip a projection or take diagonal weights"
    if any(tensor is not None and tensor not in constants for tensor in operator.inputs[1:STATE]):
        return "its weights are not constant"
    is_own = all(state and state.is_variable and state.consumers == [operator] for state in states)
    return "" if is_own else "its state is shared"


def _cell_peak(graph: IntegerSubgraph, operator: Operator) -> float:
    cell = operator.inputs[CELL]
    assert cell is not None
    return graph.seen(cell).peak


def objection(graph: IntegerSubgraph, operator: Operator) -> str:
    return "its cell state outgrows int16" if _cell_peak(graph, operator) > 2.0 ** (15 + _CELL_POWERS[1]) else ""


def output_qparams(graph: IntegerSubgraph, operator: Operator) -> QParams:
    """Return parameters that fit every step's output, since all are fed back, whichever the next layer reads."""
    return graph.seen(operator.outputs[0]).qparams()


def hidden_qparams(operator: Operator, result: QParams) -> QParams:
    return _UNPROJECTED if operator.input(PROJECTION) else result


def sums(operator: Operator, source: QParams, result: QParams) -> dict[int, tuple[int, Tensor, Sum]]:
    """Return, by the position of each matrix with a bias, the bias's position, the bias, and the sum that it joins."""
    found = {at: (bias, Sum(8, source.scale, GATE.scale)) for at, bias in zip(INPUT_MATRICES, BIASES, strict=True)}
    found[PROJECTION] = PROJECTION_BIAS, Sum(8, hidden_qparams(operator, result).scale, result.scale)
    return {matrix: (at, bias, total) for matrix, (at, total) in found.items() if (bias := operator.input(at))}


def cell_qparams(graph: IntegerSubgraph, operator: Operator) -> QParams:
    peak = max(_cell_peak(graph, operator), 1) * _CELL_HEADROOM
    return QParams(2.0 ** min(max(math.ceil(math.log2(peak)) - 15, _CELL_POWERS[0]), _CELL_POWERS[1]), 0, 16)

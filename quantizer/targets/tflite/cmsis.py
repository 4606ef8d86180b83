"""Where the CMSIS-NN kernels, which most Cortex-M boards use, fall short of TFLite Micro's reference kernels.

Each was seen on a host build of CMSIS-NN's portable C; docs/targets.md names the sources.
"""

from dataclasses import replace

from quantizer.core.encoding import Choice, Encoding
from quantizer.numerics.ranges import QParams
from quantizer.targets.tflite.versions import is_grouped
from tflite_schema.enums import Activation, Op
from tflite_schema.graph import Operator

_MOST_AXES = 4


def fault(operator: Operator, width: int) -> str:
    """Return why the operator would be wrong with activations of that width, if so."""
    if width == 16 and is_grouped(operator):
        return "CMSIS-NN is wrong for a grouped convolution in int16"
    if width == 8 and operator.code == Op.TRANSPOSE and _rank(operator) > _MOST_AXES:
        return f"CMSIS-NN is wrong for an int8 TRANSPOSE of more than {_MOST_AXES} axes"
    if _ignored_activation(operator) == Activation.RELU_N1_TO_1:  # there is no kernel to take its place
        return "CMSIS-NN ignores the fused activation of an integer TRANSPOSE_CONV"
    return ""


def objection(operator: Operator, encoding: Encoding) -> Choice | None:
    """Return the encoding to try instead, if CMSIS-NN cannot take these weights in a full-integer layer."""
    if encoding.is_packed and is_grouped(operator):
        return Choice(replace(encoding, bits=8), f"CMSIS-NN is wrong for a grouped convolution with int{encoding.bits}")
    if operator.code == Op.FULLY_CONNECTED and (encoding.scheme, encoding.granularity) == ("int16x8", "channel"):
        return Choice(replace(encoding, granularity="tensor"), "CMSIS-NN takes one scale for int16 dense layers")
    return None


def loses_activation(operator: Operator, result: QParams) -> bool:
    """Tell whether CMSIS-NN ignores a fused activation that the range of the integer result does not apply anyway."""
    activation = _ignored_activation(operator)
    return bool(activation) and (result.low < 0 or (activation == Activation.RELU6 and result.high > 6 + result.scale))


def stops_on(operator: Operator) -> bool:
    """Tell whether CMSIS-NN asserts against the operator's shape, in float as well, so that no encoding helps."""
    if operator.code in (Op.FULLY_CONNECTED, Op.BATCH_MATMUL):
        return not 2 <= _rank(operator) <= _MOST_AXES
    return operator.code in (Op.MAXIMUM, Op.MINIMUM) and _rank(operator) > _MOST_AXES


def _ignored_activation(operator: Operator) -> int:
    return int(operator.option("fused_activation_function")) if operator.code == Op.TRANSPOSE_CONV else 0


def _rank(operator: Operator) -> int:
    return max((len(tensor.shape) for tensor in operator.outputs), default=0)

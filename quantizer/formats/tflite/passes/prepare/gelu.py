"""Writes GELU in operators that TFLite Micro has: `x * sigmoid(x * (a + b * x * x))`, which is its tanh form.

`x * sigmoid(1.702 * x)` takes half the operators, but it left MiniLM at 22 dB before any rounding, and this at 58.
"""

import math

import numpy as np

from quantizer.core.graph import Preparing
from quantizer.core.plan import GELU
from quantizer.formats.tflite.layers import Layers, Place
from quantizer.formats.tflite.passes.draft import Draft
from tflite_schema.enums import Activation, Op, TensorType
from tflite_schema.graph import Operator, Tensor
from tflite_schema.tables import Record

NAME = GELU
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def apply(layers: Layers, preparing: Preparing) -> tuple[Draft, list[str]] | None:
    places = layers.places.items() if preparing.lacks_gelu else ()
    found = {layer: place for layer, place in places if place.operator.code == Op.GELU and _is_float(place.operator)}
    if not found:
        return None
    draft = Draft(layers.graph, layers.constants)
    for layer, place in found.items():
        _write_out(draft, place, layer.name)
    return draft, [layer.name for layer in found]


def _is_float(operator: Operator) -> bool:
    ends = *operator.inputs, *operator.outputs
    return len(ends) == 2 and all(tensor and tensor.type == TensorType.FLOAT32 for tensor in ends)


def _write_out(draft: Draft, place: Place, name: str) -> None:
    operator = draft.twin(place.operator)
    (x,) = filter(None, operator.inputs)

    def step(code: int, role: str, first: Tensor, second: Tensor | float | None = None, activation: int = 0) -> Tensor:
        result = draft.like(place.graph, x, "")
        result.name = draft.model.unqualified(f"{name}/{role}")  # it is a layer too, so it gets an ordinary name
        if isinstance(second, float):
            second = draft.shared_constant(place.graph, "gelu", np.array(second, np.float32))
        options = Record("MulOptions" if code == Op.MUL else "AddOptions", fused_activation_function=activation)
        inputs = [first, second] if second else [first]
        draft.put_before(operator, Operator(code, list(inputs), [result], options if second else None))
        return result

    # The clamp begins where the sigmoid is flat anyway, and keeps a large x from widening the square's scale.
    square = step(Op.MUL, "square", x, step(Op.MUL, "small", x, _CUBIC), Activation.RELU_N1_TO_1)
    gate = step(Op.LOGISTIC, "gate", step(Op.MUL, "cubic", x, step(Op.ADD, "slope", square, _LINEAR)))
    operator.code, operator.inputs, operator.options, operator.version = Op.MUL, [x, gate], Record("MulOptions"), 1

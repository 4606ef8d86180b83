"""Carrying out the edits that rescale a float model's channels."""

from collections.abc import Mapping

import numpy as np

from quantizer.core.flow import Edits, Scaled
from quantizer.core.layers import Layer
from quantizer.formats.rescaling import RECORD, UNSCALED
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.numerics import Array
from tflite_schema.enums import Activation, Op
from tflite_schema.graph import Operator, Tensor
from tflite_schema.tables import Record


def apply(draft: Draft, places: Mapping[Layer, Place], edits: Edits) -> None:
    for layer, values in edits.weights.items():
        _replace(draft, places[layer], places[layer].uses[0].position, values)
    for layer, values in edits.biases.items():
        facts = places[layer].facts
        assert facts is not None and facts.bias is not None
        _replace(draft, places[layer], facts.bias, values)
    for layer, factors in edits.unscaled.items():
        _unscale_output(draft, places[layer], layer.name, factors)
    for layer, scaled in edits.scaled.items():
        _scale_input(draft, places[layer], layer.name, scaled, edits.written_out.get(layer))
    draft.model.metadata.append((RECORD, np.frombuffer(edits.record, np.uint8)))


def _replace(draft: Draft, place: Place, position: int, values: Array) -> None:
    operator, old = draft.twin(place.operator), place.operator.input(position)
    operator.inputs += [None] * (position + 1 - len(operator.inputs))
    name = draft.constants[old].root.name if old else draft.name("bias")
    operator.inputs[position] = draft.twin(place.graph).add(Tensor.constant(name, values))


def _step(
    draft: Draft, place: Place, code: int, source: Tensor, constant: Array, name: str, activation: int = 0
) -> Operator:
    result = draft.like(place.graph, source, "")
    result.name = draft.model.unqualified(name)
    options = Record("MulOptions" if code == Op.MUL else "AddOptions", fused_activation_function=activation)
    return Operator(code, [source, draft.shared_constant(place.graph, "factors", constant)], [result], options)


def _unscale_output(draft: Draft, place: Place, name: str, factors: Array) -> None:
    result = draft.twin(place.operator.outputs[0])
    step = _step(draft, place, Op.MUL, result, factors, name + UNSCALED)
    draft.put_after(draft.twin(place.operator), step)
    for reader in map(draft.twin, place.operator.outputs[0].consumers):
        reader.inputs = [step.outputs[0] if tensor is result else tensor for tensor in reader.inputs]


def _scale_input(draft: Draft, place: Place, name: str, scaled: Scaled, top: float | None) -> None:
    """With `top`, the layer is a hard swish, and only its gate reads the scaled input."""
    operator = draft.twin(place.operator)
    position = [tensor and tensor.label for tensor in place.operator.inputs].index(scaled.source)
    source = operator.inputs[position]
    assert source is not None

    def then(code: int, tensor: Tensor, constant: Array, role: str, activation: int = 0) -> Tensor:
        draft.put_before(operator, step := _step(draft, place, code, tensor, constant, f"{name}/{role}", activation))
        return step.outputs[0]

    copy = then(Op.MUL, source, scaled.factors, "scaled")
    if top is None:
        operator.inputs[position] = copy
        return
    gate = then(Op.ADD, copy, np.array(3, np.float32), "gate", Activation.RELU6)
    if top == 1:
        gate = then(Op.MUL, gate, np.array(1 / 6, np.float32), "normalized")
    operator.code, operator.inputs, operator.options, operator.version = Op.MUL, [source, gate], Record("MulOptions"), 1

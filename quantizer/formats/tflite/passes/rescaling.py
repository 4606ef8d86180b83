"""Carrying out the edits that rescale a float model's channels."""

from collections.abc import Mapping

import numpy as np

from quantizer.core.flow import Edits, Scaled
from quantizer.core.layers import Layer
from quantizer.formats.rescaling import RECORD, UNSCALED
from quantizer.formats.tflite.layers import Node
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.numerics import Array
from tflite_schema.enums import Activation, Op
from tflite_schema.graph import Operator, Tensor
from tflite_schema.tables import Record


def apply(draft: Draft, nodes: Mapping[Layer, Node], edits: Edits) -> None:
    for layer, values in edits.weights.items():
        _replace(draft, nodes[layer], nodes[layer].uses[0].position, values)
    for layer, values in edits.biases.items():
        facts = nodes[layer].facts
        assert facts is not None and facts.bias is not None
        _replace(draft, nodes[layer], facts.bias, values)
    for layer, factors in edits.unscaled.items():
        _unscale_output(draft, nodes[layer], layer.name, factors)
    for layer, scaled in edits.scaled.items():
        _scale_input(draft, nodes[layer], layer.name, scaled, edits.written_out.get(layer))
    draft.model.metadata.append((RECORD, np.frombuffer(edits.record, np.uint8)))


def _replace(draft: Draft, node: Node, position: int, values: Array) -> None:
    operator, old = draft.twin(node.operator), node.operator.input(position)
    operator.inputs += [None] * (position + 1 - len(operator.inputs))
    name = draft.constants[old].root.name if old else draft.name("bias")
    operator.inputs[position] = draft.twin(node.graph).add(Tensor.constant(name, values))


def _step(
    draft: Draft, node: Node, code: int, source: Tensor, constant: Array, name: str, activation: int = 0
) -> Operator:
    result = draft.like(node.graph, source, "")
    result.name = draft.model.unqualified(name)
    options = Record("MulOptions" if code == Op.MUL else "AddOptions", fused_activation_function=activation)
    return Operator(code, [source, draft.shared_constant(node.graph, "factors", constant)], [result], options)


def _unscale_output(draft: Draft, node: Node, name: str, factors: Array) -> None:
    result = draft.twin(node.operator.outputs[0])
    step = _step(draft, node, Op.MUL, result, factors, name + UNSCALED)
    draft.put_after(draft.twin(node.operator), step)
    for reader in map(draft.twin, node.operator.outputs[0].consumers):
        reader.inputs = [step.outputs[0] if tensor is result else tensor for tensor in reader.inputs]


def _scale_input(draft: Draft, node: Node, name: str, scaled: Scaled, top: float | None) -> None:
    """With `top`, the layer is a hard swish, and only its gate reads the scaled input."""
    operator = draft.twin(node.operator)
    position = [tensor and tensor.label for tensor in node.operator.inputs].index(scaled.source)
    source = operator.inputs[position]
    assert source is not None

    def then(code: int, tensor: Tensor, constant: Array, role: str, activation: int = 0) -> Tensor:
        draft.put_before(operator, step := _step(draft, node, code, tensor, constant, f"{name}/{role}", activation))
        return step.outputs[0]

    copy = then(Op.MUL, source, scaled.factors, "scaled")
    if top is None:
        operator.inputs[position] = copy
        return
    gate = then(Op.ADD, copy, np.array(3, np.float32), "gate", Activation.RELU6)
    if top == 1:
        gate = then(Op.MUL, gate, np.array(1 / 6, np.float32), "normalized")
    operator.code, operator.inputs, operator.options, operator.version = Op.MUL, [source, gate], Record("MulOptions"), 1

"""Makes the edits that the shared passes ask for in a .tflite model."""

from dataclasses import replace

import numpy as np

from quantizer.core.graph import FOLDED, Edits, Fold, Scaled
from quantizer.formats.tflite.affine import ACTIVATION
from quantizer.formats.tflite.layers import Layers, Place
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.float.rotation import rotating
from quantizer.formats.tflite.qat import codes_tensor
from quantizer.graph.rescaling import RECORD, UNSCALED
from quantizer.numerics import Array
from quantizer.targets.tflite import versions
from tflite_schema.enums import Activation, Op
from tflite_schema.graph import Operator, Tensor
from tflite_schema.tables import Record

_TRANSPOSE_CONV_WITH_BIAS = 3  # the operator's version


def apply(layers: Layers, edits: Edits) -> Draft:
    draft, places = Draft(layers.graph, layers.constants), layers.places
    for tensor, values in edits.constants.items():
        draft.store_instead(tensor, Tensor.constant("", values))
    for tensor, data in edits.codes.items():
        _store_codes(draft, tensor.producer, data)
    for fold in edits.folds:
        _join(draft, places[fold.layer], fold)
    for layer, values in edits.weights.items():
        _replace(draft, places[layer], places[layer].uses[0].position, values)
    for layer, values in edits.biases.items():
        facts = places[layer].facts
        assert facts is not None and facts.bias is not None
        _replace(draft, places[layer], facts.bias, values)
    for layer, scaled in edits.unscaled.items():
        _unscale_output(draft, places[layer], layer.name, scaled)
    for layer, scaled in edits.scaled.items():
        _scale_input(draft, places[layer], layer.name, scaled, edits.written_out.get(layer))
    if edits.record:
        draft.model.metadata.append((RECORD, np.frombuffer(edits.record, np.uint8)))
    return draft


def _store_codes(draft: Draft, quantizer: Operator, data: Array) -> None:
    """Replace a QUANTIZE with its stored codes, or a FAKE_QUANT with a DEQUANTIZE of them."""
    given, codes = quantizer.inputs[0], codes_tensor(quantizer)
    assert given is not None and codes is not None
    root, twin = draft.constants[given].root, draft.twin(quantizer)
    stored = replace(codes, name=root.name, data=data)
    if quantizer.code == Op.QUANTIZE:
        draft.store_instead(quantizer.outputs[0], stored)
    else:
        twin.code, twin.options, twin.version = Op.DEQUANTIZE, None, versions.dequantize_version(stored)
        twin.inputs = [draft.succeed(draft.twin(root), stored)]


def _join(draft: Draft, place: Place, fold: Fold) -> None:
    """Make the layer take over the last follower's activation, and it or the last mover that one's output."""
    operator, use, last = draft.twin(place.operator), place.uses[0], fold.followers[-1].node
    carrier = operator
    for mover in (draft.twin(each.node) for each in fold.movers):
        (old,) = carrier.outputs
        mover.inputs[0] = carrier.outputs[0] = draft.like(place.graph, old, "")
        carrier.outputs[0].name, carrier = old.name + FOLDED, mover
    carrier.outputs = [draft.twin(last.outputs[0])]
    if operator.options is not None and (activation := last.option(ACTIVATION)):
        operator.options = operator.options.replace(**{ACTIVATION: activation})
    if fold.weights is not None:
        root = use.constant.root
        operator.inputs[use.position] = draft.succeed(draft.twin(root), Tensor.constant(root.name, fold.weights))
    if fold.bias is not None:
        assert place.facts is not None
        operator.inputs[place.facts.bias :] = [draft.constant(place.graph, "folded", fold.bias)]
        if operator.code == Op.TRANSPOSE_CONV:
            operator.version = max(operator.version, _TRANSPOSE_CONV_WITH_BIAS)
    draft.remove(follower.node for follower in fold.followers)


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


def _rotation(draft: Draft, place: Place, name: str, source: Tensor, group: int) -> list[Operator]:
    """Return the steps of a rotation. They are layers too, so they get ordinary names."""
    steps = rotating(draft, place, source, draft.like(place.graph, source, ""), group)
    for step, role in zip(steps, ("grouped", "turned", "rotated"), strict=True):
        step.outputs[0].name = draft.model.unqualified(f"{name}/{role}")
    return steps


def _unscale_output(draft: Draft, place: Place, name: str, scaled: Scaled) -> None:
    result = draft.twin(place.operator.outputs[0])
    steps = _rotation(draft, place, name + UNSCALED, result, scaled.group) if scaled.group else []
    steps.append(
        _step(draft, place, Op.MUL, steps[-1].outputs[0] if steps else result, scaled.factors, name + UNSCALED)
    )
    for step in steps:
        draft.put_after(draft.twin(place.operator), step)
    draft.redirect(place.operator.outputs[0], steps[-1].outputs[0])


def _scale_input(draft: Draft, place: Place, name: str, scaled: Scaled, top: float | None) -> None:
    """Make a layer read a scaled copy of its input. With `top` it is a hard swish, and only its gate reads the copy."""
    operator = draft.twin(place.operator)
    position = [tensor and tensor.label for tensor in place.operator.inputs].index(scaled.source)
    source = operator.inputs[position]
    assert source is not None

    def then(code: int, tensor: Tensor, constant: Array, role: str, activation: int = 0) -> Tensor:
        draft.put_before(operator, step := _step(draft, place, code, tensor, constant, f"{name}/{role}", activation))
        return step.outputs[0]

    if (copy := draft.derived.get((source, scaled))) is None:
        copy = then(Op.MUL, source, scaled.factors, "scaled")
        for step in _rotation(draft, place, name, copy, scaled.group) if scaled.group else ():
            draft.put_before(operator, step)
            (copy,) = step.outputs
        draft.derived[source, scaled] = copy
    if top is None:
        operator.inputs[position] = copy
        return
    gate = then(Op.ADD, copy, np.array(3, np.float32), "gate", Activation.RELU6)
    if top == 1:
        gate = then(Op.MUL, gate, np.array(1 / 6, np.float32), "normalized")
    operator.code, operator.inputs, operator.options, operator.version = Op.MUL, [source, gate], Record("MulOptions"), 1

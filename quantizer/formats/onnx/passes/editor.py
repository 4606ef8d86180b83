"""Makes the edits that the shared passes ask for in an ONNX model."""

import base64
from collections.abc import Callable
from contextlib import suppress

from quantizer.core.graph import FOLDED, Edits, Fold, Scaled
from quantizer.core.layers import Layer
from quantizer.formats.onnx.file.protos import pb, set_attributes
from quantizer.formats.onnx.file.stored import Stored
from quantizer.formats.onnx.graph import Value
from quantizer.formats.onnx.layers import Layers
from quantizer.formats.onnx.operators import BIAS
from quantizer.formats.onnx.passes.draft import Draft
from quantizer.formats.onnx.passes.float.rotation import literal_zeros
from quantizer.formats.onnx.weights.constants import Constants
from quantizer.graph.rescaling import RECORD
from quantizer.numerics.rotation import hadamard
from quantizer.targets.onnxruntime import PRODUCTS
from tflite_schema.graph import UniqueNames


def apply(layers: Layers, edits: Edits, rank_of: Callable[[Value], int]) -> tuple[Stored, list[str]]:
    """Return the edited model, and warnings."""
    draft, model = Draft(layers.model), layers.model
    names = UniqueNames({value.name for value in model.values.values()} | {node.proto.name for node in model.nodes})
    for value, values in edits.constants.items():
        draft.define(value, values)
    for value, data in edits.codes.items():
        codes = layers.constants[value]
        assert codes is not None
        draft.define(value, data, codes.type, codes.shape)
    for fold in edits.folds:
        if fold.weights is not None:
            draft.define(fold.layer.node.reads[1], fold.weights)
    for fold in edits.folds:
        _join(draft, fold, layers.constants, names)
    for layer, values in edits.weights.items():
        draft.define(layer.node.reads[1], values)
    for layer, values in edits.biases.items():
        draft.edit(layer.node).core.input[BIAS:] = [draft.constant(values)]
        draft.release(layer.node.reads[BIAS:])
    for layer, scaled in edits.scaled.items():
        rank = 2 if layer.operator == "MatMul" else rank_of(model.values[scaled.source])
        _scale_input(draft, layer, scaled, rank, layer in edits.written_out, names)
    stored = draft.finish()
    if edits.record:
        stored.proto.metadata_props.add(key=RECORD, value=base64.b64encode(edits.record).decode())
    return stored, draft.warnings


def record_of(stored: Stored) -> bytes:
    with suppress(ValueError):
        return base64.b64decode(next((x.value for x in stored.proto.metadata_props if x.key == RECORD), ""))
    return b""


def _join(draft: Draft, fold: Fold, constants: Constants, names: UniqueNames) -> None:
    """Make the layer, or its adder, or the last mover, take over the last follower's output."""
    node, followers, holder = fold.layer.node, [each.node for each in fold.followers], fold.adder or fold.layer
    edit = draft.edit(holder.node)
    carriers = [holder.node, *(each.node for each in fold.movers)]
    for carrier, mover in zip(carriers, [*carriers[1:], None], strict=True):
        own = draft.edit(carrier)
        own.core.name, own.result = own.core.name or carrier.outputs[0].port, followers[-1].outputs[0].name
        if mover:
            draft.edit(mover).core.input[0] = own.result = names.claim(carrier.outputs[0].name + FOLDED)
    if fold.bias is not None:
        bias = draft.constant(fold.bias)
        if fold.adder:
            edit.core.input[:] = [node.outputs[0].name, bias]
        elif node.operator in PRODUCTS:
            kept = {x.name: node.attribute(x.name) for x in node.proto.attribute if x.name != "beta"}
            edit.become("Gemm", *node.proto.input[:BIAS], bias, **kept)
        else:
            edit.core.input[BIAS:] = [bias]
    for follower in followers:
        draft.edit(follower).is_removed = follower is not holder.node
    draft.dropped.update(each.outputs[0] for each in (*([] if fold.adder else [node]), *carriers[1:], *followers[:-1]))
    draft.release(value for each in (node, *followers) for value in each.reads if value in constants)


def _scale_input(
    draft: Draft, layer: Layer, scaled: Scaled, rank: int, is_hard_swish: bool, names: UniqueNames
) -> None:
    """Make a layer read a scaled copy of its input. The added nodes are layers too, so they get ordinary names."""
    edit, source = draft.edit(layer.node), draft.model.values[scaled.source].name

    def step(operator: str, role: str, *inputs: str, **attributes: float) -> str:
        name = names.claim(f"{layer.node.proto.name or layer.node.outputs[0].name}/{role}")
        edit.before.nodes.append(pb.NodeProto(name=name, op_type=operator, input=inputs, output=[name]))
        set_attributes(edit.before.nodes[-1], **attributes)
        return name

    if (copy := draft.derived.get(key := (layer.node.graph, source, scaled))) is None:
        copy = step("Mul", "scaled", source, draft.constant(scaled.factors.reshape(1, -1, *[1] * (rank - 2))))
        if scaled.group:
            groups = step("Reshape", "grouped", copy, draft.integers((-1, scaled.group)))
            turned = step("MatMul", "turned", groups, draft.constant(hadamard(scaled.group)))
            copy = step("Reshape", "rotated", turned, step("Shape", "shape", copy), **literal_zeros(draft))
        draft.derived[key] = copy
    if is_hard_swish:
        edit.become("Mul", source, step("HardSigmoid", "gate", copy, alpha=1 / 6, beta=0.5))
    else:
        edit.core.input[:] = [copy if name == source else name for name in edit.core.input]

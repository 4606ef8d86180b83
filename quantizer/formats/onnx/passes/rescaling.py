"""Carrying out the edits that rescale a float model's channels."""

import base64
from collections.abc import Mapping
from contextlib import suppress

from quantizer.core.flow import Edits, Scaled
from quantizer.core.layers import Layer
from quantizer.formats.onnx.file.protos import pb, set_attributes
from quantizer.formats.onnx.file.stored import Stored
from quantizer.formats.onnx.layers import Layers
from quantizer.formats.onnx.operators import BIAS
from quantizer.formats.onnx.passes.draft import Draft
from quantizer.formats.rescaling import RECORD
from tflite_schema.graph import UniqueNames


def apply(layers: Layers, shapes: Mapping[str, tuple[int, ...]], edits: Edits) -> tuple[Stored, list[str]]:
    """The edited model, and warnings. `shapes` are by name."""
    draft, model = Draft(layers.model), layers.model
    for layer, values in edits.weights.items():
        draft.define(layer.node.reads[1], values)
    for layer, values in edits.biases.items():
        draft.edit(layer.node).core.input[BIAS:] = [draft.constant(values)]
        draft.release(layer.node.reads[BIAS:])
    names = UniqueNames({value.name for value in model.values.values()} | {node.proto.name for node in model.nodes})
    for layer, scaled in edits.scaled.items():
        is_dense = layer.operator == "MatMul"
        rank = 2 if is_dense else len(shapes[model.values[scaled.source].name])
        _scale_input(draft, layer, scaled, rank, layer in edits.written_out, names)
    stored = draft.finish()
    stored.proto.metadata_props.add(key=RECORD, value=base64.b64encode(edits.record).decode())
    return stored, draft.warnings


def record_of(stored: Stored) -> bytes:
    with suppress(ValueError):
        return base64.b64decode(next((x.value for x in stored.proto.metadata_props if x.key == RECORD), ""))
    return b""


def _scale_input(
    draft: Draft, layer: Layer, scaled: Scaled, rank: int, is_hard_swish: bool, names: UniqueNames
) -> None:
    """The nodes that it adds are layers in their own right, so they get names of the ordinary kind."""
    edit, source = draft.edit(layer.node), draft.model.values[scaled.source].name

    def step(operator: str, role: str, *inputs: str, **attributes: float) -> str:
        name = names.claim(f"{layer.name}/{role}")
        edit.before.nodes.append(pb.NodeProto(name=name, op_type=operator, input=inputs, output=[name]))
        set_attributes(edit.before.nodes[-1], **attributes)
        return name

    copy = step("Mul", "scaled", source, draft.constant(scaled.factors.reshape(1, -1, *[1] * (rank - 2))))
    if is_hard_swish:
        edit.become("Mul", source, step("HardSigmoid", "gate", copy, alpha=1 / 6, beta=0.5))
    else:
        edit.core.input[:] = [copy if name == source else name for name in edit.core.input]

"""Upgrades a model to a later opset. It gives a new graph, so it runs before the draft is begun."""

from dataclasses import replace

from onnx.version_converter import convert_version

from quantizer.formats.onnx.file.protos import all_nodes, attribute, pb, set_attributes
from quantizer.formats.onnx.file.stored import Stored
from quantizer.formats.onnx.file.wire import copied_without
from quantizer.formats.onnx.graph import ModelGraph, Node

NAME = "opset upgrade"
_IR_VERSIONS = {10: 5, 12: 7, 13: 7}
_RESIZE_MODES_SINCE = 11


def upgraded(model: ModelGraph, opset: int) -> Stored | None:
    """Return the same model in a later opset, or None if the converter cannot keep its meaning."""
    stored, original = model.stored, model.stored.proto
    if original.functions or any(_would_change(node, model, opset) for node in model.nodes):
        return None
    try:
        converted = convert_version(original, opset).graph
    except Exception:  # its C++ raises many kinds
        return None
    # The converter drops metadata and rewrites the shapes of inputs and outputs, so only its nodes are taken.
    proto: pb.ModelProto = copied_without(original, "graph")
    proto.graph.CopyFrom(copied_without(original.graph, "node"))
    proto.graph.node.extend(converted.node)
    known = {tensor.name for tensor in original.graph.initializer}
    proto.graph.initializer.extend(tensor for tensor in converted.initializer if tensor.name not in known)
    for entry in proto.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = opset
    if original.ir_version >= 4:  # an older one is raised when its initializers leave its inputs
        proto.ir_version = max(proto.ir_version, _IR_VERSIONS[opset])
    annotated = {tuple(node.output): node.metadata_props for node in all_nodes(original.graph.node)}
    for node in all_nodes(proto.graph.node):
        if not node.metadata_props:
            node.metadata_props.extend(annotated.get(tuple(node.output), ()))
        if node.op_type == "Resize" and model.opset < _RESIZE_MODES_SINCE <= opset:
            _keep_old_sampling(node)
        if node.op_type == "MeanVarianceNormalization" and not node.attribute:
            set_attributes(node, axes=(0, 2, 3))  # the default, without which the checker refuses it from opset 13
    return replace(stored, proto=proto)


def _would_change(node: Node, model: ModelGraph, opset: int) -> bool:
    """Tell whether the converter would give the node another meaning, which no attribute can take back."""
    if node.operator == "Hardmax":  # it flattened its input until opset 13
        return opset >= 13 and node.attribute("axis") != -1
    if node.operator == "Resize" and model.opset < _RESIZE_MODES_SINCE and node.attribute("mode") != b"linear":
        scales = node.input(1)  # it rounded down on axes that grow, and up on those that shrink
        return not scales or scales.tensor is None or bool((model.stored.values(scales.tensor) < 1).any())
    return False


def _keep_old_sampling(node: pb.NodeProto) -> None:
    """Spell out how a Resize samples, since opset 11 changed the defaults and the converter leaves them at that."""
    mode = attribute(node, "mode", b"nearest")
    node.ClearField("attribute")
    set_attributes(node, mode=mode, coordinate_transformation_mode=b"asymmetric", nearest_mode=b"floor")

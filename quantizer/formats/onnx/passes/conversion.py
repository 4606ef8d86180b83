"""What takes the whole `onnx` package: inlining functions, upgrading the opset and inferring ranks."""

import functools
from collections import Counter
from collections.abc import Sequence

from quantizer.formats.onnx.file.protos import Damaged, all_nodes, attribute, pb, set_attributes
from quantizer.formats.onnx.file.stored import Stored, blob_index, is_reference
from quantizer.formats.onnx.file.wire import copied_without
from quantizer.formats.onnx.graph import ModelGraph, Node

MAX_INLINED_NODES = 2_000_000
_IR_VERSIONS = {10: 5, 13: 7}
_RESIZE_MODES_SINCE = 11


def inlined(stored: Stored) -> Stored:
    """With each call of a local function replaced by its body, as the runtime does when it loads the model."""
    from onnx.inliner import inline_local_functions

    _refuse_expansion(stored.proto)
    try:
        proto = inline_local_functions(stored.proto)
        if proto.functions:  # those written for another opset than the model's
            proto = inline_local_functions(proto, convert_version=True)
    except Exception as error:  # its C++ raises many kinds
        raise Damaged(f"its local functions cannot be inlined: {str(error)[:300]!r}") from error
    _share_constants(proto)
    return Stored(proto, stored.blobs, stored.data_files)


def _refuse_expansion(proto: pb.ModelProto) -> None:
    bodies = {(each.domain, each.name, each.overload): each.node for each in proto.functions}

    def count(nodes: Sequence[pb.NodeProto]) -> int:
        return sum(expanded((node.domain, node.op_type, node.overload)) for node in all_nodes(nodes))

    @functools.cache
    def expanded(key: tuple[str, str, str]) -> int:
        return count(bodies[key]) if key in bodies else 1

    try:
        if count(proto.graph.node) > MAX_INLINED_NODES:
            raise Damaged(f"its local functions expand to more than {MAX_INLINED_NODES:,} nodes")
    except RecursionError:
        raise Damaged("its local functions call themselves") from None


def _share_constants(proto: pb.ModelProto) -> None:
    """A function's Constant would otherwise be written once for each call."""
    nodes = list(all_nodes(proto.graph.node))
    holders = [n for n in nodes if n.op_type == "Constant" and n.attribute and is_reference(n.attribute[0].t)]
    counts, names = Counter(blob_index(node.attribute[0].t) for node in holders), dict[int, str]()
    taken = {name for node in nodes for name in (*node.input, *node.output)}
    taken.update(each.name for each in (*proto.graph.initializer, *proto.graph.input))
    for node in holders:
        index = blob_index(node.attribute[0].t)
        if counts[index] > 1:
            if index not in names:
                names[index] = node.output[0]
                while names[index] in taken:
                    names[index] += "_shared"
                taken.add(names[index])
                proto.graph.initializer.append(node.attribute[0].t)
                proto.graph.initializer[-1].name = names[index]
            node.op_type = "Identity"
            node.input.append(names[index])
            node.ClearField("attribute")


def upgraded(model: ModelGraph, opset: int) -> Stored | None:
    """The same model in a later opset. None if the converter cannot keep its meaning."""
    from onnx.version_converter import convert_version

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
    return Stored(proto, stored.blobs, stored.data_files)


def _would_change(node: Node, model: ModelGraph, opset: int) -> bool:
    """Whether the converter would give the node another meaning, which no attribute can take back."""
    if node.operator == "Hardmax":  # it flattened its input until opset 13
        return opset >= 13 and node.attribute("axis") != -1
    if node.operator == "Resize" and model.opset < _RESIZE_MODES_SINCE and node.attribute("mode") != b"linear":
        scales = node.input(1)  # it rounded down on axes that grow, and up on those that shrink
        return not scales or scales.tensor is None or bool((model.stored.values(scales.tensor) < 1).any())
    return False


def _keep_old_sampling(node: pb.NodeProto) -> None:
    """Opset 11 changed Resize's defaults, and the converter leaves them at that."""
    mode = attribute(node, "mode", b"nearest")
    node.ClearField("attribute")
    set_attributes(node, mode=mode, coordinate_transformation_mode=b"asymmetric", nearest_mode=b"floor")


def with_inferred_types(stored: Stored) -> Stored:
    """With `value_info` for each tensor whose type and shape can be worked out."""
    from onnx.checker import ValidationError
    from onnx.shape_inference import InferenceError, infer_shapes

    try:
        return Stored(infer_shapes(stored.proto), stored.blobs)
    except (InferenceError, ValidationError, ValueError):
        return stored


def ranks(stored: Stored) -> dict[str, int]:
    """Those that are known, of the main graph's tensors, by name."""
    graph = with_inferred_types(stored).proto.graph
    tensors = ((info.name, info.type.tensor_type) for info in (*graph.input, *graph.value_info, *graph.output))
    return {name: len(tensor.shape.dim) for name, tensor in tensors if tensor.HasField("shape")}

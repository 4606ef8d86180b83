"""Replaces each call of a local function by its body. It runs as the model is opened, before layers are found."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from onnx.inliner import inline_local_functions

from quantizer.formats.onnx.file.protos import Damaged, all_nodes, pb
from quantizer.formats.onnx.file.stored import Stored, blob_index, is_reference

NAME = "inlining"
MAX_INLINED_NODES = 2_000_000


def inlined(stored: Stored) -> Stored:
    _refuse_expansion(stored.proto)
    try:
        proto = inline_local_functions(stored.proto)
        if proto.functions:  # those written for another opset than the model's
            proto = inline_local_functions(proto, convert_version=True)
    except Exception as error:  # its C++ raises many kinds
        raise Damaged(f"its local functions cannot be inlined: {str(error)[:300]!r}") from error
    _share_constants(proto)
    return replace(stored, proto=proto)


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
    """Turn a function's Constant into one initializer, since it would otherwise be written once for each call."""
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

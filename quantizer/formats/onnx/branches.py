"""A decoder as optimum exports it: one model for the first step, one for later steps, and both merged under an If.

Only the merged model is quantized. The other two are then cut out of it, so they have the same codes at no cost.
"""

import zlib
from dataclasses import replace

from onnx.helper import make_graph, make_node, make_tensor, make_tensor_value_info

from quantizer.formats.onnx.excerpt import Excerpt, find_excerpt
from quantizer.formats.onnx.file.protos import Type, pb
from quantizer.formats.onnx.file.stored import Stored
from quantizer.formats.onnx.file.wire import copied_without
from quantizer.formats.onnx.graph import ModelGraph
from tflite_schema.pages import release

_CONDITION = "use_cache_branch"


def merged(first: Stored, later: Stored) -> Stored | None:
    """Return both steps as the branches of one model, or None if they do not fit together.

    The blobs of `later` must follow those of `first`.
    """
    ours, theirs = first.proto.graph, later.proto.graph
    given = {info.name: info for info in theirs.output}
    is_alike = first.proto.opset_import == later.proto.opset_import
    if not is_alike or first.proto.functions or not given.keys() <= {info.name for info in ours.output}:
        return None
    absent = [info for info in ours.output if info.name not in given]  # the cache of the encoder's states
    empty = [make_node("Constant", [], [x.name], value=make_tensor("", _type_of(x), [0], [])) for x in absent]
    given |= {info.name: make_tensor_value_info(info.name, _type_of(info), [0]) for info in absent}
    branches = {
        "else_branch": make_graph(ours.node, "first", [], ours.output, ours.initializer),
        "then_branch": make_graph(
            [*theirs.node, *empty], "later", [], [given[x.name] for x in ours.output], theirs.initializer
        ),
    }
    constants = {tensor.name for tensor in (*ours.initializer, *theirs.initializer)}
    inputs = {info.name: info for info in (*theirs.input, *ours.input) if info.name not in constants}
    inputs[_CONDITION] = make_tensor_value_info(_CONDITION, Type.BOOL, [1])
    choice = make_node("If", [_CONDITION], [info.name for info in ours.output], "merged")
    for name, graph in branches.items():
        choice.attribute.add(name=name, type=pb.AttributeProto.GRAPH, g=graph)
    proto: pb.ModelProto = copied_without(first.proto, "graph")
    proto.graph.CopyFrom(make_graph([choice], ours.name, list(inputs.values()), ours.output))
    return replace(first, proto=proto, blobs=later.blobs, data_files=(*first.data_files, *later.data_files))


def holds(whole: ModelGraph, step: Stored) -> bool:
    """Tell whether a branch of the merged model has the step's inputs, outputs and weights."""
    return _branch(whole, step.proto) is not None and _checksums(step) <= _checksums(whole.stored)


def cut_out(whole: ModelGraph, step: pb.ModelProto) -> Stored:
    """Return the branch that does what `step` does, as a model with that one's inputs, outputs and metadata."""
    branch = _branch(whole, step)
    assert branch
    stored = replace(branch, fed=[]).stored(whole, {})
    graph, metadata = stored.proto.graph, {x.key: x for x in (*whole.stored.proto.metadata_props, *step.metadata_props)}
    for value, info in zip(branch.wanted, step.graph.output, strict=True):
        if value.name != info.name:
            graph.node.append(make_node("Identity", [value.name], [info.name]))
    graph.name, constants = step.graph.name, {tensor.name for tensor in step.graph.initializer}
    graph.input.extend(info for info in step.graph.input if info.name not in constants)
    graph.ClearField("output")
    graph.output.extend(step.graph.output)
    stored.proto.metadata_props.extend(metadata.values())
    return stored


def _branch(whole: ModelGraph, step: pb.ModelProto) -> Excerpt | None:
    """Return the nodes of the first branch that gives the step's outputs from its inputs alone, and uses its cache."""
    condition = whole.main.values.get(_CONDITION)
    choice = condition.only_reader if condition else None
    if choice is None or choice.operator != "If":
        return None
    names = {info.name for info in step.graph.input}
    given = {value for value in whole.main.inputs if value.name in names}
    side = "then_branch" if any(name.startswith("past") for name in names) else "else_branch"
    graph = dict(zip((each.name for each in choice.proto.attribute), choice.graphs, strict=False)).get(side)
    results = dict(zip(choice.proto.output, graph.outputs if graph else (), strict=False))
    if not all(info.name in results for info in step.graph.output):
        return None
    return find_excerpt(given, [results[info.name] for info in step.graph.output])


def _checksums(stored: Stored) -> set[tuple[int, int]]:
    found = set()
    for blob in stored.blobs:
        found.add((len(blob), zlib.crc32((data := blob.whole()).data)))
        release(data)
    return found


def _type_of(info: pb.ValueInfoProto) -> int:
    return int(info.type.tensor_type.elem_type)

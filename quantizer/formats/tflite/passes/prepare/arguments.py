"""Moves the weights that are passed to a subgraph into it, where their layers can be quantized."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from quantizer.core.graph import Preparing
from quantizer.core.plan import ARGUMENTS
from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.layers import Layers
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.targets.tflite.operators import weight_facts
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Model, Operator, Subgraph, Tensor

NAME = ARGUMENTS
#: The options that name each operator's subgraphs, and how many of its inputs come before their arguments.
CALLS: dict[int, tuple[tuple[str, ...], int]] = {
    Op.IF: (("then_subgraph_index", "else_subgraph_index"), 1),
    Op.WHILE: (("cond_subgraph_index", "body_subgraph_index"), 0),
    Op.STABLEHLO_COMPOSITE: (("decomposition_subgraph_index",), 0),
    Op.STABLEHLO_CASE: (("branch_subgraph_indices",), 1),
}
#: A subgraph with several callers is copied for each. Past this many operators in the model, none is.
MAX_OPERATORS = 100_000
#: A runtime may have its own kernel for a composite's name, which would expect the operands that are gone.
_RENAMED = "quantize_model.{}"


def apply(layers: Layers, preparing: Preparing) -> tuple[Draft, list[str]] | None:
    """Move weights through one level of calls. Those that are passed on from there take another application."""
    model, constants = layers.graph, layers.constants
    callees = {x: _callees(x, model) for x in model.operators() if x.code in CALLS}
    if not callees:
        return None
    outputs, holder = layers.outputs, {place.operator: place.graph for place in layers.places.values()}
    moves = {x: found for x in callees if x in holder and (found := _movable(x, callees, constants, outputs))}
    # A subgraph that changes is not copied in the same application, so its own calls wait for the next.
    changing = {graph for call in moves for graph in callees[call]}
    moves = {call: positions for call, positions in moves.items() if holder[call] not in changing}
    if not moves:
        return None
    callers = Counter(graph for graphs in callees.values() for graph in graphs)
    callers.update([model.subgraphs[0], *(signature.subgraph for signature in model.signatures)])
    draft, names = Draft(model, constants), {place.operator: layer.name for layer, place in layers.places.items()}
    room, moved = MAX_OPERATORS - sum(len(graph.operators) for graph in model.subgraphs), []
    # The first caller comes last, so that it is the one that keeps the subgraph and its layers' names.
    for call, positions in reversed(moves.items()):
        room -= (copied := sum(len(graph.operators) for graph in callees[call] if callers[graph] > 1))
        if room >= 0 or not copied:
            _move(draft, call, [_own(draft, graph, callers) for graph in callees[call]], positions)
            moved.append(names[call])
    return (draft, moved[::-1]) if moved else None


def _callees(call: Operator, model: Model) -> list[Subgraph]:
    """Return the subgraphs that an operator calls, or none at all if the call does not fit them."""
    fields, skipped = CALLS[call.code]
    indices = [call.option(field, -1) for field in fields]
    indices = list(indices[0] or ()) if call.code == Op.STABLEHLO_CASE and indices != [-1] else indices
    graphs = [model.subgraphs[index] for index in indices if 0 <= index < len(model.subgraphs)]
    fits = len(graphs) == len(indices) and all(len(set(x.inputs)) == len(x.inputs) for x in graphs)
    fits &= all(len(graph.inputs) == len(call.inputs) - skipped for graph in graphs)
    if fits and call.code == Op.WHILE:
        fits = len(call.outputs) == len(graphs[1].outputs) == len(call.inputs)
    return graphs if fits else []


def _movable(
    call: Operator,
    callees: Mapping[Operator, list[Subgraph]],
    constants: Mapping[Tensor, Constant],
    outputs: set[Tensor],
) -> list[int]:
    """Return the positions, among the arguments, of weights and of the constants that go with them."""
    graphs, found = callees[call], {}
    for at, tensor in enumerate(call.inputs[CALLS[call.code][1] :] if graphs else ()):
        constant = constants.get(tensor) if tensor and tensor.type == TensorType.FLOAT32 else None
        if constant is None or constant.root.data is None or constant.root.blocks:
            continue
        inner = [graph.inputs[at] for graph in graphs]
        returned = sum(graph.outputs.count(each) for graph, each in zip(graphs, inner, strict=True))
        if call.code == Op.WHILE:
            is_free = returned == 1 and graphs[1].outputs[at] is inner[1] and call.outputs[at] not in outputs
        else:
            is_free = not returned
        if is_free and all(each.type == TensorType.FLOAT32 for each in inner):
            found[at] = inner
    return list(found) if _reach_weights((x for inner in found.values() for x in inner), callees) else []


def _reach_weights(tensors: Iterable[Tensor], callees: Mapping[Operator, list[Subgraph]]) -> bool:
    """Tell whether a layer's weights are one of these tensors, or are computed from them and constants alone."""
    reached = list(tensors)
    seen = set(reached)
    for tensor in reached:  # the loop appends to this list
        for reader in tensor.consumers:
            facts, following = weight_facts(reader.code), []
            if facts and any(reader.input(position) is tensor for position in facts.inputs):
                return True
            if reader in callees:
                given = reader.inputs[CALLS[reader.code][1] :]
                following = [g.inputs[at] for g in callees[reader] for at, x in enumerate(given) if x is tensor]
            elif all(x is None or x in seen or x.data is not None for x in reader.inputs):
                following = reader.outputs
            reached += [each for each in following if each not in seen]
            seen.update(following)
    return False


def _own(draft: Draft, graph: Subgraph, callers: Counter[Subgraph]) -> Subgraph:
    """Return the subgraph in the draft that only this caller calls."""
    callers[graph] -= 1
    if not callers[graph]:
        return draft.twin(graph)
    (copy,) = Model([graph]).copy()[0].subgraphs
    for tensor in copy.tensors:
        tensor.label = ""
    draft.model.subgraphs.append(copy)
    return copy


def _move(draft: Draft, call: Operator, graphs: list[Subgraph], positions: list[int]) -> None:
    twin, (fields, skipped) = draft.twin(call), CALLS[call.code]
    for at in reversed(positions):
        given = call.inputs[skipped + at]
        assert given is not None
        if call.code == Op.WHILE:
            draft.redirect(call.outputs[at], draft.twin(given))
            del twin.outputs[at], graphs[1].outputs[at]
        del twin.inputs[skipped + at]
        for graph in graphs:
            _bring(graph, graph.inputs.pop(at), draft.constants[given])
    assert twin.options is not None
    indices = [draft.model.subgraphs.index(graph) for graph in graphs]
    values = [tuple(indices)] if call.code == Op.STABLEHLO_CASE else indices
    twin.options = twin.options.replace(**dict(zip(fields, values, strict=True)))
    if call.code == Op.STABLEHLO_COMPOSITE:
        twin.options = twin.options.replace(name=_RENAMED.format(call.option("name") or "composite"))


def _bring(graph: Subgraph, argument: Tensor, constant: Constant) -> None:
    """Put a constant, with the operators that convert it, in an argument's place. It shares the caller's bytes."""
    readers = [operator for operator in graph.operators if argument in operator.inputs]
    graph.tensors.remove(argument)
    if not readers:
        return
    parts = [constant.root, *(x for step in constant.steps for x in (*step.inputs, *step.outputs) if x)]
    copies = {part: graph.add(replace(part, label="", consumers=[])) for part in dict.fromkeys(parts)}
    graph.operators[:0] = [
        replace(step, inputs=[x and copies[x] for x in step.inputs], outputs=[copies[x] for x in step.outputs])
        for step in constant.steps
    ]
    for reader in readers:
        reader.inputs = [copies[parts[-1]] if each is argument else each for each in reader.inputs]

"""The subgraphs that a .tflite operator calls."""

from tflite_schema.enums import Op
from tflite_schema.graph import Model, Operator, Subgraph

#: The options that name subgraphs.
_CALLS: dict[int, tuple[str, ...]] = {
    Op.IF: ("then_subgraph_index", "else_subgraph_index"),
    Op.WHILE: ("cond_subgraph_index", "body_subgraph_index"),
    Op.STABLEHLO_CASE: (),
    Op.CALL_ONCE: ("init_subgraph_index",),
    Op.STABLEHLO_COMPOSITE: ("decomposition_subgraph_index",),
}


def called_indices(operator: Operator) -> list[int]:
    """Return the indices as the file states them. In a damaged file they may name no subgraph."""
    if operator.options is None or operator.code not in _CALLS:
        return []
    indices = operator.option("branch_subgraph_indices", None)
    return [operator.option(name) for name in _CALLS[operator.code]] if indices is None else list(indices)


def operators_run_by(model: Model, subgraph: Subgraph) -> list[Operator]:
    """Return the operators of a subgraph and of all that it calls, each once."""
    pending, seen = [subgraph], {subgraph}
    for graph in pending:
        for index in (index for operator in graph.operators for index in called_indices(operator)):
            if 0 <= index < len(model.subgraphs) and model.subgraphs[index] not in seen:
                seen.add(model.subgraphs[index])
                pending.append(model.subgraphs[index])
    return [operator for graph in pending for operator in graph.operators]

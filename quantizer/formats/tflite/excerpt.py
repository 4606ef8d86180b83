"""A part of a model as a model of its own."""

from collections.abc import Container, Mapping, Sequence

from tflite_schema.enums import TensorType
from tflite_schema.graph import Model, Operator, Subgraph, Tensor
from tflite_schema.tables import defaults

#: Through these, operators act on each other without a tensor between them.
_HANDLES = (TensorType.RESOURCE, TensorType.VARIANT)


def excerpt(model: Model, given: Container[str], wanted: Sequence[Tensor]) -> Model | None:
    """Return the operators between the labels `given` and the tensors `wanted`, or None if they cannot run alone."""
    tensors, operators, fed = dict.fromkeys(wanted), list[Operator](), list[Tensor]()
    for tensor in (pending := list(tensors)):
        if tensor.label in given:
            fed.append(tensor)
        elif (maker := tensor.producer) is None:
            if tensor.data is None and tensor.size and not tensor.is_variable:
                return None
        else:
            operators.append(maker)
            pending += (fresh := [each for each in dict.fromkeys(maker.inputs) if each and each not in tensors])
            tensors |= dict.fromkeys(fresh)
    operators = _in_order(operators, fed)
    tensors |= dict.fromkeys(tensor for each in operators for tensor in (*each.outputs, *each.intermediates))
    tensors |= dict.fromkeys(x for t in tensors if t.blocks for x in (t.blocks.scales, t.blocks.zero_points) if x)
    graphs, places = [Subgraph(list(tensors), fed, list(wanted), operators)], dict[int, int]()
    for graph in graphs:  # the loop appends to this list
        for index in (index for operator in graph.operators for index in _calls(operator)):
            if not 0 <= index < len(model.subgraphs):
                return None
            if places.setdefault(index, len(graphs)) == len(graphs):
                graphs.append(model.subgraphs[index])
    if any(tensor.type in _HANDLES for graph in graphs for tensor in graph.tensors):
        return None
    part, _ = Model(graphs, namespace=model.namespace).copy()
    for operator in part.operators():
        _renumber(operator, places)
    return part.link()


def _in_order(operators: Sequence[Operator], fed: Sequence[Tensor]) -> list[Operator]:
    """Return each operator once, after those that make its inputs.

    The model's own order would take a pass over it all.
    """
    ordered, seen, stack = [], set[Operator](), [(operator, False) for operator in operators]
    while stack:
        operator, is_ready = stack.pop()
        if is_ready:
            ordered.append(operator)
        elif operator not in seen:
            seen.add(operator)
            makers = (x.producer for x in operator.inputs if x and x.producer and x not in fed)
            stack += [(operator, True), *((maker, False) for maker in makers)]
    return ordered


def _subgraph_options(operator: Operator) -> dict[str, int | tuple[int, ...]]:
    options = operator.options
    return (
        {name: options[name] for name in defaults(options.table) if "subgraph" in name} if options is not None else {}
    )


def _calls(operator: Operator) -> list[int]:
    values = _subgraph_options(operator).values()
    return [index for value in values for index in ((value,) if isinstance(value, int) else value or ())]


def _renumber(operator: Operator, places: Mapping[int, int]) -> None:
    for name, value in _subgraph_options(operator).items():
        assert operator.options is not None
        moved = places[value] if isinstance(value, int) else tuple(places[index] for index in value or ())
        operator.options = operator.options.replace(**{name: moved})

"""The int8 operators that are faster in float on XNNPACK, even counting the conversions around them."""

from collections.abc import Collection, Container, Sequence

from quantizer.formats.tflite.passes.integer.subgraph import IntegerSubgraph
from quantizer.targets.tflite import xnnpack
from tflite_schema.enums import Op
from tflite_schema.graph import Operator, Tensor

_BETWEEN = "lies between float layers"
_NORMALIZING = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MEAN, Op.SUM, Op.SQUARE, Op.SQUARED_DIFFERENCE)


def faster_in_float(graph: IntegerSubgraph) -> dict[Operator, str]:
    """Return the int8 operators that are faster in float, with the reason for each."""
    narrow = [o for o in graph.integer_operators() if graph.width(o) == 8 and o not in graph.means]
    found = {o: "XNNPACK takes it only in float" for o in narrow if xnnpack.takes_only_in_float(o, graph.constants)}
    found |= dict.fromkeys(_around_normalizations(graph, narrow, found), "part of a normalization, which is float")
    found |= dict.fromkeys(_of_constants(graph, narrow), "computes from constants alone")
    made_in_float = _made_in_float(graph, found)
    for operator in narrow:
        # The sum of a residual block. Converting its other term instead of its result costs the same, and the values
        # that skip from block to block are then never rounded.
        is_sum = operator.code == Op.ADD and not graph.real_constants(operator)
        if is_sum and graph.only_reader(operator.outputs[0]) in found and made_in_float.intersection(operator.inputs):
            found[operator] = _BETWEEN
    for operator in (each for each in narrow if each.code == Op.MUL and graph.real_constants(each)):
        # Such as the factor on attention's logits, which 8 bits would ruin.
        if made_in_float.intersection(operator.inputs) and _feeds_float(graph, operator, found):
            found.setdefault(operator, _BETWEEN)
    return found


def _around_normalizations(
    graph: IntegerSubgraph, narrow: Sequence[Operator], spared: Collection[Operator]
) -> list[Operator]:
    """Return the arithmetic that is joined to a float square root, up to the next layers with weights.

    It would otherwise be converted to and fro several times, and 8 bits hold neither a variance nor the outliers of a
    transformer's residual stream.
    """
    able = {operator for operator in narrow if operator.code in (*_NORMALIZING, Op.CONCATENATION)}
    found = dict.fromkeys(operator for operator in spared if operator.code in (Op.RSQRT, Op.SQRT))
    for operator in (pending := list(found)):
        for tensor in (*graph.sources(operator), *graph.results(operator)):
            fresh = [
                each for each in (tensor.producer, *tensor.consumers) if each and each in able and each not in found
            ]
            found |= dict.fromkeys(fresh)
            pending += fresh
    return [operator for operator in found if operator not in spared]


def _of_constants(graph: IntegerSubgraph, narrow: Sequence[Operator]) -> list[Operator]:
    """Return the operators without weights that no input reaches, such as those that resize a table of positions.

    In integers each would keep its own copy of the table, and add its rounding to every sample.
    """
    fixed, found = set[Tensor](), set[Operator]()
    for operator in graph.subgraph.operators:
        reads = [tensor for tensor in operator.inputs if tensor and tensor not in graph.constants]
        if any(operator.inputs) and fixed.issuperset(reads):
            fixed.update(operator.outputs)
            found.add(operator)
    return [operator for operator in narrow if operator in found and not graph.layers[operator].weights]


def _made_in_float(graph: IntegerSubgraph, spared: Container[Operator]) -> set[Tensor]:
    """Return the results of those operators and of other float ones, and what is only moved from them."""
    found: set[Tensor] = set()
    for operator in graph.subgraph.operators:
        sources = graph.sources(operator)
        is_float = operator in spared or (operator not in graph.widths and bool(sources))
        if is_float or (graph.shares_qparams(operator) and sources and found.issuperset(sources)):
            found.update(operator.outputs)
    return found


def _feeds_float(graph: IntegerSubgraph, operator: Operator, spared: Container[Operator]) -> bool:
    """Tell whether the operator's result is at most moved before one of those, or another float one, reads it."""
    reader = graph.only_reader(operator.outputs[0])
    while reader and reader in graph.widths and reader not in spared and graph.shares_qparams(reader):
        reader = graph.only_reader(reader.outputs[0])
    return reader is not None and (reader in spared or reader not in graph.widths)

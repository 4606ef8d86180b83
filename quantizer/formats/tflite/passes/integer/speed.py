"""The int8 operators that are faster in float on XNNPACK, even counting the conversions around them."""

from collections.abc import Collection, Container, Sequence

from quantizer.formats.tflite.passes.integer.subgraph import IntegerSubgraph
from quantizer.targets.tflite import xnnpack
from tflite_schema.enums import Op
from tflite_schema.graph import Operator, Tensor

_NORMALIZING = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MEAN, Op.SUM, Op.SQUARE, Op.SQUARED_DIFFERENCE)


def faster_in_float(graph: IntegerSubgraph) -> dict[Operator, str]:
    """Return the int8 operators that are faster in float, with the reason for each."""
    narrow = [o for o in graph.integer_operators() if graph.width(o) == 8 and o not in graph.means]
    found = {o: "XNNPACK takes it only in float" for o in narrow if xnnpack.takes_only_in_float(o, graph.constants)}
    found |= dict.fromkeys(_around_normalizations(graph, narrow, found), "part of a normalization, which is float")
    made_in_float = _made_in_float(graph, found)
    for operator in narrow:
        # The sum of a residual block. Converting its other term instead of its result costs the same, and the values
        # that skip from block to block are then never rounded.
        is_sum = operator.code == Op.ADD and not graph.real_constants(operator)
        if is_sum and graph.only_reader(operator.outputs[0]) in found and made_in_float.intersection(operator.inputs):
            found[operator] = "lies between float layers"
    return found


def _around_normalizations(
    graph: IntegerSubgraph, narrow: Sequence[Operator], spared: Collection[Operator]
) -> list[Operator]:
    """Return the arithmetic that is joined to a float square root, up to the next layers with weights.

    It would otherwise be converted to and fro several times, and 8 bits hold neither a variance nor the outliers of a
    transformer's residual stream.
    """
    able = {operator for operator in narrow if operator.code in _NORMALIZING}
    found = dict.fromkeys(operator for operator in spared if operator.code in (Op.RSQRT, Op.SQRT))
    for operator in (pending := list(found)):
        for tensor in (*graph.sources(operator), *graph.results(operator)):
            fresh = [
                each for each in (tensor.producer, *tensor.consumers) if each and each in able and each not in found
            ]
            found |= dict.fromkeys(fresh)
            pending += fresh
    return [operator for operator in found if operator not in spared]


def _made_in_float(graph: IntegerSubgraph, spared: Container[Operator]) -> set[Tensor]:
    """Return the results of those operators, and what is only moved from them."""
    found: set[Tensor] = set()
    for operator in graph.subgraph.operators:
        sources = graph.sources(operator)
        if operator in spared or (graph.shares_qparams(operator) and sources and found.issuperset(sources)):
            found.update(operator.outputs)
    return found

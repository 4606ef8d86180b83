"""The int8 operators that are faster in float on XNNPACK, even counting the conversions around them."""

from collections.abc import Collection, Container, Sequence

from quantizer.formats.tflite.passes.integer.graph import Graph
from quantizer.targets.tflite import xnnpack
from tflite_schema.enums import Op
from tflite_schema.graph import Operator, Tensor

#: XNNPACK's int8 kernels on x86 take 8 input channels at a time, so an image's 3 leave most of their work idle. On an
#: AVX2 core that made whole MediaPipe models a tenth to a third slower.
_FEW_CHANNELS = 4
#: A layer with fewer multiply-adds stays integer. It would save some 50 microseconds, and models that small often go
#: to a microcontroller, which gets a weight-only layer wrong.
_FEW_PRODUCTS = 1 << 20
_NORMALIZING = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MEAN, Op.SUM, Op.SQUARE, Op.SQUARED_DIFFERENCE)


def faster_in_float(graph: Graph) -> dict[Operator, str]:
    """With the reason for each."""
    narrow = [o for o in graph.integer_operators() if graph.width(o) == 8 and o not in graph.means]
    found = {o: "XNNPACK takes it only in float" for o in narrow if xnnpack.takes_only_in_float(o, graph.constants)}
    found |= {o: "an image's few channels are faster in float" for o in narrow if _reads_an_image(graph, o)}
    found |= dict.fromkeys(_around_normalizations(graph, narrow, found), "part of a normalization, which is float")
    made_in_float = _made_in_float(graph, found)
    for operator in narrow:
        # The sum of a residual block. Converting its other term instead of its result costs the same, and the values
        # that skip from block to block are then never rounded.
        is_sum = operator.code == Op.ADD and not graph.real_constants(operator)
        if is_sum and graph.only_reader(operator.outputs[0]) in found and made_in_float.intersection(operator.inputs):
            found[operator] = "lies between float layers"
    return found


def _around_normalizations(graph: Graph, narrow: Sequence[Operator], spared: Collection[Operator]) -> list[Operator]:
    """The arithmetic that is joined to a float square root, up to the next layers with weights.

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


def _reads_an_image(graph: Graph, operator: Operator) -> bool:
    """Whether it is a sizeable convolution of a float input of the model, which need not be converted at all."""
    image, filters = operator.input(0), operator.input(1)
    if operator.code != Op.CONV_2D or image is None or filters is None or len(filters.shape) != 4:
        return False
    while image.producer and graph.rule(image.producer) == "selects" and len(graph.sources(image.producer)) == 1:
        (image,) = graph.sources(image.producer)
    products = operator.outputs[0].size * filters.size // max(filters.shape[0], 1)
    return image in graph.inputs and filters.shape[3] <= _FEW_CHANNELS and products >= _FEW_PRODUCTS


def _made_in_float(graph: Graph, spared: Container[Operator]) -> set[Tensor]:
    """The results of those operators, and what is only moved from them."""
    found: set[Tensor] = set()
    for operator in graph.subgraph.operators:
        sources = graph.sources(operator)
        if operator in spared or (graph.shares_qparams(operator) and sources and found.issuperset(sources)):
            found.update(operator.outputs)
    return found

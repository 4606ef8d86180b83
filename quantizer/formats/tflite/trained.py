"""The activation ranges that QUANTIZE and DEQUANTIZE operators give a float model."""

from collections.abc import Mapping, Sequence

from quantizer.core.layers import Layer
from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.passes.integer.qparams import stored_qparams
from quantizer.formats.tflite.passes.integer.subgraph import is_activation
from quantizer.formats.trained import Link, spread_ranges
from quantizer.numerics.ranges import Distribution, QParams
from quantizer.targets.tflite.operators import facts_for
from tflite_schema.enums import Op
from tflite_schema.graph import Model, Tensor

_CLAMPS = (Op.RELU, Op.RELU6, Op.RELU_N1_TO_1, Op.RELU_0_TO_1, Op.MINIMUM, Op.MAXIMUM)


def trained_ranges(
    model: Model, constants: Mapping[Tensor, Constant], layers: Sequence[Layer]
) -> dict[str, Distribution]:
    dequantized, quantized, fixed, links = {}, {}, dict[str, QParams](), []
    for operator in (layer.node for layer in layers if layer.node.outputs):
        sources = [tensor.label for tensor in operator.inputs if tensor and is_activation(tensor, constants)]
        results = [tensor.label for tensor in operator.outputs if is_activation(tensor, constants)]
        facts, code = facts_for(operator.code).integer, operator.code
        if code == Op.DEQUANTIZE and results and (qparams := stored_qparams(operator.input(0))):
            dequantized[results[0]] = qparams
        elif code == Op.QUANTIZE and sources and (qparams := stored_qparams(operator.outputs[0])):
            quantized[sources[0]] = qparams
        elif facts and facts.fixed:
            fixed |= dict.fromkeys(results, facts.fixed)
        elif code in _CLAMPS and len(sources) == 1:
            # Against a constant, a result may lie outside its source's range, so only what follows can give it one.
            links.append(Link(sources, results, True, keeps_range=code not in (Op.MINIMUM, Op.MAXIMUM)))
        elif code == Op.MEAN or (facts and facts.rule in ("selects", "shares")):
            has_constant = any(x in constants and x.type == operator.outputs[0].type for x in operator.inputs)
            links.append(Link(sources, results, facts is not None and facts.rule == "selects", not has_constant))
    if not dequantized:
        return {}
    outputs = {tensor.label for graph in model.subgraphs for tensor in graph.outputs}
    return spread_ranges(fixed | dequantized, quantized, links, layers, outputs)

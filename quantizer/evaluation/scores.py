"""Judging a model by the scores behind its decisions, in place of the decisions themselves.

Generated samples show no class and no object, so the best few scores are near ties. The least error reorders them,
and an argmax or a list of detections would then measure as ruined when it is not.
"""

import re
from collections.abc import Sequence

from quantizer.core.layers import Layer
from quantizer.core.model import EntryPoint

_DECIDES = re.compile(r"arg_?m|top_?k|non_?max|.*detection_?postprocess|greater|less|round|nonzero", re.IGNORECASE)
_MULTIPLIES = re.compile(r".*mat_?mul|gemm|einsum|.*conv(_|$)|fully_connected", re.IGNORECASE)
_READS_NO_VALUES = re.compile(r"shape$|size$|rank$", re.IGNORECASE)


def scores_and_outputs(layers: Sequence[Layer], entry: EntryPoint) -> tuple[list[str], list[str]]:
    """Return the labels of the tensors that final decisions are made from, and the names of the outputs that hold none.

    A decision is not final if products follow it, as a router's experts do.
    """
    before_weights: set[str] = set()
    for layer in reversed(layers):
        if layer.operand or _MULTIPLIES.match(layer.operator) or not before_weights.isdisjoint(layer.outputs):
            before_weights.update(layer.inputs)
    weighed, decided, scores = set[str](), set[str](), dict[str, None]()
    for layer in layers:
        read = [label for label in layer.inputs if label in weighed and not _READS_NO_VALUES.match(layer.operator)]
        is_final = bool(read and _DECIDES.match(layer.operator)) and before_weights.isdisjoint(layer.outputs)
        if is_final or not decided.isdisjoint(layer.inputs):
            decided.update(layer.outputs)
            scores |= dict.fromkeys(read)
        elif layer.weights or read:
            weighed.update(layer.outputs)
    outputs = [port.name for port in entry.outputs if port.label not in decided]
    return (list(scores) if len(outputs) < len(entry.outputs) else []), outputs

"""Finds where a graph decides: an argmax, a threshold, a router or a detector's selection.

The least error reorders near ties, so what follows a decision changes in leaps. Layers are best judged by the scores
that go into it, and those that compute the scores are best left precise.
"""

import re
from collections.abc import Callable, Sequence

from quantizer.core.layers import Layer
from quantizer.core.model import EntryPoint

_DECIDES = re.compile(r"arg_?m|top_?k|non_?max|.*detection_?postprocess|greater|less|round|nonzero", re.IGNORECASE)
#: These change which rows there are, and their order. ONNX's Where does not, and TFLite's WHERE does.
_SELECTS = re.compile(r"(?i:top_?k|non_?max|.*nms|.*detection_?postprocess|nonzero|compress)|WHERE$")
_COMPARES = re.compile(r"greater|less", re.IGNORECASE)
_ROUTES = re.compile(r"arg_?m|top_?k|hardmax|moe|greater|less", re.IGNORECASE)
_HOLDS_GRAPHS = ("IF", "LOOP", "SCAN", "WHILE")
_MULTIPLIES = re.compile(r".*mat_?mul|gemm|einsum|.*conv(_|$)|fully_connected|moe$", re.IGNORECASE)
_READS_NO_VALUES = re.compile(r"shape$|size$|rank$", re.IGNORECASE)


def scores_and_outputs(layers: Sequence[Layer], entry: EntryPoint) -> tuple[list[str], list[str]]:
    """Return the labels of the tensors that final decisions are made from, and the names of the outputs that hold none.

    A decision is not final if products follow it, as a router's experts do.
    """
    final = before_products(layers).isdisjoint
    scores, decided = _decisions(layers, lambda layer: bool(_DECIDES.match(layer.operator)) and final(layer.outputs))
    outputs = [port.name for port in entry.outputs if port.label not in decided]
    return (scores if len(outputs) < len(entry.outputs) else []), outputs


def selections(layers: Sequence[Layer], entry: EntryPoint) -> tuple[list[str], list[str]]:
    """Return the labels of the tensors that rows are first selected from, and the names of the outputs that follow."""
    if not any(_SELECTS.match(layer.operator) for layer in layers):
        return [], []
    final = before_products(layers).isdisjoint
    for holders in ((), _HOLDS_GRAPHS):  # a selection inside a subgraph does not lead to any output

        def decides(layer: Layer, holders: Sequence[str] = holders) -> bool:
            is_final = bool(_DECIDES.match(layer.operator)) and final(layer.outputs)
            return is_final or bool(_SELECTS.match(layer.operator)) or layer.operator.upper() in holders

        scores, decided = _decisions(layers, decides)
        if outputs := [port.name for port in entry.outputs if port.label in decided]:
            return scores, outputs
    return [], []


def routers(layers: Sequence[Layer]) -> list[Layer]:
    """Return the layers with weights whose results decide what later products work on."""
    if not any(_ROUTES.match(name) for name in {layer.operator for layer in layers}):
        return []
    needed, found = before_products(layers), []
    chosen, compared = set[str](), set[str]()  # the labels of what a choice among scores, or a threshold, goes by
    for layer in reversed(layers):
        is_read = not (chosen.isdisjoint(layer.outputs) and compared.isdisjoint(layer.outputs))
        if layer.weights:
            # A threshold on a convolution's result is an activation function that the exporter wrote out.
            is_convolution = any(weight.kernel_axes for weight in layer.weights)
            if not chosen.isdisjoint(layer.outputs) or (is_read and not is_convolution):
                found.append(layer)
            if layer.operator == "MoE":
                chosen.update(layer.inputs[1:])
        elif _ROUTES.match(layer.operator) and not needed.isdisjoint(layer.outputs):
            (compared if _COMPARES.match(layer.operator) else chosen).update(layer.inputs)
        elif is_read and not _READS_NO_VALUES.match(layer.operator):
            (compared if chosen.isdisjoint(layer.outputs) else chosen).update(layer.inputs)
    return found


def before_products(layers: Sequence[Layer]) -> set[str]:
    """Return the labels of the tensors that some product of matrices depends on."""
    found: set[str] = set()
    for layer in reversed(layers):
        if layer.operand or _MULTIPLIES.match(layer.operator) or not found.isdisjoint(layer.outputs):
            found.update(layer.inputs)
    return found


def _decisions(layers: Sequence[Layer], decides: Callable[[Layer], bool]) -> tuple[list[str], set[str]]:
    """Return the labels of the undecided tensors that decisions read or choose from, and of all that follow one."""
    weighed, decided, scores = set[str](), set[str](), dict[str, None]()
    for layer in layers:
        read = [label for label in layer.inputs if label in weighed and not _READS_NO_VALUES.match(layer.operator)]
        if (read and decides(layer)) or not decided.isdisjoint(layer.inputs):
            decided.update(layer.outputs)
            scores |= dict.fromkeys(read)
        elif layer.weights or read:
            weighed.update(layer.outputs)
    return list(scores), decided

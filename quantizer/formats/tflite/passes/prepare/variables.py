"""Turns variables that are only ever set to one constant, as the model starts, into constants."""

from collections import defaultdict

from quantizer.core.graph import Preparing
from quantizer.core.plan import VARIABLES
from quantizer.formats.tflite.layers import Layers
from quantizer.formats.tflite.passes.draft import Draft
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Model, Operator, Tensor

NAME = VARIABLES


def apply(layers: Layers, preparing: Preparing) -> tuple[Draft, list[str]] | None:
    model, handles = layers.graph, defaultdict(list)
    for operator in model.operators():
        if operator.code == Op.VAR_HANDLE and operator.outputs:
            handles[operator.option("container") or "", operator.option("shared_name") or ""].append(operator)
    if not handles:
        return None
    names = {place.operator: layer.name for layer, place in layers.places.items()}
    outputs, at_start, draft, changed = layers.outputs, _initializing(model), Draft(model, layers.constants), []
    for makers in handles.values():
        users = list(dict.fromkeys(user for maker in makers for user in maker.outputs[0].consumers))
        reads = [user for user in users if user.code == Op.READ_VARIABLE and len(user.outputs) == 1]
        others = [user for user in users if user.code != Op.READ_VARIABLE or len(user.outputs) != 1]
        if len(others) != 1 or others[0].code != Op.ASSIGN_VARIABLE or others[0] not in at_start or not reads:
            continue
        value = others[0].input(1)
        is_visible = any(each.outputs[0] in outputs for each in (*makers, *reads))
        is_kept = any(names[read] in preparing.kept for read in reads)
        if value in layers.constants and value and _is_plain(value) and not is_visible and not is_kept:
            for read in reads:
                draft.store_instead(read.outputs[0], value)
            draft.remove([*makers, *users])
            changed += [names[read] for read in reads]
    return (draft, changed) if changed else None


def _initializing(model: Model) -> set[Operator]:
    """Return the operators that run once, before any other."""
    indices = {each.option("init_subgraph_index") for each in model.operators() if each.code == Op.CALL_ONCE}
    return {
        operator for at, graph in enumerate(model.subgraphs) if at and at in indices for operator in graph.operators
    }


def _is_plain(tensor: Tensor) -> bool:
    return tensor.type == TensorType.FLOAT32 and tensor.data is not None and tensor.sparsity is None

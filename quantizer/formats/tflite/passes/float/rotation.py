"""Adds a Hadamard rotation of a product's input, or of a lookup's rows, in operators that XNNPACK takes."""

import numpy as np

from quantizer.core.plan import Step
from quantizer.formats.tflite.bases import LOOKED_UP
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.graph.float_passes import ROTATION
from quantizer.numerics.rotation import hadamard
from tflite_schema.enums import Op
from tflite_schema.graph import Operator, Tensor
from tflite_schema.tables import Record

NAME = ROTATION


def apply(draft: Draft, place: Place, step: Step) -> None:
    operator, group = draft.twin(place.operator), step.value
    if step.layer and step.layer.looks_up_rows:
        last = draft.last_of(operator)
        result = last.outputs[0]
        last.outputs[0] = rows = draft.like(place.graph, result, LOOKED_UP)
        for added in rotating(draft, place, rows, result, group):
            draft.put_after(operator, added)
        return
    source = operator.inputs[0]
    assert source is not None
    if (source, group) not in draft.derived:
        draft.derived[source, group] = result = draft.like(place.graph, source, "turned")
        for added in rotating(draft, place, source, result, group):
            draft.put_before(operator, added)
    operator.inputs[0] = draft.derived[source, group]


def rotating(draft: Draft, place: Place, source: Tensor, result: Tensor, group: int) -> list[Operator]:
    """Return the operators that make `result` from `source`, with its last axis rotated in groups."""
    is_dynamic = -1 in (source.shape_signature or ())
    before, after = (draft.like(place.graph, source, "group") for _ in range(2))
    for tensor in (before, after):
        tensor.shape, tensor.shape_signature = (source.size // group, group), (-1, group) if is_dynamic else None
    # A model whose shapes are all fixed is still often given a larger batch.
    whole = source.shape_signature if is_dynamic else (-1, *source.shape[1:])
    cut, joined = (draft.shared_constant(place.graph, "shape", np.array(x, np.int32)) for x in ((-1, group), whole))
    matrix = draft.shared_constant(place.graph, NAME, hadamard(group))
    return [
        Operator(Op.RESHAPE, [source, cut], [before]),
        Operator(Op.FULLY_CONNECTED, [before, matrix, None], [after], Record("FullyConnectedOptions")),
        Operator(Op.RESHAPE, [after, joined], [result]),
    ]

"""Reshapes a dense layer's input to the rows of its result, which the GPU fails to do for quantized weights."""

from collections.abc import Iterator

import numpy as np

from quantizer.core.plan import Plan, Step
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.targets.litert import LiteRT
from quantizer.targets.tflite import gpu_faults
from tflite_schema.enums import Op
from tflite_schema.graph import Operator

NAME = "merge rows"


def find(plan: Plan) -> Iterator[Step]:
    assert isinstance(plan.target, LiteRT)
    for layer, encoding in plan.changed():
        if plan.target.guards_gpu(encoding) and gpu_faults.merges_rows(layer.node):
            yield Step(NAME, layer)


def apply(draft: Draft, place: Place, step: Step) -> None:
    operator = draft.twin(place.operator)
    source = operator.inputs[0]
    assert source is not None
    columns, rows = source.shape[-1], draft.like(place.graph, source, "matrix")
    rows.shape = (source.size // columns, columns)
    rows.shape_signature = (-1, columns) if -1 in (source.shape_signature or ()) else None
    rows.type, rows.quantization = source.type, source.quantization
    shape = draft.constant(place.graph, "shape", np.array([-1, columns], np.int32))
    draft.put_before(operator, Operator(Op.RESHAPE, [source, shape], [rows]))
    operator.inputs[0] = rows

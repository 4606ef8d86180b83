"""Multiplies a layer's input by factors that its weights have been divided by."""

from quantizer.core.plan import Step
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.graph.float_passes import SMOOTHING
from tflite_schema.enums import Op
from tflite_schema.graph import Operator
from tflite_schema.tables import Record

NAME = SMOOTHING


def apply(draft: Draft, place: Place, step: Step) -> None:
    operator = draft.twin(place.operator)
    source = operator.inputs[0]
    assert source is not None
    if (key := (source, step.value.tobytes())) not in draft.derived:
        factors = draft.constant(place.graph, NAME, step.value)
        draft.derived[key] = smooth = draft.like(place.graph, source, "smooth")
        draft.put_before(operator, Operator(Op.MUL, [source, factors], [smooth], Record("MulOptions")))
    operator.inputs[0] = draft.derived[key]

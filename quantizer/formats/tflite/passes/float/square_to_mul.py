"""Writes SQUARE, which has no integer kernel, as a MUL of its input by itself."""

from collections.abc import Iterator

from quantizer.core.plan import Plan, Step
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from tflite_schema.enums import Op
from tflite_schema.tables import Record

NAME = "square to mul"


def find(plan: Plan) -> Iterator[Step]:
    return (Step(NAME, layer) for layer in plan.integer if layer.node.code == Op.SQUARE)


def apply(draft: Draft, place: Place, step: Step) -> None:
    operator = draft.twin(place.operator)
    operator.code, operator.inputs, operator.options = Op.MUL, operator.inputs[:1] * 2, Record("MulOptions")

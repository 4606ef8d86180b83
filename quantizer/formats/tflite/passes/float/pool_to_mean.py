"""Writes an average pool over a whole image as a MEAN, whose integer kernel can give its output a finer scale."""

import numpy as np

from quantizer.core.plan import Step
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from tflite_schema.enums import Op
from tflite_schema.tables import Record

NAME = "pool to mean"


def apply(draft: Draft, place: Place, step: Step) -> None:
    operator = draft.twin(place.operator)
    operator.code, operator.options = Op.MEAN, Record("ReducerOptions", keep_dims=True)
    operator.inputs = [operator.inputs[0], draft.constant(place.graph, "axes", np.array([1, 2], np.int32))]

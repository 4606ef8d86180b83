"""Multiplies a product's input, float32 and not transposed, by factors that its weights have been divided by."""

from quantizer.core.plan import Step
from quantizer.formats.onnx.layers import Place
from quantizer.formats.onnx.passes.draft import Draft
from quantizer.graph.float_passes import SMOOTHING

NAME = SMOOTHING


def apply(draft: Draft, place: Place, step: Step) -> None:
    edit = draft.edit(place.node)
    if (key := (place.node.graph, edit.core.input[0], step.value.tobytes())) not in draft.derived:
        draft.derived[key] = edit.before.add("Mul", edit.core.input[0], draft.constant(step.value))
    edit.core.input[0] = draft.derived[key]

"""Adds a Hadamard rotation of a product's input, float32 and not transposed, or of the rows that a Gather gives."""

from quantizer.core.plan import Step
from quantizer.formats.onnx.file.protos import Type
from quantizer.formats.onnx.layers import Place
from quantizer.formats.onnx.passes.draft import Draft, Steps
from quantizer.graph.float_passes import ROTATION
from quantizer.numerics.rotation import hadamard

NAME = ROTATION
_ALLOW_ZERO_SINCE = 14


def apply(draft: Draft, place: Place, step: Step) -> None:
    edit = draft.edit(place.node)
    if step.layer and step.layer.looks_up_rows:
        after, kind = edit.after, place.uses[0].constant.type
        rows = after.cast(after.nodes[-1].output[0] if after.nodes else edit.divert(), kind, Type.FLOAT)
        after.cast(_rotated(after, rows, step.value), Type.FLOAT, kind)
        return
    if (key := (place.node.graph, edit.core.input[0], step.value)) not in draft.derived:
        draft.derived[key] = _rotated(edit.before, edit.core.input[0], step.value)
    edit.core.input[0] = draft.derived[key]


def _rotated(steps: Steps, name: str, group: int) -> str:
    product = steps.add("MatMul", steps.reshape(name, (-1, group)), steps.draft.constant(hadamard(group)))
    return steps.add("Reshape", product, steps.add("Shape", name), **literal_zeros(steps.draft))


def literal_zeros(draft: Draft) -> dict[str, int]:
    """Return a Reshape's attributes by which the length 0 of an empty batch does not mean "as in the input"."""
    return {"allowzero": 1} if draft.model.opset >= _ALLOW_ZERO_SINCE else {}

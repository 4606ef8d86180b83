"""Writes an int8 RELU as an ADD of zero with that activation fused, which XNNPACK takes and gives the same codes.

Fusing it into the layer before would save a pass over the tensor, but would drop that layer's own output, by which
its error is measured.
"""

from collections.abc import Iterator

import numpy as np

from quantizer.core.plan import Plan, Step
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.targets.litert import LiteRT
from quantizer.targets.tflite import versions, xnnpack
from tflite_schema.enums import Op
from tflite_schema.tables import Record

NAME = "clamp to add"


def find(plan: Plan) -> Iterator[Step]:
    assert isinstance(plan.target, LiteRT)
    for layer in plan.integer if plan.target.has_xnnpack else ():
        if layer.node.code in xnnpack.CLAMPS and plan.choices[layer].encoding.scheme == "int8":
            yield Step(NAME, layer)


def apply(draft: Draft, place: Place, step: Step) -> None:
    operator = draft.twin(place.operator)
    qparams = operator.outputs[0].quantization
    assert qparams is not None
    zero = draft.constant(place.graph, "zero", qparams.zero_point.astype(np.int8).reshape(()))
    zero.quantization = qparams
    operator.options = Record("AddOptions", fused_activation_function=xnnpack.CLAMPS[operator.code])
    operator.code, operator.inputs = Op.ADD, [operator.inputs[0], zero]
    operator.version = versions.integer_version(operator, 8)

"""Stores constants as plain float32, for a target that cannot decode them."""

from collections.abc import Iterator, Mapping

import numpy as np

from quantizer.core.layers import Layer
from quantizer.core.plan import Plan, Step
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from tflite_schema.enums import TensorType
from tflite_schema.graph import Tensor

NAME = "plain constants"


def find(plan: Plan) -> Iterator[Step]:
    if not plan.target.folds_constants:
        yield Step(NAME)


def apply(draft: Draft, places: Mapping[Layer, Place], step: Step) -> None:
    """Replace float16, sparse and hybrid constants wherever no other pass has replaced them."""
    constants = draft.constants
    stored: dict[Tensor, Tensor] = {}
    for layer, place in places.items():
        twin = draft.twin(place.operator)
        hybrid = [use.tensor for use in place.uses if layer.encoding.scheme == "hybrid"]
        for position, tensor in enumerate(place.operator.inputs):
            if tensor is None or tensor not in constants or twin.inputs[position] is not draft.twin(tensor):
                continue
            constant = constants[tensor]
            is_plain = not constant.steps and constant.root.sparsity is None
            is_kept = constant.root.data is None or constant.is_fake_quantized
            if (tensor in hybrid or (tensor.type == TensorType.FLOAT32 and not is_plain)) and not is_kept:
                if tensor not in stored:
                    values = Tensor.constant(constant.root.name, constant.values().astype(np.float32))
                    stored[tensor] = draft.succeed(draft.twin(tensor), values)
                twin.inputs[position] = stored[tensor]

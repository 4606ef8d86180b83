"""Gives a matrix a batch axis for its arithmetic with a constant one, such as a table of positions.

The GPU takes a computed matrix's rows for a batch and a constant's for a width, so that their rows do not meet.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from quantizer.core.layers import Layer
from quantizer.core.plan import Plan, Step
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.targets.gpu import Gpu
from quantizer.targets.tflite import gpu_faults
from tflite_schema.enums import Op
from tflite_schema.graph import Operator, Tensor

NAME = "batch axis"


def find(plan: Plan, layers: Iterable[Layer]) -> Iterator[Step]:
    for layer in layers if isinstance(plan.target, Gpu) else ():
        operator = layer.node
        if gpu_faults.meets_constant_rows(operator) and not any(
            -1 in (x.shape_signature or ()) for x in operator.inputs
        ):
            yield Step(NAME, layer)


def apply(draft: Draft, place: Place, step: Step) -> None:
    def batched(matrix: Tensor) -> Tensor:
        tensor = Tensor(draft.name("batch"), (1, *matrix.shape), matrix.type, quantization=matrix.quantization)
        return draft.twin(place.graph).add(tensor)

    def reshape(source: Tensor, result: Tensor) -> Operator:
        shape = draft.constant(place.graph, "shape", np.array(result.shape, np.int32))
        return Operator(Op.RESHAPE, [source, shape], [result])

    operator = draft.twin(place.operator)
    position = next(at for at, x in enumerate(place.operator.inputs) if x and not gpu_faults.is_stored(x))
    source, result = operator.inputs[position], operator.outputs[0]
    assert source is not None
    operator.inputs[position] = operand = batched(source)
    operator.outputs[0] = batched(result)
    draft.put_before(operator, reshape(source, operand))
    draft.put_after(operator, reshape(operator.outputs[0], result))

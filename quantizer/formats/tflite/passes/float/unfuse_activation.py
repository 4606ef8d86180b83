"""Making a fused activation an operator of its own, since the built-in blockwise kernel would drop it."""

from collections.abc import Iterator

from quantizer.core.plan import Plan, Step
from quantizer.formats.tflite.layers import Node
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.targets.tflite.weights import FUSED_ACTIVATIONS
from tflite_schema.graph import Operator

NAME = "unfuse activation"


def find(plan: Plan) -> Iterator[Step]:
    for layer, encoding in plan.changed():
        if encoding.granularity == "block" and layer.node.option("fused_activation_function"):
            yield Step(NAME, layer)


def apply(draft: Draft, node: Node, step: Step) -> None:
    operator = draft.twin(node.operator)
    code, result = FUSED_ACTIVATIONS[operator.option("fused_activation_function")], operator.outputs[0]
    assert code is not None and operator.options is not None
    operator.options = operator.options.replace(fused_activation_function=0)
    operator.outputs[0] = draft.like(node.graph, result, "linear")
    draft.put_after(operator, Operator(code, [operator.outputs[0]], [result]))

"""Makes a fused activation an operator of its own, where the kernel would drop it.

The built-in blockwise kernel does, and so does CMSIS-NN's integer TRANSPOSE_CONV.
"""

from collections.abc import Iterator

from quantizer.core.plan import Plan, Step
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.targets.micro import Micro
from quantizer.targets.tflite import cmsis, versions
from quantizer.targets.tflite.weights import FUSED_ACTIVATIONS
from tflite_schema.graph import Operator

NAME = "unfuse activation"


def find(plan: Plan) -> Iterator[Step]:
    for layer, encoding in plan.changed():
        if encoding.granularity == "block" and layer.node.option("fused_activation_function"):
            yield Step(NAME, layer)
    if isinstance(plan.target, Micro):
        for layer in plan.integer:
            operator, result = layer.node, plan.activations.get(layer.outputs[0])
            if result and cmsis.loses_activation(operator, result) and plan.target.runs_on_cpu(operator, result.bits):
                yield Step(NAME, layer, result.bits)


def apply(draft: Draft, place: Place, step: Step) -> None:
    operator = draft.twin(place.operator)
    code, result = FUSED_ACTIVATIONS[operator.option("fused_activation_function")], operator.outputs[0]
    assert code is not None and operator.options is not None
    operator.options = operator.options.replace(fused_activation_function=0)
    operator.outputs[0] = linear = draft.like(place.graph, result, "linear")
    clamp = Operator(code, [linear], [result])
    if width := step.value:
        linear.type, linear.quantization = result.type, result.quantization
        clamp.version = versions.integer_version(clamp, width)
    draft.put_after(operator, clamp)

"""Makes TFLite Micro refuse a file for LiteRT that it would load and then misread.

Its DEQUANTIZE and EMBEDDING_LOOKUP use the first scale for every channel, and its recurrent kernels take hybrid weights
for floats. It also sizes every tensor as it loads a model, and cannot size a string. LiteRT passes over a tensor that
no operator reads, so one unread string is a guard that costs about a hundred bytes and no time.
"""

from collections.abc import Iterator

from quantizer.core.encoding import Encoding
from quantizer.core.plan import Plan, Step
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.targets.litert import LiteRT
from quantizer.targets.micro import BESIDE_FLOAT, Micro
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Model, Tensor

NAME = "micro guard"
_MESSAGE = "not for TFLite Micro: use --target micro"
_CHECK_THEIR_TYPES = (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED)


def find(plan: Plan, model: Model) -> Iterator[Step]:
    layers = [(layer.node.code, encoding) for layer, encoding in plan.changed() if not encoding.is_full_integer]
    is_misread = any(encoding != BESIDE_FLOAT for _, encoding in layers)
    if type(plan.target) is LiteRT and is_misread and not any(_is_refused(*layer) for layer in layers):
        yield Step(NAME, value=True)
    elif isinstance(plan.target, Micro) and any(tensor.name == _MESSAGE for tensor in model.subgraphs[0].tensors):
        yield Step(NAME, value=False)


def _is_refused(code: int, encoding: Encoding) -> bool:
    """Return whether TFLite Micro stops at such a layer anyway."""
    return encoding.scheme == "float16" or (encoding.scheme == "hybrid" and code in _CHECK_THEIR_TYPES)


def apply(draft: Draft, places: object, step: Step) -> None:
    """Add the guard, or take it out of a file that is quantized again for TFLite Micro."""
    graph = draft.model.subgraphs[0]
    graph.tensors = [tensor for tensor in graph.tensors if tensor.name != _MESSAGE]
    if step.value:  # pruning spares an unread tensor only if it has a label
        graph.add(Tensor(_MESSAGE, (), TensorType.STRING)).label = _MESSAGE

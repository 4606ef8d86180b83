"""An upper estimate of the SRAM that Vela plans for a model on an Ethos-U55, when it optimizes for speed."""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from operator import or_

from quantizer.targets.tflite import arena, npu
from quantizer.targets.tflite.arena import Buffer
from quantizer.targets.tflite.operators import weight_facts
from tflite_schema.enums import Op
from tflite_schema.graph import Model, Operator, Subgraph, Tensor

_BRICK = 16  # the NPU stores channels in groups of this many
_MARGIN = 1.05  # Vela's allocator searches at random, and may pack less tightly
#: Encoding can make weights larger than their codes. Each channel also has a bias and a scale.
_WEIGHT_GROWTH, _CHANNEL_BYTES, _STREAM_BYTES = 1.15, 32, 256
#: Vela writes these as several operators. How many int32 copies of the input, and of the output, those may hold.
_WIDE_COPIES: dict[int, tuple[int, int]] = {
    Op.SOFTMAX: (4, 0),
    Op.SQUARED_DIFFERENCE: (0, 3),
    Op.MEAN: (0, 3),
    Op.SUM: (1, 2),
    Op.ARG_MAX: (1, 1),
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: (0, 2),
}
#: The same, in copies of the operator's largest activation.
_COPIES: dict[int, int] = {
    **dict.fromkeys((Op.PRELU, Op.LEAKY_RELU, Op.BATCH_MATMUL, Op.TRANSPOSE, Op.REDUCE_MAX, Op.REDUCE_MIN), 2),
    **dict.fromkeys((Op.RESIZE_BILINEAR, Op.RESIZE_NEAREST_NEIGHBOR, Op.MIRROR_PAD, Op.TILE), 1),
}
_BROADCASTING = (Op.ADD, Op.SUB, Op.MUL, Op.MAXIMUM, Op.MINIMUM)


def sram_bytes(model: Model) -> int:
    return arena.aligned(round(sum(arena.packed(_buffers(graph)) for graph in model.subgraphs) * _MARGIN))


def _buffers(graph: Subgraph) -> list[Buffer]:
    """Return the graph's buffers, each held for as long as any order could need, since Vela orders branches freely."""
    operators, ports = graph.operators, {*graph.inputs, *graph.outputs}
    earliest = _first_free_steps(operators, lambda o: (t.producer for t in o.inputs if t))
    from_the_end = _first_free_steps(operators[::-1], lambda o: (c for t in o.outputs for c in t.consumers))
    latest = {operator: len(operators) - 1 - steps for operator, steps in from_the_end.items()}
    buffers = []
    for tensor in (each for each in graph.tensors if each.data is None):
        users = [latest[operator] for operator in (tensor.producer, *tensor.consumers) if operator]
        last = len(operators) if tensor in graph.outputs or tensor.is_variable else max(users, default=0)
        size = arena.byte_count(tensor) if tensor in ports else _in_bricks(tensor)
        buffers.append(Buffer(arena.aligned(size), earliest[tensor.producer] if tensor.producer else 0, last))
    working, coming = [0] * len(operators), 0
    for operator in filter(npu.takes, reversed(operators)):
        own = _weight_buffer(operator)
        size = own + coming + _temporaries(operator)  # the next layer's weights are fetched while this one runs
        for step in range(earliest[operator], latest[operator] + 1):
            working[step] = max(working[step], size)
        coming = own or coming
    return buffers + [Buffer(arena.aligned(size), step, step) for step, size in enumerate(working)]


def _first_free_steps(
    operators: list[Operator], awaited: Callable[[Operator], Iterable[Operator | None]]
) -> dict[Operator, int]:
    """Return, for each operator, the first in the list that it does not have to wait for, directly or not."""
    done: dict[Operator | None, int] = {}  # a bit for itself, and for each that it waits for
    found = {}
    for step, operator in enumerate(operators):
        before = reduce(or_, (done.get(other, 0) for other in awaited(operator)), 0)
        done[operator], found[operator] = before | 1 << step, (~before & (before + 1)).bit_length() - 1
    return found


def _whole_bricks(channels: int) -> int:
    return -(-channels // _BRICK) * _BRICK


def _elements(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1]) * _whole_bricks(tensor.shape[-1]) if tensor.shape else 1


def _in_bricks(tensor: Tensor) -> int:
    return arena.byte_count(tensor) * _elements(tensor) // max(tensor.size, 1)


def _weight_buffer(operator: Operator) -> int:
    """Return the bytes of SRAM for weights, which are copied from flash, whole at most, unless each is read once."""
    facts, weights, result = weight_facts(operator.code), operator.input(1), operator.outputs[0]
    if operator.code == Op.MEAN:  # a depthwise convolution by ones
        return _CHANNEL_BYTES * _whole_bricks(result.size) + 2 * _STREAM_BYTES
    if not (facts and weights and weights.data is not None):
        return 0
    rows = result.shape[0] if operator.code == Op.UNIDIRECTIONAL_SEQUENCE_LSTM else result.size // result.shape[-1]
    if rows == 1 and not facts.kernel_axes:
        return 0
    channels = weights.shape[facts.channel_axis]
    size = sum(tensor.size for tensor in map(operator.input, facts.inputs) if tensor)
    return round(size * _WEIGHT_GROWTH) + _CHANNEL_BYTES * _whole_bricks(channels) + _STREAM_BYTES


def _temporaries(operator: Operator) -> int:
    source, result = operator.inputs[0], operator.outputs[0]
    assert source is not None
    of_input, of_output = _WIDE_COPIES.get(operator.code, (0, 0))
    sizes = [_in_bricks(tensor) for tensor in (*operator.inputs, result) if tensor and tensor.data is None]
    is_spread = operator.code in _BROADCASTING and all(t and t.shape != result.shape for t in operator.inputs)
    copies = _COPIES.get(operator.code, int(is_spread))
    return 4 * (of_input * _elements(source) + of_output * _elements(result)) + copies * max(sizes)

"""The arena that TFLite Micro needs, found by following its allocator step by step.

Records that last grow down from the arena's end. The rest serves three uses in turn: preparing each operator, planning
where the activations go, and the activations themselves. Sizes were measured on a 64-bit host with the reference
kernels; a 32-bit target's records are smaller.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import BITS, Model, Operator, Subgraph, Tensor

ALIGNMENT = 16
_MARGIN = 1.02  # the records' sizes move by a few bytes between releases
# What lasts.
_BASE, _SUBGRAPH, _TENSOR, _OPERATOR, _SCRATCH_HANDLE, _PORT_POINTER, _RESOURCE = 480, 32, 24, 64, 8, 8, 96
# What a kernel is handed for each tensor while it prepares, and the caller for each input and output.
_FULL_TENSOR, _QUANTIZATION, _ZERO_POINT = 64, 28, 4
# What planning takes. Room is always kept for one more operator's requests for scratch buffers.
_REQUEST, _SPARE_REQUESTS, _TENSOR_PLAN, _BUFFER_PLAN = 16, 12, 32, 40
#: Each operator's options and its kernel's own record, rounded up. The others keep nothing.
_KERNEL_BYTES: dict[int, int] = {
    Op[name]: size
    for size, names in {
        16: """ADD_N ARG_MAX ARG_MIN CAST CUMSUM LOGISTIC PACK RELU6 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SELECT_V2
            SHAPE SPLIT SPLIT_V TANH UNPACK""",
        32: """ABS ASSIGN_VARIABLE CALL_ONCE DEQUANTIZE EMBEDDING_LOOKUP EQUAL GATHER_ND GREATER GREATER_EQUAL
            HARD_SWISH IF L2_NORMALIZATION LESS LESS_EQUAL NOT_EQUAL PRELU QUANTIZE RELU RSQRT VAR_HANDLE WHILE""",
        40: "DEPTH_TO_SPACE DIV GATHER LEAKY_RELU MIRROR_PAD RESHAPE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SQUEEZE",
        56: "LOG_SOFTMAX MUL REDUCE_ALL REDUCE_MAX REDUCE_MIN MEAN SUM",
        72: "ADD AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D PAD PADV2 SUB SVDF",
        88: "BATCH_MATMUL CONCATENATION SOFTMAX",
        112: "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED SQUARED_DIFFERENCE",
        120: "STRIDED_SLICE TRANSPOSE_CONV",
        256: "CUSTOM ELU",
        704: "UNIDIRECTIONAL_SEQUENCE_LSTM",
    }.items()
    for name in names.split()
}
_TRANSPOSED_COPY = 48  # beside its values
_SOFTMAX_TABLES = 2080
_CONVOLUTIONS = (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.TRANSPOSE_CONV)
_REDUCTIONS = (Op.MEAN, Op.SUM, Op.REDUCE_MAX, Op.REDUCE_MIN, Op.REDUCE_ALL)
_CALLS: dict[int, tuple[str, ...]] = {
    Op.IF: ("then_subgraph_index", "else_subgraph_index"),
    Op.WHILE: ("cond_subgraph_index", "body_subgraph_index"),
    Op.CALL_ONCE: ("init_subgraph_index",),
}
DETECTION = "TFLite_Detection_PostProcess"


class Buffer(NamedTuple):
    """Bytes that are held from one step to another, both included."""

    size: int
    first: int
    last: int


def arena_bytes(model: Model) -> int:
    tensors, operators, main = list(model.tensors()), list(model.operators()), model.subgraphs[0]
    kept = _BASE + _SUBGRAPH * len(model.subgraphs) + _TENSOR * len(tensors)
    kept += sum(_OPERATOR + _KERNEL_BYTES.get(operator.code, 0) for operator in operators)
    kept += sum(_RESOURCE for operator in operators if operator.code == Op.VAR_HANDLE)
    peak = requests = 0
    for operator in operators:
        kept += sum(map(aligned, _tables(operator)))
        peak = max(peak, kept + _REQUEST * (requests + _SPARE_REQUESTS) + _while_preparing(operator))
        requests += len(_scratch(operator))
    kept += _SCRATCH_HANDLE * requests + sum(aligned(byte_count(t)) for t in _states(tensors, operators))
    held = _buffers(model)
    planning = _REQUEST * (requests + _SPARE_REQUESTS) + _TENSOR_PLAN * (len(tensors) + requests)
    peak = max(peak, kept + planning + _BUFFER_PLAN * len(held) + 2 * ALIGNMENT)
    kept += sum(aligned(_PORT_POINTER * len(ends)) + sum(map(_described, ends)) for ends in (main.inputs, main.outputs))
    return aligned(round(max(peak, kept + packed(held)) * _MARGIN))


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def byte_count(tensor: Tensor) -> int:
    return -(-max(tensor.size, 0) * BITS.get(tensor.type, 32) // 8)


def _described(tensor: Tensor) -> int:
    scales = len(tensor.quantization.scale) if tensor.quantization else 0
    return _FULL_TENSOR + (-(-(_QUANTIZATION + _ZERO_POINT * scales) // 8) * 8 if scales else 0)


def _while_preparing(operator: Operator) -> int:
    """Return the temporary bytes that preparing an operator takes.

    Some kernels ask for their tensors a second time, and nothing is freed until the operator is ready.
    """
    inputs = operator.inputs[:1] if operator.code == Op.BATCH_TO_SPACE_ND else operator.inputs
    once = sum(_described(tensor) for tensor in (*inputs, *operator.outputs) if tensor)
    if operator.code in _CONVOLUTIONS:
        return 2 * once - sum(_described(t) for t in operator.inputs[2 + (operator.code == Op.TRANSPOSE_CONV) :] if t)
    return 2 * once if operator.code in _REDUCTIONS else once


def _states(tensors: Iterable[Tensor], operators: Iterable[Operator]) -> list[Tensor]:
    assigned = {o.inputs[0]: value for o in operators if o.code == Op.ASSIGN_VARIABLE and (value := o.input(1))}
    # Each subgraph has a handle of its own on the same variable.
    named = {
        (handle and handle.producer and handle.producer.option("shared_name")) or handle: value
        for handle, value in assigned.items()
    }
    return [*(tensor for tensor in tensors if tensor.is_variable), *named.values()]


def _tables(operator: Operator) -> Iterator[int]:
    """Yield the sizes of what the kernel keeps beyond its record."""
    code, weights = operator.code, operator.input(1)
    if code in _CONVOLUTIONS and weights and weights.shape:
        yield from [4 * weights.shape[-1 if code == Op.DEPTHWISE_CONV_2D else 0]] * 2  # multipliers and shifts
    elif code == Op.FULLY_CONNECTED and weights and weights.quantization and len(weights.quantization.scale) > 1:
        yield from [4 * len(weights.quantization.scale)] * 2
    elif code == Op.SOFTMAX and any(tensor.type == TensorType.INT16 for tensor in operator.outputs):
        yield _SOFTMAX_TABLES
    elif code == Op.BATCH_MATMUL:
        for tensor, is_copied in zip(operator.inputs, (operator.option("adj_x"), not operator.option("adj_y"))):  # noqa: B905
            if tensor and is_copied:
                yield _TRANSPOSED_COPY + ALIGNMENT * (len(tensor.shape) > 3) + byte_count(tensor)


def _scratch(operator: Operator) -> list[int]:
    """Return the buffers that the kernel holds while it runs."""
    code, source, second = operator.code, operator.input(0), operator.input(1)
    if not (source and operator.outputs):
        return []
    result = operator.outputs[0]
    if code in _REDUCTIONS and second:
        sums = [4 * result.size] * (code in (Op.MEAN, Op.SUM) and result.type != TensorType.FLOAT32)
        return [*sums, 4 * len(source.shape), 4 * second.size]
    if code == Op.TRANSPOSE_CONV and result.type != TensorType.FLOAT32:
        return [4 * byte_count(result)]
    if code == Op.UNIDIRECTIONAL_SEQUENCE_LSTM and (cell := operator.input(19)):
        return [byte_count(cell)] * 4
    if code == Op.SVDF and second:
        features = 4 * source.size // max(source.shape[-1], 1) * second.shape[0]
        return [features] + [4 * result.size] * (result.type != TensorType.FLOAT32)
    if code == Op.MIRROR_PAD:
        return [4 * len(source.shape)] * 2
    if code == Op.ADD_N:
        return [8 * len(operator.inputs)]
    if operator.kind == DETECTION and second and operator.custom_options is not None:
        return _detection_scratch(operator.custom_options.tobytes(), second)
    return [second.size] if second and second.type == TensorType.INT4 else []


def _detection_scratch(options: bytes, scores: Tensor) -> list[int]:
    from flatbuffers import flexbuffers

    settings = flexbuffers.Loads(options)
    boxes, most = scores.shape[1], settings["max_detections"]
    lists = (1, 1, most, most, 1, most, max(settings["num_classes"], most), min(boxes, most))
    return [boxes, 16 * boxes, 4 * scores.size, *(4 * boxes * length for length in lists)]


def _buffers(model: Model) -> list[Buffer]:
    """Return the activations and then the scratch buffers, in the file's order, which settles ties in `packed`."""
    lives: dict[Tensor | Operator, list[int]] = {}
    clock = count()

    def mark(parts: Iterable[Tensor | Operator | None], time: int) -> None:
        for part in filter(None, parts):
            lives.setdefault(part, [time, time])[1] = time

    def walk(graph: Subgraph, callers: tuple[Subgraph, ...]) -> int:
        mark(graph.inputs, time := next(clock))
        for operator in graph.operators:
            mark([operator, *operator.outputs], time := next(clock))
            for called in (model.subgraphs[operator.option(name)] for name in _CALLS.get(operator.code, ())):
                time = time if called in callers else walk(called, (*callers, called))
            mark([operator, *operator.inputs, *operator.outputs], time)
        mark(graph.outputs, time)
        return time

    walk(model.subgraphs[0], (model.subgraphs[0],))
    # What never runs is given room all the same, as if it were held before the first step.
    sizes: list[tuple[Tensor | Operator, int]] = [
        (tensor, byte_count(tensor)) for tensor in model.tensors() if tensor.data is None and not tensor.is_variable
    ]
    sizes += [(operator, size) for operator in model.operators() for size in _scratch(operator)]
    return [Buffer(aligned(size), *lives.get(part, (-1, -1))) for part, size in sizes if size]


def packed(held: list[Buffer]) -> int:
    """Return the bytes that these buffers take together.

    Largest first, and of equals the later, each goes in the lowest gap that is free for its whole life.
    """
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    top = 0
    for size, first, last in sorted(held, key=lambda buffer: buffer.size)[::-1]:
        offset, life = 0, range(first, last + 1)
        for start, end in sorted({span for time in life for span in taken[time]}):
            if start - offset >= size:
                break
            offset = max(offset, end)
        for time in life:
            taken[time].append((offset, offset + size))
        top = max(top, offset + size)
    return top

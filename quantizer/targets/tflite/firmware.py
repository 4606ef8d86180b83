"""What a firmware has to provide: the operators to register, and an arena."""

from itertools import accumulate

from tflite_schema.enums import Op
from tflite_schema.graph import BITS, Model, Operator, Subgraph, Tensor

#: The custom operators that come with TFLite Micro, and the resolver's method for each.
CUSTOM_METHODS = {
    "CIRCULAR_BUFFER": "CircularBuffer",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
    "TFLM_DECODE": "Decode",
    "ethos-u": "EthosU",
    **{
        f"Signal{name}": name
        for name in """Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction
            FilterBankSquareRoot Framer Irfft OverlapAdd PCAN Rfft Stacker Window""".split()  # noqa: SIM905
    },
}
_METHODS: dict[int, str] = {
    Op.BATCH_MATMUL: "BatchMatMul",
    Op.CUMSUM: "CumSum",
    Op.PADV2: "PadV2",
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: "UnidirectionalSequenceLSTM",
}
_ALIGNMENT = 16
# The interpreter's own records, as measured on a 64-bit host. A 32-bit target needs less.
_BASE_BYTES, _TENSOR_BYTES, _OPERATOR_BYTES, _CHANNEL_BYTES = 896, 24, 192, 8
_PLANNING_BYTES = 64  # for each tensor during loading; activations reuse that space afterwards
_TABLE_BYTES = 2 * 1040  # int16 SOFTMAX
_PLANNED_EXACTLY = 2000  # tensors; the search below is quadratic


def notes(model: Model) -> list[str]:
    methods = sorted({_method(operator) for operator in model.operators()})
    return [
        f"TFLite Micro operators to register, in a MicroMutableOpResolver<{len(methods)}>: {', '.join(methods)}",
        f"TFLite Micro arena: about {arena_bytes(model):,} bytes with the reference kernels",
    ]


def _method(operator: Operator) -> str:
    if operator.code == Op.CUSTOM and operator.kind not in CUSTOM_METHODS:
        return f'AddCustom("{operator.kind}", ...)'
    name = CUSTOM_METHODS.get(operator.kind) or _METHODS.get(operator.code) or operator.kind.title().replace("_", "")
    return f"Add{name}()"


def arena_bytes(model: Model) -> int:
    """Activations packed as the runtime's greedy planner does, and the records that it never frees."""
    tensors, operators = list(model.tensors()), list(model.operators())
    kept = _BASE_BYTES + _TENSOR_BYTES * len(tensors) + sum(map(_operator_bytes, operators))
    kept += sum(_bytes(tensor) for tensor in tensors if tensor.is_variable)
    channels = max((len(t.quantization.scale) for t in tensors if t.quantization), default=0)
    loading = _PLANNING_BYTES * len(tensors) + _CHANNEL_BYTES * channels
    return -(-(kept + max(loading, sum(map(_packed, model.subgraphs)))) // 256) * 256


def _bytes(tensor: Tensor, bits: int = 0) -> int:
    return -(-max(tensor.size, 0) * (bits or BITS.get(tensor.type, 32)) // (8 * _ALIGNMENT)) * _ALIGNMENT


def _operator_bytes(operator: Operator) -> int:
    weights = operator.input(1)
    extra = 0
    if operator.code in (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.TRANSPOSE_CONV, Op.FULLY_CONNECTED) and weights:
        extra = _CHANNEL_BYTES * sum(weights.shape[-1:] if operator.code == Op.DEPTHWISE_CONV_2D else weights.shape[:1])
    elif operator.code == Op.SOFTMAX and operator.outputs and BITS.get(operator.outputs[0].type) == 16:
        extra = _TABLE_BYTES
    elif operator.code == Op.BATCH_MATMUL:
        extra = sum(_bytes(tensor) + 64 for tensor in operator.inputs if tensor)  # transposed copies
    elif operator.code == Op.READ_VARIABLE:
        extra = sum(map(_bytes, operator.outputs))
    elif operator.code == Op.UNIDIRECTIONAL_SEQUENCE_LSTM:
        extra = 4 * _OPERATOR_BYTES
    return _OPERATOR_BYTES + extra


def _scratch(operator: Operator) -> int:
    """What the kernel asks for while it runs."""
    if operator.code in (Op.TRANSPOSE_CONV, Op.MEAN, Op.SUM) and operator.outputs:
        return _bytes(operator.outputs[0], 96 if BITS.get(operator.outputs[0].type) == 16 else 32) + 64
    if operator.code == Op.UNIDIRECTIONAL_SEQUENCE_LSTM and (cell := operator.input(19)):
        return 4 * _bytes(cell)
    return sum(_bytes(tensor, 8) for tensor in operator.inputs if tensor and BITS.get(tensor.type) == 4)


def _packed(graph: Subgraph) -> int:
    lives = {tensor: [0, 0] for tensor in graph.inputs}
    for time, operator in enumerate(graph.operators, 1):
        for tensor in (*operator.inputs, *operator.outputs):
            if tensor is not None and tensor.data is None and not tensor.is_variable:
                lives.setdefault(tensor, [time, time])[1] = time
    for tensor in lives.keys() & graph.outputs:
        lives[tensor][1] = len(graph.operators)
    blocks = [(_bytes(tensor), first, last) for tensor, (first, last) in lives.items()]
    blocks += [(size, time, time) for time, operator in enumerate(graph.operators, 1) if (size := _scratch(operator))]
    return _greedy(blocks) if len(blocks) <= _PLANNED_EXACTLY else _fullest(blocks) * 5 // 4


def _greedy(blocks: list[tuple[int, int, int]]) -> int:
    """Largest first, each in the lowest gap that is free for its whole life."""
    placed: list[tuple[int, int, int, int]] = []
    for size, first, last in sorted(blocks, reverse=True):
        offset = 0
        for start, end, _, _ in sorted(other for other in placed if other[2] <= last and first <= other[3]):
            if start - offset >= size:
                break
            offset = max(offset, end)
        placed.append((offset, offset + size, first, last))
    return max((end for _, end, _, _ in placed), default=0)


def _fullest(blocks: list[tuple[int, int, int]]) -> int:
    events = sorted(event for size, first, last in blocks for event in ((first, size), (last + 1, -size)))
    return max(accumulate(change for _, change in events))

"""What the passes need to know about each operator. docs/operators.md is checked against this table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from quantizer.core.encoding import Granularity
from quantizer.core.layers import CustomOperator
from quantizer.core.target import Version
from quantizer.numerics.ranges import QParams
from quantizer.targets.tflite.numbering import LITERT
from tflite_schema.enums import Op
from tflite_schema.graph import Operator


@dataclass(frozen=True, slots=True)
class Weights:
    """Which inputs are weights, and what the operator's hybrid kernel takes."""

    inputs: tuple[int, ...]
    channel_axis: int = 0  # negative counts from the end
    kernel_axes: tuple[int, ...] = ()
    activation: int = 0  # the input that the weights multiply
    bias: int | None = None
    needs_bias: bool = False
    hybrid: tuple[Granularity, ...] = ()  # empty if there is no hybrid kernel
    hybrid_bits: tuple[int, ...] = (8,)
    block_bits: tuple[int, ...] = ()
    hybrid_since: Version = ()  # where the operator's version does not tell
    channel_since: Version = ()


#: How an integer kernel's output scale comes about.
#:
#: - `selects`: it copies some of its inputs' codes, so all share one scale and zero point, and only what it copies
#:   needs to fit;
#: - `shares`: all share one scale and zero point, which has to fit the inputs;
#: - `rescales`, `multiplies`: any, so long as it is not far finer than each input's, or than their product;
#: - `maps`: any; `fixed`: the one that the kernel assumes;
#: - `decides`: it has none, since the output is a position or a truth value.
ScaleRule = Literal["selects", "shares", "rescales", "multiplies", "maps", "fixed", "decides"]
#: The widths of the activations that a kernel takes.
FLOAT = 32


@dataclass(frozen=True, slots=True)
class Integer:
    """LiteRT's kernels for int8 and int16 activations."""

    rule: ScaleRule
    int8: int = 1  # the operator's version; 0 if there is no kernel
    int16: int = 0
    int8_since: Version = ()  # where the version does not tell: the oldest release on which it was seen to be right
    int16_since: Version = ()
    fixed: QParams | None = None  # for int8
    flat_beyond: tuple[float, float] = (-math.inf, math.inf)  # inputs past these give the same int8 output
    per_channel: bool = False  # whether its weights may have a scale for each channel
    packed: Mapping[int, int] = field(default_factory=dict)  # the version for weights of fewer than 8 bits, by bits

    def version(self, width: int) -> int:
        return self.int8 if width == 8 else self.int16

    def since(self, width: int) -> Version:
        return self.int8_since if width == 8 else self.int16_since


@dataclass(frozen=True, slots=True)
class Facts:
    integer: Integer | None = None
    micro: tuple[int, ...] | None = None  # the widths that TFLite Micro runs; None if it lacks the operator
    weights: Weights | None = None
    micro_stored: tuple[int, ...] = ()  # the inputs that TFLite Micro takes only as constants


_SCALES: tuple[Granularity, ...] = ("channel", "tensor")
_BLOCKS: tuple[Granularity, ...] = ("block", *_SCALES)
_LSTM = (*range(1, 12), 16)
_ALL, _NARROW, _FLOAT = (8, 16, FLOAT), (8, FLOAT), (FLOAT,)
_PROBABILITY, _UNIT = QParams(1 / 256, -128), QParams(1 / 128, 0)


def _recurrent(*inputs: int, since: Version = ()) -> Weights:
    return Weights(inputs, hybrid=("tensor",), hybrid_since=since)


OPERATORS: dict[int, Facts] = {
    Op.FULLY_CONNECTED: Facts(
        Integer("multiplies", 4, 7, int16_since=(2, 9), per_channel=True, packed={4: 10, 2: 14}),
        _ALL,
        Weights((1,), bias=2, hybrid=_BLOCKS, hybrid_bits=(8, 4, 2), block_bits=(4,)),
    ),
    Op.CONV_2D: Facts(
        Integer("multiplies", 3, 4, per_channel=True, packed={4: 7}),
        _ALL,
        Weights((1,), 0, (1, 2), bias=2, needs_bias=True, hybrid=_SCALES, hybrid_bits=(8, 4)),
    ),
    Op.DEPTHWISE_CONV_2D: Facts(
        Integer("multiplies", 3, 5, per_channel=True, packed={4: 7}),
        _ALL,
        Weights((1,), 3, (1, 2), bias=2, needs_bias=True, hybrid=_SCALES),
    ),
    Op.TRANSPOSE_CONV: Facts(
        Integer("multiplies", 2, 3, per_channel=True),
        _ALL,
        Weights((1,), 0, (1, 2), activation=2, bias=3, hybrid=_SCALES, hybrid_since=LITERT["1.1.0"]),
    ),
    Op.CONV_3D: Facts(weights=Weights((1,), 4, (0, 1, 2), bias=2)),
    Op.CONV_3D_TRANSPOSE: Facts(weights=Weights((1,), 3, (0, 1, 2), activation=2, bias=3)),
    Op.BATCH_MATMUL: Facts(
        Integer("multiplies", 2, 3), _ALL, Weights((1,), -1, hybrid=_SCALES, channel_since=LITERT["1.3.0"])
    ),
    Op.EMBEDDING_LOOKUP: Facts(
        Integer("shares"), _NARROW, Weights((1,), hybrid=_BLOCKS, hybrid_bits=(8, 4, 2), block_bits=(4, 2))
    ),
    Op.GATHER: Facts(Integer("shares", 2, 4), _NARROW, Weights((0,), activation=1)),
    Op.SVDF: Facts(Integer("maps", 3), _NARROW, _recurrent(1, 2)),
    Op.RNN: Facts(weights=_recurrent(1, 2)),
    Op.UNIDIRECTIONAL_SEQUENCE_RNN: Facts(weights=_recurrent(1, 2)),
    Op.BIDIRECTIONAL_SEQUENCE_RNN: Facts(weights=_recurrent(1, 2, 5, 6, 10, 11)),
    Op.LSTM: Facts(Integer("maps", int8_since=(2, 12)), None, _recurrent(*_LSTM)),
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: Facts(Integer("maps", int8_since=(2, 12)), _NARROW, _recurrent(*_LSTM)),
    Op.BIDIRECTIONAL_SEQUENCE_LSTM: Facts(weights=_recurrent(*_LSTM, *range(18, 29), 33, *range(40, 48), since=(2, 9))),
    # Arithmetic
    Op.ADD: Facts(Integer("rescales", 2, 3), _ALL),
    Op.SUB: Facts(Integer("rescales", 2, 5), _ALL),
    Op.MUL: Facts(Integer("multiplies", 3, 4), _ALL),
    Op.DIV: Facts(Integer("maps", 1, 1, LITERT["2.1.6"], LITERT["2.0.2"]), _NARROW),
    Op.SQUARE: Facts(Integer("multiplies", 3, 4), _ALL),  # written as a MUL
    Op.SQUARED_DIFFERENCE: Facts(Integer("multiplies", 2), _NARROW),
    Op.MAXIMUM: Facts(Integer("selects", 2, 4), _ALL),
    Op.MINIMUM: Facts(Integer("selects", 2, 4), _ALL),
    Op.ABS: Facts(Integer("rescales", 2, 3), _ALL),
    Op.EXP: Facts(Integer("maps", 2, 2), _FLOAT),
    Op.LOG: Facts(Integer("maps", 2, 2), _FLOAT),
    Op.SQRT: Facts(Integer("maps", 2, 2), _FLOAT),
    Op.RSQRT: Facts(Integer("maps", 2, 3), _ALL),
    Op.MEAN: Facts(Integer("rescales", 2, 3), _ALL),
    Op.SUM: Facts(Integer("rescales", 2, 2, (2, 13), LITERT["1.3.0"]), _ALL),
    Op.REDUCE_MAX: Facts(Integer("selects", 2, 3), _NARROW),
    Op.REDUCE_MIN: Facts(Integer("selects", 2, 3), _NARROW),
    # Activations
    Op.RELU: Facts(Integer("selects", 2, 3), _ALL),
    Op.RELU6: Facts(Integer("selects", 2, 3), _ALL),
    Op.RELU_N1_TO_1: Facts(Integer("selects")),
    Op.RELU_0_TO_1: Facts(Integer("selects")),
    Op.LEAKY_RELU: Facts(Integer("rescales", 1, 2), _ALL),
    Op.PRELU: Facts(Integer("rescales", 1), _NARROW),  # the int16 kernel loads, and is wrong
    Op.ELU: Facts(Integer("maps", flat_beyond=(-7, math.inf)), _NARROW),
    Op.GELU: Facts(Integer("maps", 2, 2, int16_since=LITERT["1.3.0"], flat_beyond=(-4, math.inf))),
    Op.HARD_SWISH: Facts(Integer("rescales", flat_beyond=(-3, math.inf)), _NARROW),
    Op.LOGISTIC: Facts(Integer("fixed", 2, 3, fixed=_PROBABILITY, flat_beyond=(-7, 7)), _ALL),
    Op.TANH: Facts(Integer("fixed", 2, 3, fixed=_UNIT, flat_beyond=(-3.5, 3.5)), _ALL),
    Op.SOFTMAX: Facts(Integer("fixed", 2, 3, fixed=_PROBABILITY), _ALL),
    Op.LOG_SOFTMAX: Facts(Integer("fixed", 2, fixed=QParams(1 / 16, 127)), _NARROW),
    Op.L2_NORMALIZATION: Facts(Integer("fixed", 2, fixed=_UNIT), _NARROW),
    # Pooling and resizing
    Op.MAX_POOL_2D: Facts(Integer("selects", 2, 3), _ALL),
    Op.AVERAGE_POOL_2D: Facts(Integer("shares", 2, 3), _ALL),
    Op.RESIZE_BILINEAR: Facts(Integer("shares", 2, 4), _NARROW, micro_stored=(1,)),
    Op.RESIZE_NEAREST_NEIGHBOR: Facts(Integer("selects", 2, 4), _ALL, micro_stored=(1,)),
    # Moving values
    Op.RESHAPE: Facts(Integer("selects", 1, 1), _ALL),
    Op.SQUEEZE: Facts(Integer("selects", 1, 1), _ALL),
    Op.EXPAND_DIMS: Facts(Integer("selects", 1, 1), _ALL, micro_stored=(1,)),
    Op.TRANSPOSE: Facts(Integer("selects", 2, 5), _ALL, micro_stored=(1,)),
    Op.REVERSE_V2: Facts(Integer("selects", 3, 1), _ALL),
    Op.CONCATENATION: Facts(Integer("selects", 2, 3), _ALL),
    Op.PACK: Facts(Integer("selects", 2, 3), _ALL),
    Op.UNPACK: Facts(Integer("shares", 2, 4), _ALL),
    Op.SPLIT: Facts(Integer("shares", 2, 4), _ALL, micro_stored=(0,)),
    Op.SPLIT_V: Facts(Integer("shares", 2, 2), _ALL, micro_stored=(2,)),
    Op.SLICE: Facts(Integer("selects", 2, 4), _ALL),
    Op.STRIDED_SLICE: Facts(Integer("selects", 2, 2), _ALL, micro_stored=(1, 2, 3)),
    Op.GATHER_ND: Facts(Integer("shares", 1, 3), _NARROW),
    Op.PAD: Facts(Integer("selects", 2, 3), _ALL, micro_stored=(1,)),
    Op.PADV2: Facts(Integer("selects", 2, 3), _ALL, micro_stored=(1,)),
    Op.MIRROR_PAD: Facts(Integer("selects", 2, 3), _NARROW),
    Op.TILE: Facts(Integer("selects", 3, 3, int16_since=LITERT["2.1.3"])),
    Op.BROADCAST_TO: Facts(Integer("selects", 3, 3), _ALL, micro_stored=(1,)),
    Op.SPACE_TO_DEPTH: Facts(Integer("selects", 2), _NARROW),
    Op.DEPTH_TO_SPACE: Facts(Integer("selects", 2), _NARROW),
    Op.SPACE_TO_BATCH_ND: Facts(Integer("selects", 2, 4), _NARROW),
    Op.BATCH_TO_SPACE_ND: Facts(Integer("selects", 2, 4), _NARROW),
    Op.SELECT: Facts(Integer("selects", 2, 2)),
    Op.SELECT_V2: Facts(Integer("selects", 1, 1), _ALL),
    Op.DYNAMIC_UPDATE_SLICE: Facts(Integer("selects", 1, 4), _ALL),
    Op.TOPK_V2: Facts(Integer("shares", 2, 3)),
    # Positions and truth values. The int16 comparisons load, and are wrong.
    Op.ARG_MAX: Facts(Integer("decides", 2), _NARROW),
    Op.ARG_MIN: Facts(Integer("decides", 2), _NARROW),
    Op.EQUAL: Facts(Integer("decides", 2), _NARROW),
    Op.NOT_EQUAL: Facts(Integer("decides", 2), _NARROW),
    Op.GREATER: Facts(Integer("decides", 2), _NARROW),
    Op.GREATER_EQUAL: Facts(Integer("decides", 2), _NARROW),
    Op.LESS: Facts(Integer("decides", 2), _NARROW),
    Op.LESS_EQUAL: Facts(Integer("decides", 2), _NARROW),
    # Left as they are, which TFLite Micro runs
    Op.FILL: Facts(micro=_FLOAT, micro_stored=(0,)),
    **{
        Op[name]: Facts(micro=_FLOAT)
        for name in """ADD_N ASSIGN_VARIABLE BROADCAST_ARGS CALL_ONCE CAST CEIL COS CUMSUM DEQUANTIZE FLOOR FLOOR_DIV
            FLOOR_MOD IF L2_POOL_2D LOGICAL_AND LOGICAL_NOT LOGICAL_OR NEG QUANTIZE READ_VARIABLE REDUCE_ALL ROUND
            SHAPE SIN VAR_HANDLE WHILE ZEROS_LIKE""".split()  # noqa: SIM905
    },
}
_NO_FACTS = Facts()


def facts_for(code: int) -> Facts:
    return OPERATORS.get(code, _NO_FACTS)


def weight_facts(code: int, declared: CustomOperator | None = None) -> Weights | None:
    if code == Op.CUSTOM and declared:
        return Weights(declared.weight_inputs, declared.channel_axis, hybrid=_SCALES if declared.hybrid else ())
    return facts_for(code).weights


def is_plain_lstm(operator: Operator) -> bool:
    """Tell whether an LSTM has all four gates, and no peephole, projection or layer normalization."""
    return operator.input(1) is not None and not any(map(operator.input, (9, 10, 11, 16, 20, 21, 22, 23)))

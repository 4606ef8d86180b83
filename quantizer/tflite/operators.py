"""What the passes need to know about each operator. docs/operators.md is checked against this table."""

from dataclasses import dataclass

from quantizer.plan import Granularity, Version
from tflite_schema.enums import Op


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
    hybrid_int4: bool = False
    hybrid_since: Version = ()  # where the operator's version does not tell
    channel_since: Version = ()


@dataclass(frozen=True, slots=True)
class Facts:
    weights: Weights | None = None


_SCALES: tuple[Granularity, ...] = ("channel", "tensor")
_BLOCKS: tuple[Granularity, ...] = ("block", *_SCALES)
_LSTM = (*range(1, 12), 16)


def _recurrent(*inputs: int) -> Weights:
    return Weights(inputs, hybrid=("tensor",))


OPERATORS: dict[int, Facts] = {
    Op.FULLY_CONNECTED: Facts(Weights((1,), bias=2, hybrid=_BLOCKS, hybrid_int4=True)),
    Op.CONV_2D: Facts(Weights((1,), 0, (1, 2), bias=2, needs_bias=True, hybrid=_SCALES, hybrid_int4=True)),
    Op.DEPTHWISE_CONV_2D: Facts(Weights((1,), 3, (1, 2), bias=2, needs_bias=True, hybrid=_SCALES)),
    Op.TRANSPOSE_CONV: Facts(Weights((1,), 0, (1, 2), activation=2, bias=3, hybrid=_SCALES, hybrid_since=(2, 17))),
    Op.CONV_3D: Facts(Weights((1,), 4, (0, 1, 2), bias=2)),
    Op.CONV_3D_TRANSPOSE: Facts(Weights((1,), 3, (0, 1, 2), activation=2, bias=3)),
    Op.BATCH_MATMUL: Facts(Weights((1,), -1, hybrid=_SCALES, channel_since=(2, 20))),
    Op.EMBEDDING_LOOKUP: Facts(Weights((1,), hybrid=_BLOCKS, hybrid_int4=True)),
    Op.GATHER: Facts(Weights((0,), activation=1)),
    Op.SVDF: Facts(_recurrent(1, 2)),
    Op.RNN: Facts(_recurrent(1, 2)),
    Op.UNIDIRECTIONAL_SEQUENCE_RNN: Facts(_recurrent(1, 2)),
    Op.BIDIRECTIONAL_SEQUENCE_RNN: Facts(_recurrent(1, 2, 5, 6, 10, 11)),
    Op.LSTM: Facts(_recurrent(*_LSTM)),
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: Facts(_recurrent(*_LSTM)),
    Op.BIDIRECTIONAL_SEQUENCE_LSTM: Facts(_recurrent(*_LSTM, *range(18, 29), 33, *range(40, 48))),
}


def weight_facts(code: int) -> Weights | None:
    facts = OPERATORS.get(code)
    return facts.weights if facts else None

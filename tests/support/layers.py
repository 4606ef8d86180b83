"""One small float model for each operator that has weights."""

import numpy as np

from support.builder import Builder
from tflite_schema.enums import Activation, Op, Padding

WIDTH, UNITS, STEPS, BATCH = 32, 24, 3, 2
_TANH = {"fused_activation_function": Activation.TANH}


def _uneven(b, shape, axis):
    """Channels of very different sizes, so that scales along a wrong axis show."""
    sizes = np.geomspace(0.2, 1, shape[axis]).reshape([-1 if i == axis % len(shape) else 1 for i in range(len(shape))])
    return b.constant((b.rng.standard_normal(shape) * sizes / 4).astype(np.float32))


def dense(b, **options):
    return b.dense(b.input((BATCH, 64)), _uneven(b, (64, 64), 0), **options)


def conv(b, groups=1, **options):
    return b.conv(b.input((BATCH, 6, 6, 16)), _uneven(b, (16, 3, 3, 16 // groups), 0), **options)


def depthwise(b, multiplier=1, **options):
    return b.depthwise(b.input((BATCH, 6, 6, 32)), _uneven(b, (1, 5, 5, 32 * multiplier), 3), **options)


def transpose_conv(b, bias=True, side=8, **options):
    shape = (BATCH, side, side, 16)
    inputs = [list(shape), _uneven(b, (16, 3, 3, 16), 0), b.input((BATCH, 4, 4, 16)), *[b.random((16,))] * bias]
    return b.op(Op.TRANSPOSE_CONV, inputs, shape, "TransposeConv", stride_w=2, stride_h=2, version=3, **options)


def dense_on_sequences(b):
    inputs = [b.input((BATCH, STEPS, 64)), _uneven(b, (33, 64), 0), b.random((33,))]
    return b.op(Op.FULLY_CONNECTED, inputs, (BATCH, STEPS, 33), "FullyConnected", keep_num_dims=True)


def conv_3d(b, transposed=False):
    x, weights = b.input((1, 4, 4, 4, 8)), _uneven(b, (2, 3, 3, 8, 8), 3 if transposed else 4)
    code, inputs = (Op.CONV_3D_TRANSPOSE, [list(x.shape), weights, x]) if transposed else (Op.CONV_3D, [x, weights])
    strides = {"stride_d": 1, "stride_w": 1, "stride_h": 1}
    return b.op(code, [*inputs, b.random((8,))], x.shape, "Conv3D", padding=Padding.SAME, **strides)


def batch_matmul(b, batch=(), adj_y=False, adj_x=False):
    x = b.input((2, 32, 5) if adj_x else (2, 5, 32))
    weights = _uneven(b, (*batch, 32, 32), -2 if adj_y else -1)
    return b.op(Op.BATCH_MATMUL, [x, weights], (2, 5, 32), "BatchMatMul", adj_y=adj_y, adj_x=adj_x)


def embedding(b, row=(64,)):
    return b.op(Op.EMBEDDING_LOOKUP, [b.input((6,), np.int32), _uneven(b, (40, *row), 0)], (6, *row))


def gather(b, table=(40, 64), ids=(2, 3), axis=0, batch_dims=0, dtype=np.int32):
    at = axis % len(table)
    shape = (*table[:at], *ids[batch_dims:], *table[at + 1 :])
    inputs = [_uneven(b, table, axis), b.input(ids, dtype)]
    return b.op(Op.GATHER, inputs, shape, "Gather", axis=axis, batch_dims=batch_dims)


def _state(b, width):
    return b.tensor((BATCH, width), is_variable=True)


def _rnn_cell(b):
    return [b.random((UNITS, WIDTH), 0.2), b.random((UNITS, UNITS), 0.2), b.random((UNITS,), 0.2), _state(b, UNITS)]


def rnn(b):
    inputs = [b.input((BATCH, WIDTH)), *_rnn_cell(b)]
    return b.op(Op.RNN, inputs, (BATCH, UNITS), "RNN", **_TANH)


def _sequence(width, time_major):
    return (STEPS, BATCH, width) if time_major else (BATCH, STEPS, width)


def sequence_rnn(b, time_major=False):
    inputs, shape = [b.input(_sequence(WIDTH, time_major)), *_rnn_cell(b)], _sequence(UNITS, time_major)
    return b.op(Op.UNIDIRECTIONAL_SEQUENCE_RNN, inputs, shape, "SequenceRNN", time_major=time_major, **_TANH)


def bidirectional_rnn(b, time_major=False):
    inputs = [b.input(_sequence(WIDTH, time_major)), *_rnn_cell(b), *_rnn_cell(b), None, None, None]
    options, shape = {"merge_outputs": True, "time_major": time_major, **_TANH}, _sequence(2 * UNITS, time_major)
    return b.op(Op.BIDIRECTIONAL_SEQUENCE_RNN, inputs, shape, "BidirectionalSequenceRNN", **options)


def svdf(b):
    inputs = [b.input((BATCH, WIDTH)), b.random((48, WIDTH)), b.random((48, 8)), b.random((24,)), _state(b, 48 * 8)]
    return b.op(Op.SVDF, inputs, (BATCH, 24), "SVDF", rank=2)


def _lstm_cell(b, extras):
    """Four gates' matrices and biases, and with `extras` peepholes and a projection."""
    shapes = [(UNITS, WIDTH)] * 4 + [(UNITS, UNITS)] * 4 + [(UNITS,) if extras else None] * 3 + [(UNITS,)] * 4
    shapes += [(UNITS, UNITS), (UNITS,)] if extras else [None, None]
    return [shape and b.random(shape, 0.2) for shape in shapes]


def lstm(b, sequence=False, extras=False, time_major=False):
    cell = [*_lstm_cell(b, extras), _state(b, UNITS), _state(b, UNITS), *[None] * 4]
    if not sequence:
        return b.op(Op.LSTM, [b.input((BATCH, WIDTH)), *cell], (BATCH, UNITS), "LSTM", **_TANH)
    inputs, shape = [b.input(_sequence(WIDTH, time_major)), *cell], _sequence(UNITS, time_major)
    options = {"time_major": time_major, **_TANH}
    return b.op(Op.UNIDIRECTIONAL_SEQUENCE_LSTM, inputs, shape, "UnidirectionalSequenceLSTM", **options)


def normalized_lstm_without_input_gate(b):
    cell = [None if position in (1, 5, 9, 12) else x for position, x in enumerate(_lstm_cell(b, True), 1)]
    norms = [None, *(b.random((UNITS,), 0.5) for _ in range(3))]
    inputs = [b.input((BATCH, WIDTH)), *cell, _state(b, UNITS), _state(b, UNITS), *norms]
    return b.op(Op.LSTM, inputs, (BATCH, UNITS), "LSTM", cell_clip=0.5, proj_clip=0.8, **_TANH)


def bidirectional_rnn_with_second_input(b):
    x = b.input(_sequence(WIDTH, False))
    extra = [b.op(Op.ABS, [x], x.shape), b.random((UNITS, WIDTH), 0.1), b.random((UNITS, WIDTH), 0.1)]
    inputs, options = [x, *_rnn_cell(b), *_rnn_cell(b), *extra], {"merge_outputs": True, **_TANH}
    shape = _sequence(2 * UNITS, False)
    return b.op(Op.BIDIRECTIONAL_SEQUENCE_RNN, inputs, shape, "BidirectionalSequenceRNN", **options)


def bidirectional_lstm_with_second_input(b):
    x = b.input(_sequence(WIDTH, True))
    inputs = [x, *_lstm_cell(b, False), *_lstm_cell(b, False), *(_state(b, UNITS) for _ in range(4))]
    inputs += [b.op(Op.ABS, [x], x.shape), *(b.random((UNITS, WIDTH), 0.1) for _ in range(8))]
    shape, options = _sequence(2 * UNITS, True), {"merge_outputs": True, **_TANH}
    return b.op(Op.BIDIRECTIONAL_SEQUENCE_LSTM, inputs, shape, "BidirectionalSequenceLSTM", **options)


def bidirectional_lstm(b, extras=False, time_major=True):
    inputs = [b.input(_sequence(WIDTH, time_major)), *_lstm_cell(b, extras), *_lstm_cell(b, extras)]
    inputs += [*(_state(b, UNITS) for _ in range(4)), *[None] * 9]
    # Batch-major, LiteRT writes outside its state if it merges the outputs.
    outputs = (
        [b.tensor(_sequence(2 * UNITS, True))] if time_major else [b.tensor(_sequence(UNITS, False)) for _ in "ab"]
    )
    options = {"merge_outputs": time_major, "time_major": time_major, **_TANH}
    return b.op(Op.BIDIRECTIONAL_SEQUENCE_LSTM, inputs, outputs, "BidirectionalSequenceLSTM", **options)[-1]


LAYERS = {
    "dense": dense,
    "dense without bias": lambda b: dense(b, bias=None),
    "dense with relu6": lambda b: dense(b, fused_activation_function=Activation.RELU6),
    "dense with odd rows": lambda b: b.dense(b.input((BATCH, 67)), _uneven(b, (33, 67), 0)),
    "dense with sequences": dense_on_sequences,
    "dense with computed bias": lambda b: dense(b, bias=b.op(Op.NEG, [b.random((64,))], (64,))),
    "conv": conv,
    "conv with computed bias": lambda b: conv(b, bias=b.op(Op.NEG, [b.random((16,))], (16,))),
    "conv with stride and relu": lambda b: conv(b, stride=2, fused_activation_function=Activation.RELU),
    "conv with odd rows": lambda b: b.conv(b.input((1, 6, 6, 15)), _uneven(b, (15, 3, 3, 15), 0)),
    "dilated conv": lambda b: conv(b, dilation_w_factor=2, dilation_h_factor=2),
    "grouped conv": lambda b: conv(b, groups=2),
    "depthwise": depthwise,
    "depthwise with multiplier": lambda b: depthwise(b, 2),
    "depthwise with dilation": lambda b: depthwise(b, dilation_w_factor=2, dilation_h_factor=2),
    "transpose conv": transpose_conv,
    "transpose conv with relu, unpadded": lambda b: transpose_conv(
        b, side=9, padding=Padding.VALID, fused_activation_function=Activation.RELU
    ),
    "transpose conv without bias": lambda b: transpose_conv(b, False),
    "conv 3d": conv_3d,
    "conv 3d transpose": lambda b: conv_3d(b, True),
    "batch matmul": batch_matmul,
    "batch matmul adj_x": lambda b: batch_matmul(b, adj_x=True),
    "batch matmul adj_y": lambda b: batch_matmul(b, adj_y=True),
    "batch matmul with batches": lambda b: batch_matmul(b, (2,)),
    "batch matmul with batches and adj_y": lambda b: batch_matmul(b, (2,), adj_y=True),
    "embedding": embedding,
    "embedding with odd rows": lambda b: embedding(b, (63,)),
    "embedding of matrices": lambda b: embedding(b, (4, 16)),
    "gather": gather,
    "gather with odd rows": lambda b: gather(b, (40, 63)),
    "gather one row by int64": lambda b: gather(b, ids=(), dtype=np.int64),
    "gather along the middle axis": lambda b: gather(b, (4, 20, 32), axis=-2),
    "gather with batch dims": lambda b: gather(b, (2, 20, 64), axis=1, batch_dims=1),
    "rnn": rnn,
    "sequence rnn": sequence_rnn,
    "bidirectional rnn": bidirectional_rnn,
    "sequence rnn with time first": lambda b: sequence_rnn(b, True),
    "bidirectional rnn with time first": lambda b: bidirectional_rnn(b, True),
    "sequence lstm with time first": lambda b: lstm(b, sequence=True, time_major=True),
    "bidirectional lstm with batch first": lambda b: bidirectional_lstm(b, time_major=False),
    "bidirectional rnn with a second input": bidirectional_rnn_with_second_input,
    "bidirectional lstm with a second input": bidirectional_lstm_with_second_input,
    "lstm with layer norm and no input gate": normalized_lstm_without_input_gate,
    "svdf": svdf,
    "lstm": lstm,
    "lstm with peepholes and projection": lambda b: lstm(b, extras=True),
    "sequence lstm": lambda b: lstm(b, sequence=True),
    "sequence lstm with peepholes and projection": lambda b: lstm(b, sequence=True, extras=True),
    "bidirectional lstm": bidirectional_lstm,
    "bidirectional lstm with peepholes and projection": lambda b: bidirectional_lstm(b, extras=True),
}


def layer_model(name):
    b = Builder()
    return b.build(LAYERS[name](b))

"""Recurrent operators. Each runs three times, so that its state counts."""

from itertools import count, product

import numpy as np
import pytest

from support.builder import quantization
from support.kernel_cases import BOTH
from support.kernels import F32, Case, coded, constant, normal, variable, weights
from tflite_schema.enums import Activation, Op

BATCH, TIME, FEATURES, UNITS = 2, 5, 12, 8
#: Float, hybrid with symmetric inputs, and hybrid with asymmetric inputs.
ARITHMETIC = pytest.mark.parametrize("asymmetric", [None, False, True])
LSTM_PARTS = ["", "cifg", "peephole", "projection", "norm", "cifg peephole projection norm"]


class Parameters:
    def __init__(self, asymmetric):
        self.seeds, self.is_hybrid = count(), asymmetric is not None
        self.options = {"asymmetric_quantize_inputs": bool(asymmetric)}

    def real(self, *shape):
        return normal(*shape, seed=next(self.seeds)) / 3

    def bias(self, size):
        return constant(self.real(size))

    def matrix(self, *shape):
        return (weights if self.is_hybrid else constant)(self.real(*shape))

    def gates(self, parts, make, *shape):
        return [None if gate == 0 and "cifg" in parts else make(*shape) for gate in range(4)]

    def cell(self, parts):
        """An LSTM's inputs 1 to 17."""
        peepholes = self.gates(parts, self.matrix, UNITS)[:3] if "peephole" in parts else [None] * 3
        projection = [self.matrix(UNITS, UNITS), self.bias(UNITS)] if "projection" in parts else [None] * 2
        matrices = self.gates(parts, self.matrix, UNITS, FEATURES) + self.gates(parts, self.matrix, UNITS, UNITS)
        return matrices + peepholes + self.gates(parts, self.bias, UNITS) + projection

    def lstm(self, parts):
        norms = self.gates(parts, self.bias, UNITS) if "norm" in parts else [None] * 4
        return [*self.cell(parts), state(), state(), *norms]


def state():
    return variable(BATCH, UNITS)


def sequence(time_major, seed=0):
    return normal(*(TIME, BATCH)[:: 1 if time_major else -1], FEATURES, seed=seed)


@ARITHMETIC
@pytest.mark.parametrize("activation", [Activation.TANH, Activation.RELU, Activation.NONE])
def test_rnn(asymmetric, activation):
    p = Parameters(asymmetric)
    cell = [p.matrix(UNITS, FEATURES), p.matrix(UNITS, UNITS), p.bias(UNITS), state()]
    options = {"fused_activation_function": activation, **p.options}
    Case(Op.RNN, [normal(BATCH, FEATURES), *cell], "RNN", **options).check(runs=3)
    for major in BOTH:
        Case(
            Op.UNIDIRECTIONAL_SEQUENCE_RNN, [sequence(major), *cell], "SequenceRNN", time_major=major, **options
        ).check(runs=3)


@ARITHMETIC
@pytest.mark.parametrize(("major", "merge", "aux"), list(product(BOTH, BOTH, ("none", "weighted", "bare"))))
def test_both_directions(asymmetric, major, merge, aux):
    p = Parameters(asymmetric)
    options = {"time_major": major, "merge_outputs": merge, "fused_activation_function": Activation.TANH, **p.options}
    outputs, second = [F32] * (2 - merge), None if aux == "none" else sequence(major, 1)

    def aux_weights(number):
        return [p.matrix(UNITS, FEATURES) if aux == "weighted" else None for _ in range(number)]

    cells = [x for _ in BOTH for x in (p.matrix(UNITS, FEATURES), p.matrix(UNITS, UNITS), p.bias(UNITS), state())]
    inputs = [sequence(major), *cells, second, *aux_weights(2)]
    if not (major and merge and asymmetric is False):  # which crashes the runtime
        Case(Op.BIDIRECTIONAL_SEQUENCE_RNN, inputs, "BidirectionalSequenceRNN", outputs, **options).check(runs=3)
    if merge and not major:
        return  # past the first item of a batch, the runtime's LSTM writes outside its state
    inputs = [sequence(major), *p.cell("peephole"), *p.cell("projection"), *[state()] * 4, second, *aux_weights(8)]
    Case(Op.BIDIRECTIONAL_SEQUENCE_LSTM, inputs, "BidirectionalSequenceLSTM", outputs, **options).check(runs=3)


@ARITHMETIC
@pytest.mark.parametrize("parts", LSTM_PARTS)
@pytest.mark.parametrize(("activation", "clip"), [(Activation.TANH, 0.0), (Activation.RELU, 0.4)])
def test_lstm(asymmetric, parts, activation, clip):
    p = Parameters(asymmetric)
    options = {"fused_activation_function": activation, "cell_clip": clip, "proj_clip": clip / 2, **p.options}
    Case(Op.LSTM, [normal(BATCH, FEATURES), *p.lstm(parts)], "LSTM", **options).check(runs=3)
    for major in BOTH:
        inputs = [sequence(major), *p.lstm(parts)]
        Case(Op.UNIDIRECTIONAL_SEQUENCE_LSTM, inputs, "UnidirectionalSequenceLSTM", time_major=major, **options).check(
            runs=3
        )


@pytest.mark.parametrize("parts", LSTM_PARTS)
@pytest.mark.parametrize("code", [Op.LSTM, Op.UNIDIRECTIONAL_SEQUENCE_LSTM])
def test_integer_lstm(parts, code):
    real = [None, *Parameters(None).lstm(parts)]
    x = coded(normal(BATCH, FEATURES) if code == Op.LSTM else sequence(False), np.int8)
    hidden, inner = quantization(2 / 255, -3), quantization(2 / 255, -3 if "projection" not in parts else 9)
    inputs = [x] + [None] * 23
    for position in (*range(1, 12), 16, *range(20, 24)):
        bits = 8 if position < 9 or position == 16 else 16
        inputs[position] = real[position] and weights(real[position].array, bits=bits)

    def bias(position, scale):
        return constant(np.rint(real[position].array / scale).astype(np.int32), quantization(scale))

    for gate in range("cifg" in parts, 4):
        scale = (
            inputs[20 + gate].qparams.scale / 1024
            if "norm" in parts
            else x.qparams.scale * inputs[1 + gate].qparams.scale
        )
        inputs[12 + gate] = bias(12 + gate, scale)
    if "projection" in parts:
        inputs[17] = bias(17, inner.scale * inputs[16].qparams.scale)
    inputs[18] = variable(BATCH, UNITS, dtype=np.int8, qparams=hidden)
    inputs[19] = variable(BATCH, UNITS, dtype=np.int16, qparams=quantization(2**-11))
    intermediates = [(np.int16, quantization(3e-4))] * 4 + [(np.int8, inner)]
    table = "LSTM" if code == Op.LSTM else "UnidirectionalSequenceLSTM"
    options = {"fused_activation_function": Activation.TANH, "cell_clip": 1.5}
    Case(code, inputs, table, [(np.int8, hidden)], intermediates, **options).check(runs=3)


@ARITHMETIC
@pytest.mark.parametrize(("rank", "activation"), [(1, Activation.RELU), (2, Activation.NONE)])
def test_svdf(asymmetric, rank, activation):
    p = Parameters(asymmetric)
    inputs = [normal(BATCH, FEATURES), p.matrix(UNITS, FEATURES), p.matrix(UNITS, 4), p.bias(UNITS // rank)]
    options = {"rank": rank, "fused_activation_function": activation, **p.options}
    Case(Op.SVDF, [*inputs, variable(BATCH, UNITS * 4)], "SVDF", **options).check(runs=6)


def test_integer_svdf():
    p = Parameters(None)
    by_age, memory = weights(p.real(UNITS, 4) / 4, bits=16), quantization(2**-9)
    scale = by_age.qparams.scale * memory.scale
    bias = constant(np.rint(p.real(UNITS // 2) / scale).astype(np.int32), quantization(scale))
    inputs = [coded(normal(BATCH, FEATURES), np.int8), weights(p.real(UNITS, FEATURES)), by_age, bias]
    inputs.append(variable(BATCH, UNITS * 4, dtype=np.int16, qparams=memory))
    output = (np.int8, quantization(0.01, 5))
    Case(Op.SVDF, inputs, "SVDF", [output], rank=2, fused_activation_function=Activation.RELU).check(runs=6)

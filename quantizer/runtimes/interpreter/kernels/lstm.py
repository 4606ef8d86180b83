"""LSTM, for one step, a sequence or both directions. The gates are in the order input, forget, cell, output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.fake_quant import round_half_away
from quantizer.runtimes.interpreter.coding import decode, encode, is_quantized, qparams
from quantizer.runtimes.interpreter.hybrid import InputRounding, exact
from quantizer.runtimes.interpreter.kernels.dense import project
from quantizer.runtimes.interpreter.kernels.elementwise import logistic
from quantizer.runtimes.interpreter.kernels.recurrent import ACTIVATIONS, both_ways, by_time
from quantizer.runtimes.interpreter.machine import Machine
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import Op
from tflite_schema.graph import Operator

INPUT, FORGET, CELL, OUTPUT = range(4)
_BASIC = 1  # a kernel_type


@dataclass(frozen=True, slots=True)
class Cell:
    """One direction's inputs, as arrays or as tensors. Any but the last three gates' weights may be None."""

    weights: Sequence[Any]
    recurrent: Sequence[Any]
    peepholes: Sequence[Any]
    biases: Sequence[Any]
    projection: Any
    projection_bias: Any
    norms: Sequence[Any]

    @classmethod
    def of(cls, inputs: Sequence[Any], norms: Sequence[Any] = ()) -> "Cell":
        peepholes = (inputs[8], inputs[9], None, inputs[10])
        return cls(inputs[:4], inputs[4:8], peepholes, inputs[11:15], inputs[15], inputs[16], norms or [None] * 4)


def _clipped(x: Array, limit: float) -> Array:
    return x.clip(-limit, limit) if limit > 0 else x


def _float_steps(
    cell: Cell, sources: Sequence[tuple[Array, Sequence[Any]]], hidden: Array, memory: Array, operator: Operator,
    rounding: InputRounding, keep: Callable[[Array, Array], None],
) -> Array:  # fmt: skip
    """`sources` are sequences, each with its weights for the four gates."""
    activate = ACTIVATIONS[operator.option("fused_activation_function")]
    driven: list[Any] = [
        None if cell.weights[gate] is None else sum(project(x, weights[gate], rounding) for x, weights in sources)
        for gate in range(4)
    ]
    steps, batch, _ = driven[OUTPUT].shape
    hidden, memory = hidden.reshape(batch, -1), memory.reshape(batch, -1)

    def total(gate: int, now: int, rounded: Array) -> Array:
        recurrent = cell.recurrent[gate]
        value: Array = driven[gate][now] + (hidden * recurrent if recurrent.ndim == 1 else rounded @ recurrent.T)
        if cell.peepholes[gate] is not None:
            value += cell.peepholes[gate] * memory
        if cell.norms[gate] is not None:
            value -= value.mean(1, keepdims=True)
            value *= cell.norms[gate] / np.sqrt(value.var(1, keepdims=True) + 1e-8)
        value += cell.biases[gate]
        return value

    outputs = np.empty((steps, *hidden.shape), np.float32)
    for now in range(steps):
        rounded = rounding(hidden)
        forget = logistic(total(FORGET, now, rounded))
        admit = 1 - forget if cell.weights[INPUT] is None else logistic(total(INPUT, now, rounded))
        memory = _clipped(forget * memory + admit * activate(total(CELL, now, rounded)), operator.option("cell_clip"))
        hidden = logistic(total(OUTPUT, now, rounded)) * activate(memory)
        if cell.projection is not None:
            bias = 0 if cell.projection_bias is None else cell.projection_bias
            hidden = _clipped(project(hidden, cell.projection, rounding) + bias, operator.option("proj_clip"))
        outputs[now] = hidden
        keep(hidden, memory)
    return outputs


def _int16(values: Array, scale: float) -> Array:
    """Real values, rounded and saturated as an int16 of that scale would hold them."""
    return np.asarray(round_half_away(values / scale).clip(-32768, 32767) * scale)


def _integer_layer_norm(value: Array, scale: float, weights: Array, bias: Array, weight_scale: float) -> Array:
    """The runtime's mean and variance are integers, coarse enough to show in the output."""
    codes = np.rint(value.astype(np.float64) / scale)
    count = codes.shape[1]
    mean = np.trunc(codes.sum(1, keepdims=True) * 1024 / count)
    variance = np.trunc(((codes * codes).sum(1, keepdims=True) * (2**20 // count) - mean * mean) / 2**20)
    variance[variance < 1] = max(1, int(10000 * weight_scale))
    normal = round_half_away((1024 * codes - mean) / np.sqrt(variance))
    return _int16(round_half_away((normal * weights / weight_scale + bias) / 1024) * weight_scale, 2**-12)


def _integer_steps(
    cell: Cell, x: Array, hidden: Array, memory: Array, operator: Operator, keep: Callable[[Array, Array], None]
) -> Array:
    """Gates are summed in int16, with 12 fractional bits unless layer norm gives them scales, and come out with 15."""
    tensors: Sequence[Any] = operator.inputs
    stored = Cell.of(tensors[1:18], tensors[20:])
    scales = [2**-12 if cell.norms[gate] is None else qparams(operator.intermediates[gate])[0] for gate in range(4)]
    step, zero = qparams(operator.intermediates[4])
    zero = zero if cell.projection is None else -zero  # the runtime flips this sign, which matters if codes saturate
    memory_scale = qparams(tensors[19])[0]
    hidden, memory = hidden.reshape(x.shape[1], -1), memory.reshape(x.shape[1], -1)

    def opened(gate: int, now: Array) -> Array:
        scale, norm = scales[gate], cell.norms[gate]
        bias = cell.biases[gate] * (qparams(tensors[0])[0] * qparams(stored.weights[gate])[0]) if norm is None else 0
        value = _int16(now @ cell.weights[gate].T + bias, scale)
        value = _int16(value + hidden @ cell.recurrent[gate].T, scale)
        if cell.peepholes[gate] is not None:
            value = _int16(value + cell.peepholes[gate] * memory, scale)
        if norm is not None:
            value = _integer_layer_norm(value, scale, norm, cell.biases[gate], qparams(stored.norms[gate])[0])
        return _int16(np.tanh(value) if gate == CELL else logistic(value), 2**-15)

    outputs = []
    for now in x:
        forget = opened(FORGET, now)
        admit = 1 - 2**-15 - forget if cell.weights[INPUT] is None else opened(INPUT, now)
        memory = _int16(_int16(forget * memory, memory_scale) + admit * opened(CELL, now), memory_scale)
        memory = _clipped(memory, operator.option("cell_clip"))
        codes = (round_half_away(opened(OUTPUT, now) * np.tanh(memory) / step) + zero).clip(-128, 127)
        if cell.projection is not None:
            bias = 0 if cell.projection_bias is None else cell.projection_bias * (step * qparams(stored.projection)[0])
            projected = project((codes - zero) * step, cell.projection, exact) + bias
            codes = encode(projected, tensors[18])
            if (limit := operator.option("proj_clip")) > 0:  # applied to the codes, zero point and all
                codes = _clipped(codes, min(int(limit / qparams(operator.outputs[0])[0]), 127))
        outputs.append(codes.astype(np.int8))  # nothing rescales them, between the state and the output
        hidden = decode(outputs[-1], tensors[18])
        keep(hidden, memory)
    return np.stack(outputs)


def _is_integer(operator: Operator) -> bool:
    return (x := operator.input(0)) is not None and is_quantized(x)


def _is_full(operator: Operator) -> bool:
    """An integer LSTM with twelve intermediates has 8-bit gates, which no converter writes."""
    return operator.option("kernel_type") != _BASIC and not (_is_integer(operator) and len(operator.intermediates) != 5)


@kernel(Op.LSTM, Op.UNIDIRECTIONAL_SEQUENCE_LSTM, when=_is_full)
def lstm(
    *inputs: Any, time_major: bool = True, on_the_fly: InputRounding, operator: Operator, machine: Machine
) -> Array:
    x = by_time(inputs[0], time_major) if inputs[0].ndim == 3 else inputs[0][None]
    cell, keep = Cell.of(inputs[1:18], inputs[20:]), partial(machine.update, operator, 18)
    if _is_integer(operator):
        y = _integer_steps(cell, x, inputs[18], inputs[19], operator, keep)
    else:
        y = _float_steps(cell, [(x, cell.weights)], inputs[18], inputs[19], operator, on_the_fly, keep)
    return by_time(y, time_major) if inputs[0].ndim == 3 else y[0]


@kernel(Op.BIDIRECTIONAL_SEQUENCE_LSTM)
def bidirectional_lstm(
    *inputs: Any, time_major: bool, merge_outputs: bool, on_the_fly: InputRounding, operator: Operator, machine: Machine
) -> Array | list[Array]:
    def direction(way: int, x: Array, aux: Array | None) -> Array:
        cell, state = Cell.of(inputs[1 + 17 * way : 18 + 17 * way]), 35 + 2 * way
        sources = [(x, cell.weights)] + ([] if aux is None else [(aux, inputs[40 + 4 * way : 44 + 4 * way])])
        keep = partial(machine.update, operator, state)
        return _float_steps(cell, sources, inputs[state], inputs[state + 1], operator, on_the_fly, keep)

    return both_ways(inputs[0], inputs[39], inputs[41] is not None, time_major, merge_outputs, direction)

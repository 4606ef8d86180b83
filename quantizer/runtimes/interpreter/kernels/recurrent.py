"""RNN and SVDF, and what all recurrent operators share. Their state is in inputs that are variable tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from quantizer.numerics import Array
from quantizer.runtimes.interpreter.coding import decode, encode, qparams
from quantizer.runtimes.interpreter.hybrid import InputRounding, is_hybrid, rounding_of
from quantizer.runtimes.interpreter.kernels.dense import project
from quantizer.runtimes.interpreter.machine import Machine
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import Activation, Op
from tflite_schema.graph import Operator

ACTIVATIONS: dict[int, Callable[[Array], Array]] = {
    Activation.NONE: lambda x: x,
    Activation.RELU: lambda x: x.clip(0, np.inf),
    Activation.RELU_N1_TO_1: lambda x: x.clip(-1, 1),
    Activation.RELU6: lambda x: x.clip(0, 6),
    Activation.TANH: np.tanh,
    Activation.SIGN_BIT: lambda x: np.signbit(x).astype(x.dtype),
}


def by_time(x: Array, time_major: bool) -> Array:
    """To (time, batch, features), and back."""
    return x if time_major else x.swapaxes(0, 1)


def both_ways(
    x: Array, aux: Array | None, has_aux_weights: bool, time_major: bool, merge: bool,
    direction: Callable[[int, Array, Array | None], Array],
) -> Array | list[Array]:  # fmt: skip
    """`direction` runs the forward (0) or backward (1) cell over an input and an auxiliary one, in the order given.

    An auxiliary input that has no weights is the layer below's backward output, and feeds the backward cell.
    """
    x, aux = by_time(x, time_major), None if aux is None else by_time(aux, time_major)
    forward = direction(0, x, aux if has_aux_weights else None)
    if aux is None or has_aux_weights:
        backward = direction(1, x[::-1], None if aux is None else aux[::-1])
    else:
        backward = direction(1, aux[::-1], None)
    outputs = [by_time(forward, time_major), by_time(backward[::-1], time_major)]
    return np.concatenate(outputs, -1) if merge else outputs


def _rnn(driven: Array, recurrent: Array, state: Array, operator: Operator, keep: Callable[[Array], None]) -> Array:
    """`driven` is what the input and the bias add at each time."""
    activate, rounding = ACTIVATIONS[operator.option("fused_activation_function")], rounding_of(operator)
    for now in driven:
        now[:] = state = activate(now + project(state.reshape(now.shape), recurrent, rounding))
        keep(state)
    return driven


@kernel(Op.RNN, Op.UNIDIRECTIONAL_SEQUENCE_RNN)
def rnn(
    x: Array, weights: Array, recurrent: Array, bias: Array, state: Array, *, time_major: bool,
    on_the_fly: InputRounding, operator: Operator, machine: Machine,
) -> Array:  # fmt: skip
    is_sequence = operator.code != Op.RNN
    driven = project(by_time(x, time_major) if is_sequence else x[None], weights, on_the_fly) + bias
    y = _rnn(driven, recurrent, state, operator, partial(machine.update, operator, 4))
    return by_time(y, time_major) if is_sequence else y[0]


@kernel(Op.BIDIRECTIONAL_SEQUENCE_RNN)
def bidirectional_rnn(
    *inputs: Any, time_major: bool, merge_outputs: bool, on_the_fly: InputRounding, operator: Operator, machine: Machine
) -> Array | list[Array]:
    """It copies two faults of the runtime, so that a report shows them. The hybrid time-major kernel runs the whole
    sequence once for each of its steps. The batch-major kernels ignore an auxiliary input that has no weights."""

    def direction(way: int, x: Array, aux: Array | None) -> Array:
        weights, recurrent, bias, state = inputs[1 + 4 * way : 5 + 4 * way]
        driven = project(x, weights, on_the_fly) + bias
        if aux is not None:
            driven += project(aux, inputs[10 + way], on_the_fly)
        keep = partial(machine.update, operator, 4 + 4 * way)
        for _ in range(len(x) - 1 if time_major and is_hybrid(operator) else 0):
            state = _rnn(driven.copy(), recurrent, state, operator, keep)[-1]
        return _rnn(driven, recurrent, state, operator, keep)

    has_weights = inputs[10] is not None
    aux = inputs[9] if has_weights or time_major else None
    return both_ways(inputs[0], aux, has_weights, time_major, merge_outputs, direction)


@kernel(Op.SVDF)
def svdf(
    x: Array, feature_weights: Array, time_weights: Array, bias: Array | None, state: Array, *, rank: int,
    fused_activation_function: int, on_the_fly: InputRounding, operator: Operator, machine: Machine,
) -> Array:  # fmt: skip
    """Each filter remembers its last few responses and weighs them by age; `rank` filters add up to one unit."""
    newest = project(x, feature_weights, on_the_fly)
    memory = np.concatenate([state.reshape(len(x), *time_weights.shape)[..., 1:], newest[..., None]], -1)
    machine.update(operator, 4, memory.reshape(state.shape))
    held, output = operator.inputs[4], operator.outputs[0]
    if held is not None and output.quantization is not None and output.type != held.type:
        memory = decode(encode(memory, held), held)
        bias = None if bias is None else bias * (qparams(held)[0] * qparams(operator.inputs[2])[0])
        fused_activation_function = Activation.NONE  # the integer kernel leaves it to the output's range
    y = (memory * time_weights).sum(-1).reshape(len(x), -1, rank).sum(-1)
    return ACTIVATIONS[fused_activation_function](y if bias is None else y + bias)

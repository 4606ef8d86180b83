"""Calls to subgraphs, and the resources that outlive a run."""

from typing import Any

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from quantizer.runtimes.interpreter import limits
from quantizer.runtimes.interpreter.machine import Machine
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import Op
from tflite_schema.graph import Operator, printable


@kernel(Op.IF, stored=True)
def if_(condition: Array, *arguments: Array, operator: Operator, machine: Machine) -> list[Array]:
    then, otherwise = machine.program.callees(operator)
    return machine.call(then if condition.item() else otherwise, arguments)


@kernel(Op.STABLEHLO_CASE, stored=True)
def case(index: Array, *arguments: Array, operator: Operator, machine: Machine) -> list[Array]:
    """An index out of range takes the last branch."""
    branches = machine.program.callees(operator)
    return machine.call(branches[index.item() if 0 <= index.item() < len(branches) else -1], arguments)


@kernel(Op.WHILE, stored=True)
def while_(*initial: Array, operator: Operator, machine: Machine) -> list[Array]:
    condition, body = machine.program.callees(operator)
    values = list(initial)
    while machine.call(condition, values)[0].item():
        machine.iterations += 1
        if machine.iterations > limits.WHILE_ITERATIONS:
            raise ModelError(f"the run is past the limit of {limits.WHILE_ITERATIONS:,} loop iterations")
        values = machine.call(body, values)
    return values


@kernel(Op.STABLEHLO_COMPOSITE, stored=True)
def composite(*arguments: Array, operator: Operator, machine: Machine) -> list[Array]:
    (decomposition,) = machine.program.callees(operator)
    return machine.call(decomposition, arguments)


@kernel(Op.CALL_ONCE, effects=True)
def call_once(*, operator: Operator, machine: Machine) -> list[Array]:
    """Once for the model, however many signatures ask."""
    (initializer,) = machine.program.callees(operator)
    if initializer not in machine.state:
        machine.call(initializer, [])
        machine.state[initializer] = True
    return []


def _handle(key: tuple[Any, ...]) -> Array:
    handle = np.empty(1, object)
    handle[0] = key
    return handle


@kernel(Op.VAR_HANDLE)
def var_handle(*, container: str | None = None, shared_name: str | None = None) -> Array:
    return _handle(("variable", container or "", shared_name or ""))


@kernel(Op.ASSIGN_VARIABLE, stored=True, effects=True)
def assign_variable(handle: Array, value: Array, *, machine: Machine) -> list[Array]:
    machine.remember(handle.item(), value.copy())  # it may be a view of an input, which is the caller's to reuse
    return []


@kernel(Op.READ_VARIABLE, stored=True, effects=True)
def read_variable(handle: Array, *, machine: Machine) -> Array:
    if handle.item() not in machine.state:
        raise ModelError(f"the variable {printable(str(handle.item()))} is read before it is assigned")
    value: Array = machine.state[handle.item()]
    return value


@kernel(Op.HASHTABLE)
def hashtable(*, table_id: int) -> Array:
    return _handle(("table", table_id))


@kernel(Op.HASHTABLE_IMPORT, stored=True, effects=True)
def hashtable_import(handle: Array, keys: Array, values: Array, *, machine: Machine) -> list[Array]:
    """Only the first import counts, and the first value of a repeated key."""
    if handle.item() not in machine.state:
        machine.state[handle.item()] = dict(
            zip(keys.ravel()[::-1].tolist(), values.ravel()[::-1].tolist(), strict=True)
        )
    return []


@kernel(Op.HASHTABLE_FIND, stored=True, effects=True)
def hashtable_find(handle: Array, keys: Array, default: Array, *, machine: Machine) -> Array:
    if handle.item() not in machine.state:
        raise ModelError("its table is read before it is filled")
    table = machine.state[handle.item()]
    return np.array([table.get(key, default.flat[0]) for key in keys.ravel().tolist()], default.dtype).reshape(
        keys.shape
    )


@kernel(Op.HASHTABLE_SIZE, stored=True, effects=True)
def hashtable_size(handle: Array, *, machine: Machine) -> Array:
    return np.array([len(machine.state.get(handle.item(), ()))])

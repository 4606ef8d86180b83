"""The run loop, and the state that outlives a run."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from quantizer.runtimes.interpreter import limits
from quantizer.runtimes.interpreter.coding import decode, dtype_of, encode, zero_of
from quantizer.runtimes.interpreter.program import Program
from quantizer.runtimes.interpreter.schedule import Schedule, schedule, upstream
from quantizer.runtimes.interpreter.step import Conversion
from tflite_schema.enums import TensorType
from tflite_schema.graph import Operator, Subgraph, Tensor, printable

#: Variable tensors by tensor; resource variables, tables and the like by whatever their kernels choose.
State = dict[Any, Any]
_BYTES = object()  # the key of the state's own size


class Frame(dict[Tensor, Array]):
    """The stored elements of the tensors that are alive."""

    def __init__(self, machine: "Machine", values: Mapping[Tensor, Array]) -> None:
        super().__init__(values)
        self.machine = machine

    def __missing__(self, tensor: Tensor) -> Array:
        machine = self.machine
        if tensor in machine.constants:
            return machine.constant(tensor, None, None)[0]
        if not tensor.is_variable:
            raise ModelError(f"the tensor '{tensor.label}' is read, but nothing before has given it a value")
        if tensor not in machine.state:
            machine.remember(tensor, np.full(limits.checked(tensor.shape), zero_of(tensor), dtype_of(tensor)))
        value: Array = machine.state[tensor]
        return value


class Machine:
    """One run of a program."""

    def __init__(
        self,
        program: Program,
        state: State,
        taps: Container[str] = (),
        on_tap: Callable[[str, Array], None] | None = None,
    ) -> None:
        self.program, self.constants, self.state = program, program.constants, state
        self.taps, self.on_tap = taps if on_tap else (), on_tap
        self.in_callback = False  # an error from the caller's own code must not be blamed on the model
        self.live_bytes = self.calls = self.iterations = 0

    def execute(self, steps: Schedule, values: dict[Tensor, Array], pinned: Container[Tensor] = ()) -> None:
        sizes: dict[Tensor, int] = {}
        for step, last_used in steps:
            try:
                results = step(values, self.constant, self)
            except Exception as error:
                if self.in_callback:
                    raise
                raise ModelError(f"{step}: {printable(str(error)) or type(error).__name__}") from error
            for tensor, result in zip(step.operator.outputs, results, strict=True):
                if tensor not in pinned:
                    values[tensor] = result
                    sizes[tensor] = result.nbytes
                    self.live_bytes += result.nbytes
                    if tensor.label in self.taps and tensor not in self.constants:
                        self.tap(tensor, result)
            if self.live_bytes > limits.LIVE_BYTES:
                raise ModelError(f"{step}: the run needs more than the limit of {limits.LIVE_BYTES >> 30} GiB")
            for tensor in last_used:
                values.pop(tensor, None)
                self.live_bytes -= sizes.pop(tensor, 0)
        self.live_bytes -= sum(sizes.values())

    def constant(self, tensor: Tensor, conversion: Conversion | None, only_for: Operator | None) -> tuple[Array, bool]:
        return self.constants.read(self.execute, tensor, conversion, only_for)

    def call(self, subgraph: Subgraph, arguments: Sequence[Array]) -> list[Array]:
        """Run a subgraph, from stored elements to stored elements."""
        self.calls += 1
        if self.calls > limits.SUBGRAPH_CALLS:
            raise ModelError(f"the run calls subgraphs more than the limit of {limits.SUBGRAPH_CALLS:,} times")
        if len(arguments) != len(subgraph.inputs):
            raise ModelError(f"a subgraph with {len(subgraph.inputs)} inputs is given {len(arguments)}")
        values = Frame(self, dict(zip(subgraph.inputs, arguments, strict=True)))
        for tensor in subgraph.inputs:
            self.tap(tensor, values[tensor])
        self.execute(self.program.schedules[subgraph], values)
        return [values[tensor] for tensor in subgraph.outputs]

    def evaluate(self, wanted: Sequence[Tensor], given: Callable[[Tensor], Array | None]) -> list[Array] | None:
        """Run only what lies between the given tensors and those wanted. None if they do not determine them."""

        def fixed(tensor: Tensor) -> bool:
            return tensor.is_variable or tensor in self.constants

        found = upstream(wanted, self.program.makers, lambda tensor: fixed(tensor) or given(tensor) is not None)
        if found is None:
            return None
        steps, sources = found
        values = Frame(self, {t: encode(np.asarray(given(t)), t) for t in sources if not fixed(t)})
        self.execute(schedule(steps, wanted), values, sources)
        return [values[tensor] for tensor in wanted]

    def tap(self, tensor: Tensor, stored: Array) -> None:
        if self.on_tap and tensor.label in self.taps and tensor.type != TensorType.RESOURCE:
            real = decode(stored, tensor)
            self.in_callback = True
            self.on_tap(tensor.label, real)
            self.in_callback = False

    def remember(self, key: Any, value: Array) -> None:
        held = self.state.get(_BYTES, 0) + value.nbytes - (self.state[key].nbytes if key in self.state else 0)
        if held > limits.LIVE_BYTES:
            raise ModelError(f"its state is past the limit of {limits.LIVE_BYTES >> 30} GiB")
        self.state[_BYTES] = held
        self.state[key] = value

    def update(self, operator: Operator, first: int, *values: Array) -> None:
        """Give new values to the variable tensors that are an operator's inputs from `first` on."""
        for position, value in enumerate(values, first):
            tensor = operator.inputs[position]
            if tensor is None or not tensor.is_variable:
                raise ModelError(f"its input {position} holds state, so it must be a variable tensor")
            self.remember(tensor, encode(value, tensor))
            self.tap(tensor, self.state[tensor])

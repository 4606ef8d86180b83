"""The `Runner` protocol, on the reference interpreter."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from quantizer.core.errors import DataError, ModelError, OptionError
from quantizer.core.model import EntryPoint
from quantizer.core.runner import Tap
from quantizer.numerics import Array
from quantizer.runtimes.interpreter import kernels  # noqa: F401 (importing the kernels registers them)
from quantizer.runtimes.interpreter.coding import decode, encode
from quantizer.runtimes.interpreter.machine import Frame, Machine, State
from quantizer.runtimes.interpreter.program import Program
from quantizer.runtimes.interpreter.schedule import downstream
from tflite_schema.graph import Model, Tensor


@contextmanager
def blaming(name: str, machine: Machine | None = None) -> Iterator[None]:
    """Overflow and NaN are results, as in the runtime. Whatever else goes wrong is the named model's fault."""
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as error:
        if isinstance(error, DataError | OptionError) or (machine and machine.in_callback):
            raise
        raise ModelError(f"cannot run {name}: {str(error) or type(error).__name__}") from error


class Ends:
    """An entry point's subgraph, and the way into and out of it."""

    def __init__(self, model: Model, entry: EntryPoint, name: str) -> None:
        self._entry, self._name = entry, name
        named = (each.subgraph for each in model.signatures if model.qualified(each.key) == entry.signature)
        self.subgraph = next(named, model.subgraphs[0])
        self.tensors = {tensor.label: tensor for tensor in self.subgraph.tensors}
        self.outputs = [self.tensors[port.label] for port in entry.outputs]

    def stored_inputs(self, feeds: Mapping[str, Array]) -> dict[Tensor, Array]:
        if missing := [port.name for port in self._entry.inputs if port.name not in feeds]:
            raise DataError(f"{self._name} needs a value for its input '{missing[0]}'")
        given = {self.tensors[port.label]: feeds[port.name] for port in self._entry.inputs}
        return {tensor: encode(np.asarray(value), tensor) for tensor, value in given.items()}

    def real_outputs(self, stored: Sequence[Array]) -> dict[str, Array]:
        """Copies, since an output may be a view of an input, a constant or the state."""
        ends = zip(self._entry.outputs, self.outputs, stored, strict=True)
        return {port.name: decode(value, tensor).copy() for port, tensor, value in ends}


class ReferenceRunner:
    def __init__(self, program: Program, entry: EntryPoint, name: str, state: State) -> None:
        self._program, self._name, self._state = program, name, state
        self._ends = Ends(program.model, entry, name)
        with blaming(name):
            program.load(self._ends.subgraph)

    def sibling(self, entry: EntryPoint) -> "ReferenceRunner":
        """A runner for another entry point that shares this one's state."""
        return ReferenceRunner(self._program, entry, self._name, self._state)

    def run(
        self, feeds: Mapping[str, Array], taps: Collection[str] = (), on_tap: Tap | None = None
    ) -> dict[str, Array]:
        program = self._program
        machine = Machine(program, self._state, frozenset(taps), on_tap)
        with blaming(self._name, machine):
            values = Frame(machine, self._ends.stored_inputs(feeds))
            for tensor, value in list(values.items()):
                machine.tap(tensor, value)
            for label in taps:
                if label in program.tensors and program.tensors[label] in program.constants:
                    machine.tap(program.tensors[label], values[program.tensors[label]])
            machine.execute(program.schedules[self._ends.subgraph], values)
            return self._ends.real_outputs([values[tensor] for tensor in self._ends.outputs])

    def compute(self, label: str, given: Mapping[str, Array]) -> Array | None:
        tensor = self._program.tensors.get(label)
        if tensor is None:
            return None
        machine = Machine(self._program, {})
        with blaming(self._name, machine):
            results = machine.evaluate([tensor], lambda source: given.get(source.label))
            return None if results is None else decode(results[0], tensor)

    def resume(
        self, known: Mapping[str, Array], label: str, value: Array, taps: Collection[str] = ()
    ) -> dict[str, Array] | None:
        program = self._program
        replaced = self._ends.tensors.get(label)
        if replaced is None or replaced in program.constants or replaced.is_variable:
            return None
        stale = downstream(replaced, program.users)

        def given(tensor: Tensor) -> Array | None:
            return value if tensor is replaced else None if tensor in stale else known.get(tensor.label)

        machine = Machine(program, {})
        with blaming(self._name, machine):
            tapped, count = [self._ends.tensors[x] for x in taps if x in self._ends.tensors], len(self._ends.outputs)
            if (results := machine.evaluate([*self._ends.outputs, *tapped], given)) is None:
                return None
            extra = {tensor.label: decode(each, tensor) for tensor, each in zip(tapped, results[count:], strict=True)}
            return extra | self._ends.real_outputs(results[:count])

    def reset(self) -> None:
        self._state.clear()

    def close(self) -> None:
        self.reset()

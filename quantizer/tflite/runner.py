"""Running an entry point of a .tflite model."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from quantizer.adapter import EntryPoint, Runner, Tap
from quantizer.errors import DataError, ModelError, OptionError
from quantizer.interpreter.coding import decode, encode
from quantizer.interpreter.machine import Frame, Machine, State
from quantizer.interpreter.program import Program
from quantizer.interpreter.schedule import downstream
from quantizer.plan import Engine
from tflite_schema.graph import Array, Model, Subgraph, Tensor


def make_runner(model: Model, entry: EntryPoint, engine: Engine, threads: int | None, name: str) -> Runner:
    """`threads` is for LiteRT. The reference interpreter uses as many as the process allows BLAS."""
    if engine == "reference":
        return ReferenceRunner(Program(model), entry, name, {})
    raise OptionError(f"there is no engine '{engine}'; choose reference or litert")


def subgraph_of(model: Model, entry: EntryPoint) -> Subgraph:
    return next((s.subgraph for s in model.signatures if s.key == entry.signature), model.subgraphs[0])


class ReferenceRunner:
    """The `Runner` protocol, on the reference interpreter."""

    def __init__(self, program: Program, entry: EntryPoint, name: str, state: State) -> None:
        self._program, self._entry, self._name, self._state = program, entry, name, state
        self._subgraph = subgraph_of(program.model, entry)
        self._own_tensors = set(self._subgraph.tensors)
        with self._running(Machine(program, state)):
            program.load(self._subgraph)
        self._outputs = [program.tensors[port.label] for port in entry.outputs]

    def sibling(self, entry: EntryPoint) -> Runner:
        """A runner for another entry point that shares this one's state."""
        return ReferenceRunner(self._program, entry, self._name, self._state)

    def run(
        self, feeds: Mapping[str, Array], taps: Collection[str] = (), on_tap: Tap | None = None
    ) -> dict[str, Array]:
        program = self._program
        with self._running(Machine(program, self._state, frozenset(taps), on_tap)) as machine:
            values = Frame(machine, self.stored_inputs(feeds))
            for tensor, value in list(values.items()):
                machine.tap(tensor, value)
            for label in taps:
                if label in program.tensors and program.tensors[label] in program.constants:
                    machine.tap(program.tensors[label], values[program.tensors[label]])
            machine.execute(program.schedules[self._subgraph], values)
            return self.real_outputs([values[tensor] for tensor in self._outputs])

    def compute(self, label: str, given: Mapping[str, Array]) -> Array | None:
        tensor = self._program.tensors.get(label)
        if tensor is None:
            return None
        with self._running(Machine(self._program, {})) as machine:
            results = machine.evaluate([tensor], lambda source: given.get(source.label))
            return None if results is None else decode(results[0], tensor)

    def resume(self, known: Mapping[str, Array], label: str, value: Array) -> dict[str, Array] | None:
        program = self._program
        replaced = program.tensors.get(label)
        if (
            replaced is None
            or replaced not in self._own_tensors
            or replaced in program.constants
            or replaced.is_variable
        ):
            return None
        stale = downstream(replaced, program.users)

        def given(tensor: Tensor) -> Array | None:
            return value if tensor is replaced else None if tensor in stale else known.get(tensor.label)

        with self._running(Machine(program, {})) as machine:
            results = machine.evaluate(self._outputs, given)
            return None if results is None else self.real_outputs(results)

    def reset(self) -> None:
        self._state.clear()

    def close(self) -> None:
        self.reset()

    def stored_inputs(self, feeds: Mapping[str, Array]) -> dict[Tensor, Array]:
        if missing := [port.name for port in self._entry.inputs if port.name not in feeds]:
            raise DataError(f"{self._name} needs a value for its input '{missing[0]}'")
        tensors = {port.name: self._program.tensors[port.label] for port in self._entry.inputs}
        return {tensor: encode(np.asarray(feeds[name]), tensor) for name, tensor in tensors.items()}

    def real_outputs(self, stored: list[Array]) -> dict[str, Array]:
        """Copies, since an output may be a view of an input, a constant or the state."""
        ends = zip(self._entry.outputs, self._outputs, stored, strict=True)
        return {port.name: decode(value, tensor).copy() for port, tensor, value in ends}

    @contextmanager
    def _running(self, machine: Machine) -> Iterator[Machine]:
        """Overflow and NaN are results, as in the runtime. Anything that is raised is the model's fault."""
        try:
            with np.errstate(all="ignore"):
                yield machine
        except Exception as error:
            if machine.in_callback or isinstance(error, DataError):
                raise
            raise ModelError(f"cannot run {self._name}: {str(error) or type(error).__name__}") from error

"""Tensors that are the same in every run: those stored in the file, and those computed from them alone."""

from collections.abc import Callable

import numpy as np

from quantizer.numerics import Array
from quantizer.runtimes.interpreter import limits
from quantizer.runtimes.interpreter.coding import dtype_of
from quantizer.runtimes.interpreter.schedule import Schedule, schedule, upstream
from quantizer.runtimes.interpreter.step import Conversion, Step
from tflite_schema.graph import Operator, Tensor
from tflite_schema.values import stored_values

#: Runs steps, and adds their results to the values.
Execute = Callable[[Schedule, dict[Tensor, Array]], None]


class Constants:
    """Each is decoded when it is first needed, and kept while there is room. Float weights stay views of the file."""

    def __init__(self) -> None:
        self._makers: dict[Tensor, Step | None] = {}
        self._decoded: dict[tuple[Tensor, bool, Operator | None], Array] = {}
        self._room = limits.KEPT_CONSTANT_BYTES

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._makers

    def add(self, tensor: Tensor, maker: Step | None = None) -> None:
        self._makers[tensor] = maker

    def read(
        self, execute: Execute, tensor: Tensor, conversion: Conversion | None, only_for: Operator | None
    ) -> tuple[Array, bool]:
        """The value, and whether there was room to keep it. `only_for` names the one operator that converts it so."""
        key = (tensor, conversion is None, only_for)
        if key in self._decoded:
            return self._decoded[key], True
        value = self._stored(execute, tensor)
        if conversion is not None:
            value = conversion(value)
        cost = 0 if isinstance(tensor.data, np.ndarray) and np.may_share_memory(value, tensor.data) else value.nbytes
        if cost > self._room:
            return value, False
        self._room -= cost
        self._decoded[key] = value
        return value, True

    def _stored(self, execute: Execute, tensor: Tensor) -> Array:
        if self._makers[tensor] is not None:
            return self._fold(execute, tensor)
        if tensor.data is None:
            return np.zeros(limits.checked(tensor.shape), dtype_of(tensor))
        if tensor.sparsity is not None:
            limits.checked(tensor.shape)
        return stored_values(tensor)

    def _fold(self, execute: Execute, tensor: Tensor) -> Array:
        """Compute a constant. What lies between it and the file is not kept."""

        def at_hand(source: Tensor) -> bool:
            return self._makers[source] is None or (source, True, None) in self._decoded

        found = upstream([tensor], self._makers, at_hand)
        assert found is not None
        steps, sources = found
        values = {
            source: self._decoded[source, True, None] if self._makers[source] else self._stored(execute, source)
            for source in sources
        }
        execute(schedule(steps, [tensor]), values)
        return values[tensor]

"""What a few samples and the graph show of an output, from which a metric tells whether it applies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantizer.data.layouts import squeezed
from quantizer.numerics import Array

_SUM_TOLERANCE = 0.02  # a quantized softmax sums to 1 only within a few of its steps


@dataclass(frozen=True, eq=False)
class Profile:
    """Of a whole output, or of one of its parts."""

    name: str
    examples: Sequence[Array]  # the float model's values
    operators: tuple[str, ...] = ()  # those that computed it, last first
    others: Sequence[tuple[int, ...]] = ()  # the `shape` of each other output and part
    reads_tokens: bool = False  # whether the model has an integer input
    is_labelled: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return squeezed(self.examples[0].shape)

    @cached_property
    def values(self) -> Array:
        """All that are finite."""
        flat = np.concatenate([each.reshape(-1) for each in self.examples])
        return flat[np.isfinite(flat)] if flat.dtype.kind in "fiub" else np.zeros(0)

    @property
    def is_real(self) -> bool:
        return self.examples[0].dtype.kind == "f" and bool(self.values.size)

    @cached_property
    def is_probability(self) -> bool:
        return bool(self.values.size and self.values.min() >= 0 and self.values.max() <= 1)

    @cached_property
    def class_axis(self) -> int | None:
        """The axis, counted from the end, along which it sums to 1."""
        axes = [axis for axis in range(-1, -self.examples[0].ndim - 1, -1) if self.examples[0].shape[axis] > 1]
        for axis in axes if self.is_probability else ():
            if all(np.abs(each.sum(axis) - 1).max(initial=0) < _SUM_TOLERANCE for each in self.examples):
                return axis
        return None

    def is_called(self, *words: str) -> bool:
        return any(word in self.name.lower() for word in words)

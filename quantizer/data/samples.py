"""A sample, and a set of samples that is read one at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from quantizer.core.runner import Call
from quantizer.data import positions
from quantizer.numerics import Array


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """Calls that run in order and share the model's state. Most samples are one call."""

    calls: tuple[Call, ...]
    label: int | None
    name: str
    is_codes: bool = False  # whether a quantized input was given as its codes

    @property
    def feeds(self) -> Mapping[str, Array]:
        """Of the last call, whose outputs are the sample's."""
        return self.calls[-1].feeds


@dataclass(frozen=True, slots=True, eq=False)
class Samples:
    """Can be iterated any number of times, always giving the same. Feeds must not be changed in place."""

    source: str  # what messages call them
    indices: Sequence[int]
    read: Callable[[Sequence[int]], Iterator[Sample]]
    stateful: bool = False  # whether each follows on from the one before, so that state is kept between them
    is_random: bool = False
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Sample]:
        return self.read(self.indices)

    def select(self, indices: Iterable[int]) -> "Samples":
        """Those at the given positions. Ascending order reads fastest."""
        return replace(self, indices=[self.indices[index] for index in indices])

    def spread(self, count: int) -> "Samples":
        """At most `count`, from all over; the first ones if they are stateful."""
        return self.select(positions.spread(len(self), count, self.stateful))

    def split(self) -> tuple["Samples", "Samples"]:
        """Three quarters to calibrate on, and a quarter held out. A lone sample leaves none to hold out."""
        held = positions.held_out(len(self), self.stateful)
        return self.select(sorted(set(range(len(self))) - set(held))), self.select(held)

    def with_warnings(self, *warnings: str) -> "Samples":
        return replace(self, warnings=(*self.warnings, *warnings))

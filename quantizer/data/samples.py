"""A sample, and a set of samples that is read one at a time."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.runner import Call
from quantizer.data import positions
from quantizer.data.decoders.decoder import Decoder
from quantizer.data.duplicates import find_groups
from quantizer.data.tokenizers import Tokenizer
from quantizer.numerics import Array


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """Calls that run in order and share the model's state. Most samples are one call."""

    calls: tuple[Call, ...]
    label: int | None
    name: str
    is_codes: bool = False  # whether a quantized input was given as its codes
    #: A window of text, for a decoder. It is what is run; `calls` then shows its prefill and one decode step, each
    #: with an empty cache.
    tokens: Array | None = None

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
    repeats_calibration: bool = False
    warnings: tuple[str, ...] = ()
    guesses: tuple[str, ...] = ()  # those warnings that say why the values may be at the wrong scale
    notes: tuple[str, ...] = ()  # what was settled on the user's behalf
    state: Mapping[str, str] = field(default_factory=dict)  # by port name: the output that is fed back into each input
    signature_of: Callable[[int], str | None] | None = None  # takes one of `indices`; None if all have the same
    decoder: Decoder | None = None  # what runs them, if they are windows of text
    tokenizer: Tokenizer | None = None  # of those windows, if it is known
    assumed_rates: Mapping[str | None, int] = field(default_factory=dict)  # by signature, of sound not resampled
    _groups: list[Array] = field(default_factory=list)  # holds the result of `groups()` once it is known

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Sample]:
        return self.read(self.indices)

    def select(self, indices: Iterable[int]) -> "Samples":
        """Those at the given positions. Ascending order reads fastest."""
        chosen = list(indices)
        groups = [positions.renumbered(known[chosen]) for known in self._groups]
        return replace(self, indices=[self.indices[index] for index in chosen], _groups=groups)

    def by_signature(self) -> dict[str | None, "Samples"]:
        """Those of each entry point, in the order of their first samples."""
        return {signature: self.select(part) for signature, part in self.signature_positions().items()}

    def signature_positions(self) -> dict[str | None, list[int]]:
        if self.signature_of is None:
            return {first.calls[-1].signature: list(range(len(self))) for first in self.read(self.indices[:1])}
        parts: dict[str | None, list[int]] = {}
        for position, index in enumerate(self.indices):
            parts.setdefault(self.signature_of(index), []).append(position)
        return parts

    def groups(self) -> Array:
        """A number from 0 for each sample, which duplicates and near-duplicates share.

        The steps of a stream are never grouped: they differ by their state, whatever their inputs.
        """
        if self.stateful or self.is_random or self.decoder:
            return np.arange(len(self))
        if not self._groups:
            self._groups.append(find_groups(sample.calls for sample in self))
        return self._groups[0]

    def spread(self, count: int) -> "Samples":
        """At most `count`, from all over and evenly from each signature; the first ones if they are stateful."""
        if count >= len(self):
            return self
        return self.select(positions.spread_evenly(self.signature_positions().values(), count, self.stateful))

    def split(self) -> tuple["Samples", "Samples"]:
        """Three quarters of each signature's distinct samples to calibrate on, and a quarter held out.

        Duplicates stay together. A lone sample leaves none to hold out.
        """
        groups, is_held = self.groups(), np.zeros(len(self), bool)
        for part in self.signature_positions().values():
            is_held[part] = positions.held_out(groups[part], self.stateful)
        return self.select(np.flatnonzero(~is_held).tolist()), self.select(np.flatnonzero(is_held).tolist())

    def with_groups(self, groups: Array) -> "Samples":
        """For when they are known from a larger set."""
        return replace(self, _groups=[positions.renumbered(groups)])

    def with_warnings(self, *warnings: str) -> "Samples":
        return replace(self, warnings=tuple(dict.fromkeys((*self.warnings, *warnings))))

    def with_guesses(self, *guesses: str) -> "Samples":
        return replace(self.with_warnings(*guesses), guesses=(*self.guesses, *guesses))


def common_rates(parts: Iterable[Samples]) -> dict[str | None, int]:
    """Return each signature's assumed sample rate, or raise DataError if two parts would feed it different ones."""
    rates: dict[str | None, int] = {}
    for part in parts:
        for signature, rate in part.assumed_rates.items():
            if rates.setdefault(signature, rate) != rate:
                raise DataError(
                    f"{part.source} has sound at {rate:,} Hz, and other samples at {rates[signature]:,} Hz; "
                    "give --sample-rate with the one that the model takes"
                )
    return rates


def joined(parts: Sequence[Samples], source: str | None = None) -> Samples:
    """One after another."""
    if len(parts) == 1 and source is None:
        return parts[0]
    starts = [0, *itertools.accumulate(map(len, parts))]

    def part_of(index: int) -> int:
        return bisect.bisect_right(starts, index) - 1

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for number, run in itertools.groupby(indices, part_of):
            yield from parts[number].select(index - starts[number] for index in run)

    def signature_of(index: int) -> str | None:
        part = parts[number := part_of(index)]
        if part.signature_of is None:
            return next(iter(part.signature_positions()))
        return part.signature_of(part.indices[index - starts[number]])

    return replace(
        parts[0],
        source=source or " and ".join(dict.fromkeys(part.source for part in parts)),
        indices=range(starts[-1]),
        read=read,
        warnings=tuple(dict.fromkeys(warning for part in parts for warning in part.warnings)),
        guesses=tuple(guess for part in parts for guess in part.guesses),
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        signature_of=signature_of,
        assumed_rates=common_rates(parts),
        _groups=[],
    )

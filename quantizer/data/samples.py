"""Samples, the workload that runs them, and the source that generates them where the user has none."""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from quantizer.core.blocks import Blocks
from quantizer.core.errors import DataError
from quantizer.core.model import EntryPoint, Model, Port
from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Call, Executor, Outputs, Runner, Tap
from quantizer.core.timing import Phase
from quantizer.data import positions
from quantizer.data.duplicates import find_groups
from quantizer.data.options import SampleOptions
from quantizer.data.tokenizers import Tokenizer
from quantizer.numerics import Array
from quantizer.recipe.rules import Generated

WRITTEN = "written tokens"


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """Calls that run in order and share the model's state. Most samples are one call."""

    calls: tuple[Call, ...]
    label: int | None
    name: str
    is_codes: bool = False  # whether a quantized input was given as its codes
    #: The text that a decoder is run along. `calls` then ends with one step of it, from an empty cache.
    tokens: Array | None = None
    expected: Callable[[], Outputs] | None = None  # the float model's outputs, if generating the sample gave them
    reference: str | None = None  # the text that the model should write for it, such as a clip's transcription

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
    workload: "Workload"
    is_generated: bool = False
    repeats_calibration: bool = False
    warnings: tuple[str, ...] = ()
    guesses: tuple[str, ...] = ()  # those warnings that say why the values may be at the wrong scale
    notes: tuple[str, ...] = ()  # what was settled on the user's behalf
    signature_of: Callable[[int], str | None] | None = None  # takes one of `indices`; None if all have the same
    tokenizer: Tokenizer | None = None  # of windows of text, if it is known
    assumed_rates: Mapping[str | None, int] = field(default_factory=dict)  # by signature, of sound not resampled
    _groups: list[Array] = field(default_factory=list)  # holds the result of `groups()` once it is known

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Sample]:
        return self.read(self.indices)

    def run(
        self,
        executor: Executor,
        progress: Progress = silent,
        task: str = "Running",
        taps: Collection[str] = (),
        on_tap: Tap | None = None,
    ) -> Iterator[tuple[Sample, Outputs]]:
        """Take them through a model as their workload does. Yield each, as it was really fed, with its outputs."""
        progress(task, 0, len(self))
        for done, result in enumerate(self.workload.run(executor, self, taps, on_tap), 1):
            yield result
            progress(task, done, len(self))

    @property
    def signatures(self) -> tuple[str | None, ...]:
        """All that they run, or stand for."""
        return tuple(dict.fromkeys((*self.signature_positions(), *self.workload.signatures)))

    def spelled(self, tokens: Array) -> str:
        """Return the text of tokens without the special ones, or their numbers if there is no tokenizer."""
        return self.tokenizer.plain(tokens.tolist()) if self.tokenizer else " ".join(map(str, tokens.tolist()))

    def phases(self) -> list[Phase]:
        """Return the calls that the first sample of each signature makes."""
        return [phase for own in self.by_signature().values() for phase in self.workload.phases(next(iter(own)))]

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
        if self.workload.is_serial or self.is_generated or (self.workload.logits and not self._groups):
            return np.arange(len(self))
        if not self._groups:
            self._groups.append(find_groups(sample.calls for sample in self))
        return self._groups[0]

    def spread(self, count: int) -> "Samples":
        """At most `count`, from all over and evenly from each signature; the first ones of a stream."""
        if count >= len(self):
            return self
        return self.select(positions.spread_evenly(self.signature_positions().values(), count, self.workload.is_serial))

    def split(self) -> tuple["Samples", "Samples"]:
        """Three quarters of each signature's distinct samples to calibrate on, and a quarter held out.

        Duplicates stay together. A lone sample leaves none to hold out.
        """
        groups, is_held = self.groups(), np.zeros(len(self), bool)
        for part in self.signature_positions().values():
            is_held[part] = positions.held_out(groups[part], self.workload.is_serial)
        return self.select(np.flatnonzero(~is_held).tolist()), self.select(np.flatnonzero(is_held).tolist())

    def with_groups(self, groups: Array) -> "Samples":
        """For when they are known from a larger set."""
        return replace(self, _groups=[positions.renumbered(groups)])

    def with_warnings(self, *warnings: str) -> "Samples":
        return replace(self, warnings=tuple(dict.fromkeys((*self.warnings, *warnings))))

    def with_guesses(self, *guesses: str) -> "Samples":
        return replace(self.with_warnings(*guesses), guesses=(*self.guesses, *guesses))


class Workload(Protocol):
    """How an application drives a model: with single calls, over a stream, as a decoder or as an encoder-decoder."""

    @property
    def is_serial(self) -> bool:
        """Whether each sample follows on from the one before."""

    @property
    def state(self) -> Mapping[str, str]:
        """By port name, the output that is fed back into each input from one sample to the next."""

    @property
    def logits(self) -> Port | None:
        """The output that predicts the next token, if the samples are run along a text."""

    @property
    def writes_text(self) -> bool:
        """Whether a sample's outputs also hold the tokens that the model writes for it, under `WRITTEN`."""

    @property
    def signatures(self) -> Sequence[str | None]:
        """Those that it runs beside a sample's own, or that only repeat them."""

    def run(
        self, executor: Executor, samples: Iterable[Sample], taps: Collection[str], on_tap: Tap | None
    ) -> Iterator[tuple[Sample, Outputs]]:
        """Yield each sample, as it was really fed, with its outputs."""

    def verify(self, executor: Executor, name: str) -> None:
        """Raise ModelError unless the model of that name answers as one that is driven in this way should."""

    def single_calls(self, executor: Executor, samples: Samples, count: int) -> Samples:
        """Return at most `count` samples that are each one call, fed the state that the model had by then."""

    def as_one_call(self, executor: Executor, entry: EntryPoint) -> tuple[EntryPoint, Runner]:
        """Return what makes the calls of `single_calls` for a signature, a layer at a time if need be."""

    def split(
        self, data: Samples | None, eval_data: Samples | None, for_budget: bool
    ) -> tuple[Samples | None, Samples | None]:
        """Return the samples that calibrate and those that measure, so that none does both."""

    def blocks(self, model: Model, executor: Executor, samples: Samples, is_brief: bool = False) -> Blocks | None:
        """Return the blocks that the samples go through, or None if they cannot be run a block at a time."""

    def phases(self, sample: Sample) -> list[Phase]:
        """Return the calls that a sample makes."""

    def generate(
        self, model: Model, entry: EntryPoint, options: SampleOptions, executor: Executor, progress: Progress
    ) -> "Source":
        """Return what makes up samples for the entry point. Raise a QuantizerError if nothing can."""


class Source(Protocol):
    """Generates seeded samples for one workload. Those that measure are never among those that calibrate."""

    @property
    def description(self) -> str:
        """What a summary calls the samples, such as "generated pictures from 0 to 1 (as given)"."""

    @property
    def is_realistic(self) -> bool:
        """Whether the samples stand for real ones. If not, they are only noise."""

    @property
    def kinds(self) -> frozenset[str]:
        """What its inputs are given, such as "picture" or "noise"."""

    @property
    def is_text(self) -> bool:
        """Whether the float model writes the samples a token at a time, which is slow."""

    @property
    def doubts(self) -> Sequence[str]:
        """What had to be guessed of their values, where a wrong guess would spoil a calibration."""

    @property
    def is_sure(self) -> bool:
        """Whether their scale is known well enough to fit weights to them unasked."""

    @property
    def effort(self) -> float:
        """What it costs to run one sample that measures, in multiply-adds."""

    def to_measure(self, count: int) -> Samples: ...

    def calibration(self, is_asked: bool) -> Generated:
        """Return how a recipe records the samples that calibrate. They are fewer unless the user asked for them."""

    def to_calibrate(self, recorded: Generated) -> Samples: ...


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

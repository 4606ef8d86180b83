"""A source of samples that are drawn at random, for inputs whose roles and shapes have been found."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from quantizer.core.errors import DataError, ModelError, OptionError
from quantizer.core.layers import Layer, readers_by_label
from quantizer.core.model import EntryPoint, Model
from quantizer.core.runner import Call, Executor
from quantizer.core.timing import Phase
from quantizer.data import feeds, processors
from quantizer.data.generators import drawing
from quantizer.data.generators.black_and_white import pixel_ranges
from quantizer.data.generators.pixel_range import UNIT, PixelRange
from quantizer.data.inputs import described
from quantizer.data.options import SampleOptions
from quantizer.data.processors import Processor
from quantizer.data.roles import NOUNS, USUAL_LENGTHS, Lengths, Role, find_roles, first_sized_by, is_realistic, sized
from quantizer.data.samples import Sample, Samples, Workload
from quantizer.data.spool import Spool
from quantizer.formats.opening import member_for
from quantizer.numerics import Array
from quantizer.recipe.rules import Generated
from quantizer.runtimes.dry_run import dry_run, refuse_too_large
from quantizer.runtimes.engines import effort_of

#: Tried in turn. A table of positions fixes a transformer's side or its frames, whatever its inputs declare. The last
#: suit text lines and streaming audio.
_LENGTHS = USUAL_LENGTHS, Lengths(256, 16_000, 128), Lengths(384, 16_000, 3000), Lengths(48, 512, 16)
_CALIBRATION_SEED = 1000  # after the seeds that measure
#: The samples that calibrate when the user asks for that, and the most that do otherwise, within a few seconds' effort.
_ASKED, _UNASKED, _FEWEST, _EFFORT = 96, 48, 8, 1e11


class Unbounded(DataError):
    """Values drawn for an input would set the size of a tensor."""


@dataclass(frozen=True, eq=False)
class Drawn:
    """Implements `Source`."""

    roles: Sequence[Role]
    signature: str | None
    workload: Workload
    effort: float = 1.0
    ranges: Sequence[PixelRange] = (UNIT,)  # those that are plausible, the likeliest first
    origin: str = ""  # where the range comes from, if there are pictures
    steps: int = 1  # of a stream, for each seed
    processor: Processor | None = None  # that turns a generated sound into the inputs, as it would a real one

    is_text: ClassVar[bool] = False

    @property
    def description(self) -> str:
        nouns = (noun for kind, noun in NOUNS.items() if any(role.kind == kind for role in self.roles))
        noun = NOUNS["waveform"] if self.processor else next(nouns) if self.is_realistic else "random inputs"
        text = f"generated {noun}"
        if self.workload.is_serial:
            text += " in a stream"
        if not self.origin:
            return text
        others = f"; may be {' or '.join(map(str, self.ranges[1:]))}" if self.ranges[1:] else ""
        return f"{text} from {self.ranges[0]} ({self.origin}{others})"

    @property
    def is_realistic(self) -> bool:
        return self.processor is not None or is_realistic(self.roles)

    @property
    def kinds(self) -> frozenset[str]:
        return frozenset(role.kind for role in self.roles)

    @property
    def doubts(self) -> list[str]:
        doubts = [f"the samples are {self.description}; give --image-range to be sure"] if self.ranges[1:] else []
        return doubts + [
            f"nothing says what values input '{role.port.name}' takes, so values of about 1 were generated. "
            "If real ones are unlike them, the model will be wrong; give --data"
            for role in self.roles
            if role.kind in ("spectrogram", "noise", "uniform") and role.port.dtype.kind == "f" and not self.processor
        ]

    @property
    def is_sure(self) -> bool:
        """Sound may be in any units, so only pictures and tokens are."""
        is_sound = self.processor is not None or any(role.kind == "waveform" for role in self.roles)
        return self.is_realistic and not self.doubts and not is_sound

    def to_measure(self, count: int) -> Samples:
        return self._samples(range(count), self.ranges[0])

    def calibration(self, is_asked: bool) -> Generated:
        """Pictures have the likeliest range alone. A few at a wrong one can outweigh the rest in every statistic."""
        count = _ASKED if is_asked else int(np.clip(_EFFORT / self.effort, _FEWEST, _UNASKED))
        return Generated(count, self.ranges[0].black, self.ranges[0].white) if self.origin else Generated(count)

    def to_calibrate(self, recorded: Generated) -> Samples:
        pixels = self.ranges[0]
        if recorded.black and self.origin:
            pixels = PixelRange(recorded.black, recorded.white)
            for role in self.roles:
                if role.kind == "picture" and len(pixels.black) not in (1, role.channels):
                    raise OptionError(
                        f"the recipe has pixel values for {len(pixels.black)} channels, not {role.channels}"
                    )
        return self._samples(range(_CALIBRATION_SEED, _CALIBRATION_SEED + recorded.samples), pixels)

    def _samples(self, seeds: range, pixels: PixelRange) -> Samples:
        """Each is drawn when it is first read."""
        for role in self.roles:
            feeds.check_storage(role.port.shape, role.port.dtype, role.port, "the model")
        spool, places = self._drawn

        def read(indices: Sequence[int]) -> Iterator[Sample]:
            for seed in indices:
                if (seed, pixels) not in places:
                    spool.append(self._draw(seed, pixels))
                    places[seed, pixels] = len(spool) - 1
                yield Sample((Call(self.signature, spool[places[seed, pixels]]),), None, f"generated #{seed}")

        steps = range(seeds.start * self.steps, seeds.stop * self.steps)
        return Samples(self.description, steps, read, self.workload, True, signature_of=lambda _: self.signature)

    def _draw(self, seed: int, pixels: PixelRange) -> dict[str, Array]:
        if self.processor is None:
            return drawing.draw(self.roles, seed, pixels)
        if (fed := drawing.processed_sound(self.processor, [role.port for role in self.roles], seed)) is None:
            raise ModelError("its preprocessor gives other shapes than it takes")
        return fed

    @cached_property
    def _drawn(self) -> tuple[Spool, dict[tuple[int, PixelRange], int]]:
        return Spool(), {}


def drawn_source(
    model: Model, entry: EntryPoint, options: SampleOptions, executor: Executor, workload: Workload
) -> Drawn:
    """Return a source at shapes that the float model runs on. If it runs on none that are tried, raise its error."""
    member, (entry, metadata) = member_for(model, entry), described(model, entry, options)
    roles = find_roles(member.layers, entry, metadata, options.sample_rate)
    _refuse_unbounded(roles, member.layers)
    sources = [Drawn(each, entry.signature, workload) for each in _attempts(roles)]
    if not workload.is_serial and processors.is_installed():
        with suppress(DataError):  # generated sound can do without settings that cannot be used
            processor = processors.sound_processor(options.export)
            sources[:0] = [Drawn(roles, entry.signature, workload, processor=processor)] if processor else []
    source = _first_that_runs(member, executor, sources)
    ranges, origin = pixel_ranges(member, source.roles, metadata, options, executor[entry.signature])
    return replace(source, ranges=ranges, origin=origin)


def plain_source(entry: EntryPoint, workload: Workload) -> Drawn:
    """Return the declared shapes with values from 0 to 1. They are unlike real inputs, but ask least of a model."""
    return Drawn([Role(port, "uniform") for port in entry.inputs], entry.signature, workload)


def phase_of(roles: Sequence[Role], signature: str | None) -> Phase:
    return Phase(signature, {role.port.name: role.port.shape for role in roles})


def _refuse_unbounded(roles: Sequence[Role], layers: Sequence[Layer]) -> None:
    """A trial of one sample says nothing of the memory that the next takes in such a model."""
    if not any(layer.sized_by for layer in layers):
        return
    readers = readers_by_label(layers)
    for role in roles:
        if layer := first_sized_by(role, readers):
            raise Unbounded(
                f"the values of input {role.port.name!r} set the size of '{layer.name}', "
                "so made-up ones could take any amount of memory; give samples with --data"
            )


def _first_that_runs(model: Model, executor: Executor, sources: Sequence[Drawn]) -> Drawn:
    """One without NaN in its outputs is preferred."""
    errors, with_nans = [], []
    for source in sources:
        try:
            refuse_too_large(model, [phase_of(source.roles, source.signature)])
            outputs = dry_run(model, executor, (sample := next(iter(source.to_measure(1)))).calls[0])
        except ModelError as error:
            errors.append(error)
            continue
        source = replace(source, effort=max(effort_of(model, source.workload.phases(sample)), 1))
        if not any(values.dtype.kind in "fc" and np.isnan(values).any() for values in outputs.values()):
            return source
        with_nans.append(source)
    if not with_nans:
        raise errors[0]
    return with_nans[0]


def _attempts(roles: Sequence[Role]) -> list[tuple[Role, ...]]:
    """Return the inputs' roles and shapes to try, from the likeliest guess to the safest."""
    guesses = (tuple(sized(role, lengths) for role in roles) for lengths in _LENGTHS)
    return list(dict.fromkeys([*guesses, tuple(roles), tuple(Role(role.port, "uniform") for role in roles)]))

"""Generated samples for the models of a bundle."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantizer.core.errors import DataError, ModelError
from quantizer.core.model import EntryPoint, Model
from quantizer.data.decoders.signatures import Undrivable, find_decoder
from quantizer.data.generators.pixel_range import PixelRange
from quantizer.data.generators.source import Source, open_source
from quantizer.data.options import SampleOptions
from quantizer.data.samples import Samples, joined
from quantizer.formats.containers.bundle import Bundle
from quantizer.formats.opening import entry_point, members_of
from quantizer.runtimes.engines import Runtime


def decoder_members(model: Model) -> set[str]:
    """The models of a bundle that run together as a language model."""
    try:
        decoder = find_decoder(model) if members_of(model) else None
    except Undrivable:
        return set()
    return {Bundle.owner(entry.signature or "") for entry in decoder.entries} if decoder else set()


def separate_entries(model: Model, signature: str | None) -> dict[str, EntryPoint]:
    """By member, where to run each of the others: at the signature that the user chose, or else at its first."""
    chosen, together = entry_point(model, signature), decoder_members(model)
    return {
        name: chosen if chosen in member.entry_points else member.entry_points[0]
        for name, member in members_of(model).items()
        if name not in together
    }


@dataclass(frozen=True, slots=True)
class Sources(Source):
    """As many samples for each model as one would get alone."""

    parts: Sequence[Source] = ()
    warnings: tuple[str, ...] = ()

    @property
    def description(self) -> str:
        return " and ".join(f"{part.description} for '{part.signature}'" for part in self.parts)

    def samples(self, seeds: range, pixel_range: PixelRange | None = None) -> Samples:
        parts = [part.samples(seeds, pixel_range) for part in self.parts]
        return joined(parts, self.description).with_warnings(*self.warnings)


def open_sources(model: Model, options: SampleOptions, runtime: Runtime) -> Sources | None:
    """None unless it is a bundle of several models that each run alone, and the user chose none of them."""
    if len(members_of(model)) < 2 or options.signature or decoder_members(model):
        return None
    parts, errors = [], {}
    for name, member in members_of(model).items():
        try:
            parts.append(open_source(member, member.entry_points[0], options, runtime))
        except (DataError, ModelError) as error:
            errors[name] = error
    if not parts:
        raise next(iter(errors.values()))
    warnings = tuple(f"no samples were generated for '{name}': {error}" for name, error in errors.items())
    return Sources((), None, parts=parts, warnings=warnings)

"""From a model to a source of generated samples that it runs on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from quantizer.core.errors import DataError, ModelError, QuantizerError
from quantizer.core.layers import Layer, readers_by_label
from quantizer.core.metadata import Normalization
from quantizer.core.model import EntryPoint, Model, Port
from quantizer.core.runner import Runner
from quantizer.data import pixels
from quantizer.data.generators import drawing
from quantizer.data.generators.pixel_range import UNIT, UNKNOWN, PixelRange, infer_ranges
from quantizer.data.generators.roles import Kind, Lengths, Role, find_roles, first_sized_by, sized
from quantizer.data.options import SampleOptions
from quantizer.data.samples import Samples
from quantizer.data.state import checked_state
from quantizer.formats.metadata import read_metadata
from quantizer.numerics import Array
from quantizer.runtimes.engines import Runtime

#: Tried in turn. The first are the usual ones, and the second suit text lines and streaming audio.
_LENGTHS = (Lengths(side=224, samples=16_000, sequence=64), Lengths(side=48, samples=512, sequence=16))
#: What a summary calls the samples, by the first of these kinds that the model takes.
_NOUNS: dict[Kind, str] = {
    "picture": "pictures", "waveform": "sounds", "spectrogram": "spectrograms", "tokens": "token sequences",
}  # fmt: skip
_RANGE_PICTURES = 3

Feeds = Mapping[str, Array]


class Unbounded(DataError):
    """Values drawn for an input would set the size of a tensor."""


@dataclass(frozen=True, slots=True)
class Source:
    roles: Sequence[Role]
    signature: str | None
    ranges: Sequence[PixelRange] = (UNIT,)  # those that are plausible, the likeliest first
    origin: str = ""  # where the range comes from, if there are pictures
    stateful: bool = False
    state: Mapping[str, str] = field(default_factory=dict)  # the output that is fed back into each input
    steps: int = 1  # of a stream, for each seed

    @property
    def kind(self) -> Kind:
        return next((kind for kind in _NOUNS if any(role.kind == kind for role in self.roles)), "noise")

    @property
    def noun(self) -> str:
        return f"generated {_NOUNS.get(self.kind, 'random inputs')}{' in a stream' * self.stateful}"

    @property
    def description(self) -> str:
        """Such as "generated pictures from 0 to 1 (as given)"."""
        if not self.origin:
            return self.noun
        others = f"; may be {' or '.join(map(str, self.ranges[1:]))}" * (len(self.ranges) > 1)
        return f"{self.noun} from {self.ranges[0]} ({self.origin}{others})"

    def samples(self, seeds: range, pixel_range: PixelRange | None = None) -> Samples:
        """Pictures have the likeliest range by default."""
        seeds = range(seeds.start * self.steps, seeds.stop * self.steps)
        drawn = drawing.draw_samples(self.roles, self.signature, seeds, pixel_range or self.ranges[0], self.description)
        return replace(drawn, stateful=self.stateful, state=self.state)


def open_source(model: Model, entry: EntryPoint, options: SampleOptions, runtime: Runtime) -> Source:
    with runtime.load(model) as executor:
        return find_source(model, entry, options, executor[entry.signature])


def plain_source(entry: EntryPoint) -> Source:
    """The declared shapes with values from 0 to 1. They are unlike real inputs, but ask the least of a model."""
    return Source([Role(port, "uniform") for port in entry.inputs], entry.signature)


def find_source(
    model: Model,
    entry: EntryPoint,
    options: SampleOptions,
    runner: Runner,
    try_out: Callable[[Feeds], Feeds] | None = None,
) -> Source:
    """`try_out` runs the float model, in place of `runner`. If nothing that is tried runs, its error is raised."""
    metadata = read_metadata(model)
    roles = find_roles(model.layers, entry, metadata, options.sample_rate)
    _refuse_unbounded(roles, model.layers)
    source = _first_that_runs(roles, entry.signature, try_out or runner.run)
    runner.reset()
    source = replace(source, stateful=options.stateful, state=checked_state(model.entry_points, options.state))
    role = next((role for role in source.roles if role.kind == "picture"), None)
    if role is None:
        return source
    stated = next(metadata.of(port) for port in entry.inputs if port.name == role.port.name).normalization
    if known := _known_range(role, options, stated):
        return replace(source, ranges=[known[0]], origin=known[1])
    return replace(source, ranges=_inferred_ranges(model.layers, source.roles, role, runner), origin="inferred")


def plausible_ranges(model: Model, entry: EntryPoint, port: Port) -> list[PixelRange]:
    """Return the ranges that the first layer allows for an input's pixels, the likeliest first."""
    with suppress(QuantizerError), Runtime().load(model) as executor:  # such as a missing kernel, which is no evidence
        roles = [sized(role, _LENGTHS[0]) for role in find_roles(model.layers, entry, read_metadata(model))]
        role = next((each for each in roles if each.port.name == port.name and each.kind == "picture"), None)
        if role and _first_activations(model.layers, port.label)[0]:
            return _inferred_ranges(model.layers, roles, role, executor[entry.signature])
    return UNKNOWN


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


def _first_that_runs(roles: Sequence[Role], signature: str | None, run: Callable[[Feeds], Feeds]) -> Source:
    """Without NaN in its outputs, if possible."""
    outcome: Source | ModelError | None = None
    for attempt in dict.fromkeys(_attempts(roles)):
        source = Source(attempt, signature)
        try:
            outputs = run(next(iter(source.samples(range(1)))).feeds)
        except ModelError as error:
            outcome = outcome or error
            continue
        if not any(values.dtype.kind in "fc" and np.isnan(values).any() for values in outputs.values()):
            return source
        outcome = outcome if isinstance(outcome, Source) else source
    if isinstance(outcome, Source):
        return outcome
    assert outcome is not None
    raise outcome


def _attempts(roles: Sequence[Role]) -> Iterator[tuple[Role, ...]]:
    """From the likeliest guess to the safest."""
    yield from (tuple(sized(role, lengths) for role in roles) for lengths in _LENGTHS)
    yield tuple(roles)
    yield tuple(Role(role.port, "uniform") for role in roles)


def _known_range(role: Role, options: SampleOptions, stated: Normalization | None) -> tuple[PixelRange, str] | None:
    """As for a folder of images."""
    ends = np.repeat(np.array([[0], [255]], np.float32), role.channels, axis=1)
    if options.scales_pixels:
        values, origin = pixels.scaled(ends, options), "as given"
    elif role.port.dtype.kind in "iu":
        values, origin = pixels.as_codes(ends, role.port), "by the input's type"
    elif stated and stated.channels in (1, role.channels):
        values, origin = pixels.normalized(ends, stated), "by the model's metadata"
    else:
        return None
    black, white = (values[:, :1] if (values == values[:, :1]).all() else values).tolist()
    return PixelRange(tuple(black), tuple(white)), origin


def _inferred_ranges(layers: Sequence[Layer], roles: Sequence[Role], role: Role, runner: Runner) -> list[PixelRange]:
    feeds = drawing.draw(roles, 0, UNIT)
    given = {each.port.label: feeds[each.port.name] for each in roles}
    first, label = _first_activations(layers, role.port.label)
    if first is None or runner.compute(label, given) is None:
        return UNKNOWN

    def respond(drawn: Array) -> Array:
        values = runner.compute(label, given | {role.port.label: drawn.astype(role.port.dtype)})
        assert values is not None
        return values

    pictures = [drawing.draw([role], seed, UNIT)[role.port.name] for seed in range(_RANGE_PICTURES)]
    return infer_ranges(respond, pictures, first.weights[0].channels)


def _first_activations(layers: Sequence[Layer], start: str) -> tuple[Layer | None, str]:
    """The first layer that weighs the picture, and what the next such layer reads of it: its result after any
    normalization and activation function."""
    reached, weighed, first = {start}, set[str](), None
    for layer in layers:
        is_product = layer.operand is not None or bool(layer.weights and layer.weights[0].kernel_axes)
        if first and is_product and (read := [label for label in layer.inputs if label in weighed]):
            return first, read[0]
        if first is None and is_product and not reached.isdisjoint(layer.inputs):
            # A product with so few channels converts colours, and was not trained.
            first = layer if layer.weights[0].channels > 4 else None
        for labels in (reached, weighed):
            if not labels.isdisjoint(layer.inputs) or layer is first:
                labels.update(layer.outputs)
    return None, start

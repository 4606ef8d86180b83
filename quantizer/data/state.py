"""The outputs that go back into inputs: those that `--state IN=OUT` names, and those that look like it."""

import itertools
from collections.abc import Iterator, Sequence

from quantizer.core.errors import OptionError
from quantizer.core.model import EntryPoint, Port
from quantizer.data.feeds import name_for, shape_text
from quantizer.data.layouts import fixed_sizes, squeezed
from quantizer.data.names import is_real, named_kind, words_of
from quantizer.data.options import State, state_names

_DIRECTIONS = {"in", "input", "inputs", "out", "output", "outputs", "new", "next", "prev", "previous", "old", "updated"}
_NEVER_STATE = {"mask", "ids", "image", "images", "length", "lengths", "position", "positions"}


def checked_state(entries: Sequence[EntryPoint], state: State | None) -> dict[str, str]:
    """By port name, the output that feeds each input. Every entry point that has the input must have the output."""
    pairs = {}
    for name, output in state_names(state).items():
        owners = [(entry, port) for entry in entries for port in entry.inputs if name_for(port, [name])]
        if not owners:
            raise _no_such("input", name, [port for entry in entries for port in entry.inputs])
        for entry, port in owners:
            source = next((each for each in entry.outputs if name_for(each, [output])), None)
            if source is None:
                raise _no_such("output", output, entry.outputs)
            if not _can_feed(source, port):
                raise OptionError(
                    f"--state cannot feed output {source.name!r}, {source.dtype} {shape_text(source)}, "
                    f"into input {port.name!r}, {port.dtype} {shape_text(port)}"
                )
            pairs[port.name] = source.name
    return pairs


def _no_such(end: str, name: str, ports: Sequence[Port]) -> OptionError:
    names = ", ".join(dict.fromkeys(port.name for port in ports))
    return OptionError(f"--state takes IN=OUT, but no {end} is named {name!r}; there are: {names}")


def _can_feed(output: Port, port: Port) -> bool:
    """A quantized port stands for real values. An output may declare no shape at all."""
    if len({"f" if each.quantization else each.dtype.kind for each in (output, port)}) > 1:
        return False
    sizes = zip(fixed_sizes(output), fixed_sizes(port), strict=False)
    return not output.shape or (
        len(output.shape) == len(port.shape) and all(a == b or None in (a, b) for a, b in sizes)
    )


def state_pairs(entry: EntryPoint) -> list[tuple[str, str]]:
    """Return the inputs and outputs that look like state: they have one shape, and other things go in and out."""
    found: dict[Port, Port] = {}
    for _, given, made in sorted(_possible_pairs(entry), key=lambda each: -each[0]):
        is_last = min(len(entry.inputs), len(entry.outputs)) <= len(found) + 1
        if given not in found and made not in found.values() and not is_last:
            found[given] = made
    return [(port.name, found[port].name) for port in entry.inputs if port in found]


def _possible_pairs(entry: EntryPoint) -> Iterator[tuple[float, Port, Port]]:
    """Yield each pair after how much its names suggest state. Where they say nothing, later ports are likelier."""
    words = {port: set(words_of(port)) for port in (*entry.inputs, *entry.outputs)}
    stems = {port: {word[0] if word in ("hn", "cn") else word for word in each} for port, each in words.items()}
    for (place, given), made in itertools.product(enumerate(entry.inputs), entry.outputs):
        if is_real(given) and is_real(made) and _same_shape(given, made) and not words[given] & _NEVER_STATE:
            named = sum(named_kind(port) == "state" for port in (given, made))
            shared = len(stems[given] & stems[made] - _DIRECTIONS)
            if named or shared or place:  # the first input is what the model works on, as in a filter
                yield 2 * named + shared + place / len(entry.inputs), given, made


def _same_shape(given: Port, made: Port) -> bool:
    if len(given.shape) != len(made.shape):
        return squeezed(given.shape) == squeezed(made.shape) != ()
    axes = zip(given.shape, made.shape, given.dynamic, made.dynamic, strict=True)
    return bool(given.shape) and all(a == b or all(free) for a, b, *free in axes)

"""Noticing that a model has state which the samples do not exercise. Its error can grow over a stream, unmeasured."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from quantizer.core.model import EntryPoint, Model, Port
from quantizer.core.quoting import state_options
from quantizer.data.samples import Samples
from quantizer.evaluation.profile import squeezed
from quantizer.formats.opening import entry_point
from quantizer.numerics import Array
from quantizer.runtimes.engines import Executor

_STATE_WORDS = {"state", "states", "hidden", "cell", "cache", "memory", "mem", "past", "present", "h", "c", "hn", "cn"}
_DIRECTIONS = {"in", "input", "inputs", "out", "output", "outputs", "new", "next", "prev", "previous", "old", "updated"}
_NEVER_STATE = {"mask", "ids", "image", "images", "length", "lengths", "position", "positions"}
_STEPS = 3  # a delay line may take a few to show in the outputs
_SHOWN = 4


class Remarks(NamedTuple):
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def unmeasured_state(model: Model, executor: Executor, samples: Samples) -> Remarks:
    if samples.decoder:  # its cache was carried
        return Remarks()
    warnings, notes = [], []
    for signature, own in samples.by_signature().items():
        pairs = [(a, b) for a, b in state_pairs(entry_point(model, signature)) if a not in samples.state]
        if pairs:
            options = state_options(pairs[:_SHOWN]) + " ..." * (len(pairs) > _SHOWN)
            warnings.append(
                f"output '{pairs[0][1]}' seems to be state that goes back into input '{pairs[0][0]}', but single steps "
                f"were measured, and error can grow over a stream. Give the samples in order, with {options}"
            )
        if not samples.stateful and _remembers(executor, own):
            notes.append("Each sample was run from a fresh state. If you keep the state, measure with --stateful.")
    return Remarks(tuple(dict.fromkeys(warnings)), tuple(dict.fromkeys(notes)))


def steps_through_variables(model: Model, executor: Executor, samples: Samples) -> bool:
    """Return whether the model takes a stream a step at a time, and keeps its state inside between the steps."""
    is_stepwise = any(layer.operator in _STEPWISE or "SEQUENCE" in layer.operator for layer in model.layers)
    return is_stepwise and _remembers(executor, samples) and not _reads_whole_sequences(model, executor, samples)


def state_pairs(entry: EntryPoint) -> list[tuple[str, str]]:
    """Inputs and outputs that look like state: they have one shape, and something else goes in and comes out."""
    found: dict[Port, Port] = {}
    for _, given, made in sorted(_possible_pairs(entry), key=lambda each: -each[0]):
        is_last = min(len(entry.inputs), len(entry.outputs)) <= len(found) + 1
        if given not in found and made not in found.values() and not is_last:
            found[given] = made
    return [(port.name, found[port].name) for port in entry.inputs if port in found]


def is_named_like_state(name: str) -> bool:
    return not _STATE_WORDS.isdisjoint(re.findall(r"[a-z]+", name.lower()))


def _possible_pairs(entry: EntryPoint) -> Iterator[tuple[float, Port, Port]]:
    """Each with how much its names suggest state. Where they say nothing, later ports are the likelier."""
    words = {port: set(re.findall(r"[a-z]+|\d+", port.name.lower())) for port in (*entry.inputs, *entry.outputs)}
    stems = {port: {word[0] if word in ("hn", "cn") else word for word in each} for port, each in words.items()}
    for (place, given), made in itertools.product(enumerate(entry.inputs), entry.outputs):
        is_real = all(port.dtype.kind == "f" or port.quantization for port in (given, made))
        if is_real and _same_shape(given, made) and not words[given] & _NEVER_STATE:
            named = sum(bool(words[port] & _STATE_WORDS) for port in (given, made))
            shared = len(stems[given] & stems[made] - _DIRECTIONS)
            if named or shared or not _is_data(given, entry, words[given]):
                yield 2 * named + shared + place / len(entry.inputs), given, made


def _is_data(port: Port, entry: EntryPoint, words: set[str]) -> bool:
    """The first input is what the model works on, as in a filter whose output has its shape."""
    return port is entry.inputs[0] and not words & _STATE_WORDS


def _same_shape(given: Port, made: Port) -> bool:
    if len(given.shape) != len(made.shape):
        return squeezed(given.shape) == squeezed(made.shape) != ()
    axes = zip(given.shape, made.shape, given.dynamic, made.dynamic, strict=True)
    return bool(given.shape) and all(a == b or all(free) for a, b, *free in axes)


def _remembers(executor: Executor, samples: Samples) -> bool:
    """Whether a sample's outputs depend on the samples before it."""
    signature, feeds = (first := next(iter(samples))).calls[-1]
    executor.reset()
    fresh = executor[signature].run(feeds)
    for sample in (first, *samples.spread(_STEPS)):
        executor[signature].run(sample.feeds)
    later = executor[signature].run(feeds)
    executor.reset()
    return any(_differs(value, later[name]) for name, value in fresh.items())


def _differs(first: Array, second: Array) -> bool:
    return not np.array_equal(first, second, equal_nan=first.dtype.kind == "f")


def _reads_whole_sequences(model: Model, executor: Executor, samples: Samples) -> bool:
    """A recurrent layer that takes many steps in one run is usually given a whole sequence, and then reset."""
    steps: list[int] = []
    signature, feeds = next(iter(samples)).calls[-1]
    taps = {layer.inputs[0] for layer in model.layers if "SEQUENCE" in layer.operator and layer.inputs}
    executor.reset()
    executor[signature].run(feeds, taps, lambda _, value: steps.append(value.size // max(value.shape[-1], 1)))
    executor.reset()
    return min(steps, default=1) > 1 and not any(layer.operator in _STEPWISE for layer in model.layers)


_STEPWISE = ("RNN", "LSTM", "SVDF", "ASSIGN_VARIABLE")

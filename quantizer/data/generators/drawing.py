"""Seeded samples for inputs whose roles are known."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from quantizer.core.model import Port
from quantizer.data import feeds
from quantizer.data.generators import tokens
from quantizer.data.generators.pictures import picture
from quantizer.data.generators.pixel_range import PixelRange
from quantizer.data.generators.spectrograms import spectrogram
from quantizer.data.generators.waveforms import waveform
from quantizer.data.processors import Processor
from quantizer.data.roles import Role
from quantizer.numerics import Array

_SECONDS = 2, 6  # about one spoken sentence
_MOST_DRAWN = 8  # for one input; a larger batch repeats them


def draw(roles: Sequence[Role], seed: int, pixels: PixelRange) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    filled = rng.uniform(0.25, 1.25) if any(role.kind == "mask" for role in roles) else 1
    made = {}
    for role in roles:
        port = role.port
        values = _values(role, roles, rng, pixels, filled) if math.prod(port.shape) else np.zeros(port.shape)
        if port.dtype.kind in "iu" and not port.quantization:
            limits = np.iinfo(port.dtype)
            values = np.clip(np.rint(values.astype(np.float64)), limits.min, limits.max)
        made[port.name] = feeds.feed(np.asarray(values), port, "a generated sample")
    return made


def processed_sound(processor: Processor, inputs: Sequence[Port], seed: int) -> dict[str, Array] | None:
    """Return the inputs for a few seconds of generated sound, or None if the processor makes none that fit."""
    rng = np.random.default_rng(seed)
    sound = waveform(rng, int(rng.uniform(*_SECONDS) * processor.rate), processor.rate)
    arrays = processor.feeds(sound, inputs)
    if arrays is None:
        return None
    return {port.name: feeds.feed(array, port, "a generated sample") for port, array in arrays.items()}


def _values(role: Role, roles: Sequence[Role], rng: Generator, pixels: PixelRange, filled: float) -> Array:
    """`filled` is the share of a sequence that is not padding."""
    port, shape = role.port, role.port.shape
    match role.kind:
        case "picture":
            return _laid_out(role, lambda *sizes: pixels.scale(picture(rng, *sizes)))
        case "waveform":
            time = int(np.argmax(shape))
            loudest = 32767 if port.dtype.kind == "i" and not port.quantization else 1
            return loudest * _tiled(shape, [time], lambda length: waveform(rng, length, role.rate))
        case "spectrogram":
            axes = sorted(
                range(len(shape)), key=lambda axis: (shape[axis] == 1, axis == role.channel_axis, -shape[axis])
            )
            axes = axes[:2]
            return _tiled(shape, axes, lambda frames, bands: spectrogram(rng, frames, bands))
        case "tokens":
            return tokens.token_ids(rng, shape, role.vocabulary) * tokens.padding_mask(shape, filled)
        case "mask":
            return tokens.padding_mask(shape, filled)
        case "causal mask":
            return tokens.causal_mask(shape)
        case "positions":
            return np.indices(shape)[-1] if shape else np.zeros(())
        case "length":
            sequences = [each.port.shape for each in roles if len(each.port.shape) > 1]
            return np.full(shape, max(sequences[0][1:]) if sequences else 1)
        case "sample rate":
            return np.full(shape, role.rate)
        case "zeros" | "uses cache":
            return np.zeros(shape)
        case "state":  # not zeros, which would hide the weights that multiply it
            return np.asarray(np.tanh(0.5 * rng.standard_normal(shape, np.float32)))
        case "noise" | "embeddings" | "encoded":
            return rng.standard_normal(shape, np.float32)
        case "uniform":
            return _uniform(role, rng)


def _laid_out(role: Role, make: Callable[[int, int, int], Array]) -> Array:
    """A picture input, from a function of height, width and channels."""
    shape = role.port.shape
    sides = [axis for axis in range(len(shape)) if axis != role.channel_axis][-2:]
    if role.channel_axis is None:
        return _tiled(shape, sides, lambda height, width: make(height, width, 1)[..., 0])
    return _tiled(shape, [*sides, role.channel_axis], make)


def _tiled(shape: tuple[int, ...], axes: Sequence[int], make: Callable[..., Array]) -> Array:
    """`make` fills the given axes, from their lengths. The other axes count what it makes."""
    inner, outer = [shape[axis] for axis in axes], [n for axis, n in enumerate(shape) if axis not in axes]
    items = [make(*inner) for _ in range(min(math.prod(outer), _MOST_DRAWN))]
    return np.moveaxis(np.resize(items, (*outer, *inner)), range(len(outer), len(shape)), axes)


def _uniform(role: Role, rng: Generator) -> Array:
    """Floats from 0 to 1, a quantized input's whole range, and only 0 and 1 for integers, which may be indices."""
    port = role.port
    if port.quantization:
        limits = np.iinfo(port.dtype)
        return rng.integers(limits.min, limits.max, port.shape, port.dtype, endpoint=True)
    if port.dtype.kind in "fc":
        return rng.random(port.shape, np.float32)
    return np.asarray(rng.integers(0, 2, port.shape) | tokens.padding_mask(port.shape, 0))

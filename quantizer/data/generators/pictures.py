"""Pictures with the statistics of photographs, by the "dead leaves" model.

Discs of random colour hide one another, and each octave of sizes covers the same area. That gives what a network's
layers respond to in a photograph and not in noise: flat regions, sharp edges, and the same look at every scale.
"""

import numpy as np
from numpy.random import Generator

from quantizer.numerics import Array

_LAYERS_PER_OCTAVE = 2
_GRAIN = 0.01


def picture(rng: Generator, height: int, width: int, channels: int) -> Array:
    """(height, width, channels), from 0 to 1. Exposure, contrast, colour and detail differ from one to the next."""
    leaves = _leaves(rng, height, width)
    count = int(leaves.max()) + 1
    # Colours differ more in brightness than in hue, as they do in nature.
    brightness = rng.normal(rng.normal(-0.15, 0.5), rng.uniform(0.6, 1.5), (count, 1))
    hues = rng.normal(rng.normal(0, 0.25, channels), rng.uniform(0.1, 0.6), (count, channels))
    values = (brightness + hues).astype(np.float32)[leaves]
    values += rng.uniform(0.1, 0.6) * _shading(rng, height, width)[..., None]
    values = _softened(1 / (1 + np.exp(-values)), rng.uniform(0.05, 0.3))
    values += _GRAIN * rng.random() * rng.standard_normal((height, width, 1), np.float32)
    clipped: Array = np.clip(values, 0, 1)
    return clipped


def _leaves(rng: Generator, height: int, width: int) -> Array:
    """The number of the disc that is on top at each pixel. Discs of one size lie on a grid, to be drawn at once."""
    top, depth = np.zeros((height, width), np.int32), np.zeros((height, width), np.float32)
    cell, count, fine_detail = float(max(height, width, 4)), 1, rng.uniform(0.75, 1)
    share = 0.8  # of the cells that hold a disc
    while cell >= 3:
        side = round(cell)
        rows, columns = height // side + 2, width // side + 2
        radius, y, x, level, luck = rng.random((5, rows, 1, columns, 1), np.float32)
        radius = (0.3 + 0.2 * radius) * side
        along = np.arange(side, dtype=np.float32) + 0.5
        down, across = along[:, None, None] - radius - y * (side - 2 * radius), along - radius - x * (side - 2 * radius)
        levels = (down**2 + across**2 < radius**2) * (level * (luck < share))
        numbers = np.broadcast_to(count + np.arange(rows * columns, dtype=np.int32).reshape(level.shape), levels.shape)
        up, left = rng.integers(side, size=2)
        levels, numbers = (a.reshape(rows * side, -1)[up : up + height, left : left + width] for a in (levels, numbers))
        np.copyto(top, numbers, where=levels > depth)
        np.maximum(depth, levels, out=depth)
        cell, count, share = cell / 2 ** (1 / _LAYERS_PER_OCTAVE), count + rows * columns, share * fine_detail
    return top


def _shading(rng: Generator, height: int, width: int) -> Array:
    """Light and texture: noise whose amplitude falls as 1/f, with a deviation of 1."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    frequency[0, 0] = np.inf
    field = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((height, width))) / frequency, (height, width))
    shading: Array = (field / (field.std() or 1)).astype(np.float32)
    return shading


def _softened(values: Array, blur: float) -> Array:
    padded = np.pad(values, ((1, 1), (1, 1), (0, 0)), "edge")
    padded = blur * (padded[:-2] + padded[2:]) + (1 - 2 * blur) * padded[1:-1]
    softened: Array = blur * (padded[:, :-2] + padded[:, 2:]) + (1 - 2 * blur) * padded[:, 1:-1]
    return softened

"""A quantized weight against the float one."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer.core.layers import Layer, Weight
from quantizer.core.progress import Progress
from quantizer.numerics import Array
from quantizer.numerics.snr import energies, snr_db

_COMPARED_ELEMENTS = 4096
_HISTOGRAM_ELEMENTS = 1 << 20
_MOST_LEVELS = 300
_MOST_BINS = 160


@dataclass(frozen=True, slots=True)
class WeightHistogram:
    """A weight in units of its scales, so that channels with different scales share one axis."""

    low: float
    high: float
    counts: tuple[int, ...]  # of the float values, in equal bins from `low` to `high`
    first_level: int
    level_counts: tuple[int, ...]  # of the stored values, for each code from `first_level`


def _rows(weight: Weight, values: Array | None = None) -> Array:
    return np.moveaxis(weight.load() if values is None else values, weight.channel_axis, 0).reshape(weight.channels, -1)


def _aligned(original: Weight, stored: Weight) -> tuple[Array, Array] | None:
    """Both as matrices with a row for each of the stored weight's channels, for the input that the stored one gets."""
    pair = _as_rows(original, stored)
    return pair and (stored.basis.of_weights(pair[0]), pair[1])


def _as_rows(original: Weight, stored: Weight) -> tuple[Array, Array] | None:
    """None if their shapes do not fit, even allowing that a converter transposed one."""
    if original.size != stored.size or not stored.size or not stored.shape:
        return None
    if original.shape == stored.shape and (original.channel_axis == stored.channel_axis or len(stored.shape) != 2):
        return _rows(stored, original.load()), _rows(stored)
    ours, theirs = _rows(original), _rows(stored)
    if ours.shape == theirs.shape:
        if original.shape == stored.shape:  # square, so only the values can tell whether it was transposed
            return max(ours, ours.T, key=lambda rows: _cosine(rows, theirs)), theirs
        return ours, theirs
    return (ours.T, theirs) if ours.T.shape == theirs.shape else None


def _cosine(first: Array, second: Array) -> float:
    places = np.linspace(0, first.size - 1, min(first.size, _COMPARED_ELEMENTS), dtype=np.int64)
    a, b = (np.nan_to_num(rows.flat[places]).astype(np.float64) for rows in (first, second))
    lengths = math.sqrt(a @ a) * math.sqrt(b @ b)
    return float(a @ b / lengths) if lengths else 0.0


def likeness(original: Weight, stored: Weight) -> float:
    """The cosine between them, from a few thousand elements."""
    pair = _aligned(original, stored)
    return _cosine(*pair) if pair else 0.0


def weight_pairs(layer: Layer, twin: Layer | None) -> list[tuple[Weight, Weight]]:
    is_alike = twin is not None and len(twin.weights) == len(layer.weights)
    return list(zip(layer.weights, twin.weights, strict=True)) if twin and is_alike else []


def weight_snrs(layers: Sequence[Layer], twins: Mapping[Layer, Layer], progress: Progress) -> dict[Layer, float | None]:
    """None for a layer that has no weights to compare."""

    @functools.cache
    def compared(original: Weight, stored: Weight) -> tuple[float, float] | None:
        pair = _aligned(original, stored)
        return pair and energies(*pair)

    found = {}
    for done, layer in enumerate(layers, 1):
        progress("Comparing weights", done, len(layers))
        sums = [each for pair in weight_pairs(layer, twins.get(layer)) if (each := compared(*pair))]
        found[layer] = snr_db(*map(sum, zip(*sums, strict=True))) if sums else None
    return found


def histogram(original: Weight, stored: Weight) -> WeightHistogram | None:
    """None for a weight that has no scales. A large one is drawn from evenly spaced rows."""
    pair = None if stored.scales is None else _aligned(original, stored)
    if pair is None or stored.scales is None:
        return None
    channels, columns = pair[1].shape
    count = stored.scales.size
    if count == 1 or (count % channels == 0 and columns % (count // channels) == 0):
        scales = np.broadcast_to(
            stored.scales.reshape(min(count, channels), -1, 1), (channels, max(count // channels, 1), 1)
        )
    elif count == columns:
        scales = np.broadcast_to(stored.scales.reshape(1, -1, 1), (channels, columns, 1))
    else:
        return None
    rows = slice(None, None, math.ceil(stored.size / _HISTOGRAM_ELEMENTS))
    with np.errstate(all="ignore"):
        real, coded = (
            side[rows].reshape(*scales[rows].shape[:2], -1) / scales[rows].astype(np.float32) for side in pair
        )
    usable = np.isfinite(real) & np.isfinite(coded)
    real, levels = real[usable], np.rint(coded[usable])
    if not real.size or np.abs(levels).max() > 1 << 16:
        return None
    first, last = int(levels.min()), int(levels.max())
    # Values far outside the codes' range were clipped. They gather in the end bins rather than squeeze the rest.
    margin = max(last - first, 4) / 2
    low = max(min(math.floor(real.min() + 0.5), first), first - margin) - 0.5
    high = min(max(math.ceil(real.max() - 0.5), last), last + margin) + 0.5
    counts = np.histogram(real.clip(low, high), min(_MOST_BINS, 16 + math.isqrt(real.size) // 2), (low, high))[0]
    level_counts = np.bincount((levels - first).astype(np.intp)).tolist() if last - first < _MOST_LEVELS else []
    return WeightHistogram(float(low), float(high), tuple(counts.tolist()), first, tuple(level_counts))

"""The values that a model takes for black and for white, inferred from its first layer.

Training, and batch normalization above all, fits that layer to its input. Over real pictures its channels are about
centred on zero, and they vary about as much as their biases do. So two measurements describe the input that it saw:

- the level of flat grey that brings the channels nearest to zero is the pixels' mean;
- how little the layer varies over pictures from 0 to 1 tells how much wider the true range is.

Each common range is scored by how likely it makes both.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer.numerics import Array


@dataclass(frozen=True, slots=True)
class PixelRange:
    """One value for all channels, or one for each."""

    black: tuple[float, ...]
    white: tuple[float, ...]

    def scale(self, picture: Array) -> Array:
        """From 0 to 1 with channels last, to this range."""
        black, white = np.array(self.black, np.float32), np.array(self.white, np.float32)
        scaled: Array = black + picture * (white - black)
        return scaled

    @property
    def span(self) -> float:
        return float(np.mean(self.white) - np.mean(self.black))

    @property
    def option(self) -> str:
        """The value of `--image-range` that gives it."""
        return str(self).replace(" to ", ",")

    def __str__(self) -> str:
        return f"{np.mean(self.black):.3g} to {np.mean(self.white):.3g}"


UNIT, SIGNED, BYTES = (PixelRange((low,), (high,)) for low, high in ((0, 1), (-1, 1), (0, 255)))
#: The last two are ImageNet's mean subtracted, with and without dividing by its deviation.
COMMON = (UNIT, SIGNED, BYTES, PixelRange((-2,), (2.44,)), PixelRange((-115,), (140,)))
UNKNOWN = [UNIT, SIGNED, BYTES]  # what is plausible where the model gives no evidence

_MEAN_PIXEL, _MEAN_SCATTER = 0.45, 0.15  # of the span; data sets differ in brightness
#: A layer's variation over its constant part, at the true range. On 25 public models, the median was 0.75 and the
#: deviation of its logarithm 0.35, which is rounded up here.
_VARIATION, _VARIATION_SCATTER = 0.75, 0.45
_PLAUSIBLE = 3.0  # in log-likelihood below the best range's: about 1 in 20
_GREYS = np.linspace(-1, 1.5, 11)
_ELEMENTS = 4096


def infer_ranges(respond: Callable[[Array], Array], pictures: Sequence[Array], channels: int) -> list[PixelRange]:
    """The plausible ranges, the likeliest first.

    `respond` gives the first layer's activations, of which there are `channels` kinds, for a picture. `pictures` run
    from 0 to 1.
    """

    def responses(inputs: Sequence[Array]) -> Array:
        rows = [respond(each.astype(np.float32)).reshape(-1) for each in inputs]
        picks = np.random.default_rng(0).integers(len(rows[0]), size=_ELEMENTS)
        return np.array([row[picks] for row in rows], np.float64)

    with np.errstate(all="ignore"):
        seen = responses(pictures)
        varying = seen.var(0, ddof=1).mean()
        span = _VARIATION * np.sqrt(np.maximum((seen**2).mean() / varying - 1, 0.01))
        unit = 255 if span > 16 else 1
        flat = responses([np.full_like(pictures[0], grey * unit) for grey in _GREYS])
        mean, error, bias = _centring_grey(flat, channels)
    # A layer without biases looks the same at every range.
    if not (math.isfinite(span + mean + error) and bias > 0.1 * math.sqrt(varying)):
        return UNKNOWN

    def surprise(each: PixelRange) -> float:
        scatter = math.hypot(error * unit, _MEAN_SCATTER * each.span)
        off_centre = (mean * unit - each.black[0] - _MEAN_PIXEL * each.span) / scatter
        return (off_centre**2 + (math.log(span / each.span) / _VARIATION_SCATTER) ** 2) / 2 + math.log(scatter)

    ranked = sorted(COMMON, key=surprise)
    return [each for each in ranked if surprise(each) <= surprise(ranked[0]) + _PLAUSIBLE]


def _centring_grey(flat: Array, channels: int) -> tuple[float, float, float]:
    """The grey that brings the activations nearest to zero, its standard error, and how far they then are from zero.

    The activation function is undone by extending each element's steepest stretch as a straight line.
    """
    slopes = np.diff(flat, axis=0) / np.diff(_GREYS)[:, None]
    steepest, element = np.abs(slopes).argmax(0), np.arange(flat.shape[1])
    slope = slopes[steepest, element]
    offset = flat[steepest, element] - slope * _GREYS[steepest]
    grey = -(offset * slope).sum() / (slope**2).sum()
    residue = ((offset + slope * grey) ** 2).mean()
    return float(grey), float(np.sqrt(residue / (slope**2).mean() / channels)), float(np.sqrt(residue))

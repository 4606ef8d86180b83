"""Noticing samples whose values are not in the range that the model takes."""

from collections.abc import Sequence

import numpy as np

from quantizer.core.model import Port
from quantizer.data import pixels
from quantizer.data.generators.black_and_white import plausible_ranges
from quantizer.data.generators.pixel_range import BYTES
from quantizer.data.layouts import as_picture, fixed_sizes, layout_of
from quantizer.data.readers.request import ReadRequest
from quantizer.data.samples import Samples
from quantizer.formats.opening import member_for
from quantizer.numerics import Array

CHECKED_SAMPLES = 16
# The usual pixel ranges (0 to 1, -1 to 1, ImageNet's, 0 to 255) differ by half of their width or more, while a
# calibrated range clips only rare outliers. These two lie in between.
_OVERSHOOT = 0.25  # of the range's width
_OUTLIER_SHARE = 0.01
_NARROWEST = 0.02  # of the range's width: about five of a byte's codes, where 0 to 1 for 0 to 255 takes one
#: The first layer tells the ranges of about 1 from those of about 255, which differ by 57 times or more, but no finer.
_WRONG_SCALE = 25
_SCALING = ("image_range", "image_mean", "image_std")

Span = tuple[float, float]


def with_ranges_checked(samples: Samples, request: ReadRequest) -> Samples:
    """Add a guess wherever the first samples of the request's signature seem to be at the wrong scale.

    The image options have the last word, so that a user can always overrule the model's evidence.
    """
    first = list(samples.select(samples.signature_positions()[request.entry.signature][:CHECKED_SAMPLES]))
    for port in request.entry.inputs:
        arrays = [
            each.feeds[port.name]
            for each in first
            if port.name in each.feeds and port.name not in request.workload.state
        ]
        if arrays := [values for values in arrays if values.size and values.dtype.kind == "f"]:
            low, high = min(float(each.min()) for each in arrays), max(float(each.max()) for each in arrays)
            found = f"{samples.source} gives input {port.name!r} values from {low:.4g} to {high:.4g}"
            doubt = _against_record(arrays, (low, high), port, request)
            if request.options.scales_pixels:
                samples = samples.with_warnings(f"{found}, but {doubt}") if doubt else samples
                doubt = _against_options(arrays, (low, high), port, request)
            elif not doubt and not port.quantization and not request.metadata.of(port).normalization:
                doubt = _against_weights(arrays[0], high - low, port, request)
            samples = samples.with_guesses(f"{found}, but {doubt}") if doubt else samples
    return samples


def _against_record(arrays: Sequence[Array], ends: Span, port: Port, request: ReadRequest) -> str | None:
    """Return how the values contradict the model's metadata, or else a quantized input's range."""
    normalization = request.metadata.of(port).normalization
    expected = normalization.range if normalization else pixels.real_range(port)
    if not expected or _suit(arrays, ends, expected, port):
        return None
    options = pixels.as_options(normalization) if normalization else "--image-range {:.4g},{:.4g}".format(*expected)
    cause = "the model's metadata says" if normalization else "it is quantized for"
    advice = f"give {options}" if port in request.as_bytes else "preprocess them as in production"
    if port not in request.as_bytes and layout_of(fixed_sizes(port)):
        advice += f" (image files and uint8 pixels take {options})"
    return f"{cause} {expected[0]:.4g} to {expected[1]:.4g}; {advice}"


def _against_options(arrays: Sequence[Array], ends: Span, port: Port, request: ReadRequest) -> str | None:
    """Return how pictures in float arrays, which the image options do not rescale, contradict those options."""
    picture = as_picture(arrays[0])
    if picture is None or request.used.issuperset(_SCALING):
        return None
    request.used.update(_SCALING)
    values = pixels.scaled(np.full((picture.shape[-1], 2), [0, 255]).T, request.options)
    if _suit(arrays, ends, (values.min(), values.max()), port):
        return None
    return f"--image-range says {values.min():.4g} to {values.max():.4g}; float arrays are not rescaled, so scale them"


def _against_weights(example: Array, span: float, port: Port, request: ReadRequest) -> str | None:
    """Return how pictures contradict the ranges that the model's first layer allows."""
    if as_picture(example) is None or request.used.issuperset(_SCALING):  # image files have been scaled by those
        return None
    ranges = plausible_ranges(member_for(request.model, request.entry), request.entry, port)
    if port in request.as_bytes and span > 1 and ranges != [BYTES]:
        return (
            f"those are uint8 pixels, which were not rescaled, and the model may take {' or '.join(map(str, ranges))}. "
            "Say which with --image-range, which is 0,255 if they are right as they are"
        )
    if span and all(max(span / each.span, each.span / span) > _WRONG_SCALE for each in ranges):
        return (
            f"the model's first layer fits pixels from {' or '.join(map(str, ranges))}. Scale them as in production "
            "or, if they are right, give their range with --image-range"
        )
    return None


def _suit(arrays: Sequence[Array], ends: Span, expected: Span, port: Port) -> bool:
    """Return whether hardly any values lie far outside the expected range, and they make use of it."""
    margin = _OVERSHOOT * (expected[1] - expected[0])
    outside = [np.mean(np.isfinite(x) & ((x < expected[0] - margin) | (x > expected[1] + margin))) for x in arrays]
    return np.mean(outside) <= _OUTLIER_SHARE and not _is_narrow(ends, expected, port)


def _is_narrow(found: Span, expected: Span, port: Port) -> bool:
    """Whether the values take up next to none of the range, or are pixels from 0 to 1 where those can be negative."""
    (low, high), width = found, expected[1] - expected[0]
    if 0 < high - low < _NARROWEST * width:
        return True
    # A 16-bit input has no zero point, so its range is symmetric whatever it was calibrated on.
    is_signed = expected[0] < -_OVERSHOOT * width and not (port.quantization and port.dtype.itemsize > 1)
    layout = layout_of(fixed_sizes(port))
    return bool(layout and layout.channel_axis is not None and is_signed and 0 <= low < 0.1 and 0.9 < high <= 1)

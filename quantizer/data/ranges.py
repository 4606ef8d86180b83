"""Noticing samples whose values are not in the range that the model takes."""

from collections.abc import Collection, Sequence

import numpy as np

from quantizer.core.metadata import Metadata
from quantizer.core.model import EntryPoint, Port
from quantizer.data import pixels
from quantizer.data.layouts import fixed_sizes, layout_of
from quantizer.data.samples import Samples
from quantizer.numerics import Array

CHECKED_SAMPLES = 16
# The usual pixel ranges (0 to 1, -1 to 1, ImageNet's, 0 to 255) differ by half of their width or more, while a
# calibrated range clips only rare outliers. These two lie in between.
_OVERSHOOT = 0.25  # of the range's width
_OUTLIER_SHARE = 0.01
_NARROWEST = 0.02  # of the range's width: about five of a byte's codes, where 0 to 1 for 0 to 255 takes one


def range_warnings(
    samples: Samples, entry: EntryPoint, metadata: Metadata | None = None, as_bytes: Collection[Port] = ()
) -> list[str]:
    """Where the entry point's first samples contradict its metadata, or else a quantized input's range.

    `as_bytes` fills, as the samples are read, with the inputs that are given uint8 pictures as they are.
    """
    recorded = {port: (metadata or Metadata()).of(port).normalization for port in entry.inputs}
    seen: dict[Port, list[tuple[float, float, float]]] = {}
    for sample in samples.select(range(min(len(samples), CHECKED_SAMPLES))):
        for port, normalization in recorded.items():
            values = sample.feeds.get(port.name)
            if values is not None and values.size and values.dtype.kind == "f" and port.name not in samples.state:
                expected = normalization.range if normalization else real_range(port)
                seen.setdefault(port, []).append(_summary(values, expected))
    warnings = []
    for port, summaries in seen.items():
        lows, highs, outside = np.array(summaries).T
        low, high, normalization = lows.min(), highs.max(), recorded[port]
        found = f"{samples.source} gives input {port.name!r} values from {low:.4g} to {high:.4g}"
        expected = normalization.range if normalization else real_range(port)
        if expected and (outside.mean() > _OUTLIER_SHARE or _is_narrow((low, high), expected, port)):
            options = (
                pixels.as_options(normalization) if normalization else "--image-range {:.4g},{:.4g}".format(*expected)
            )
            cause = "the model's metadata says" if normalization else "it is quantized for"
            advice = f"give {options}" if port in as_bytes else "preprocess them as in production"
            if port not in as_bytes and layout_of(fixed_sizes(port)):
                advice += f" (image files and uint8 pixels take {options})"
            warnings.append(f"{found}, but {cause} {expected[0]:.4g} to {expected[1]:.4g}; {advice}")
        elif not expected and port in as_bytes and high > 1:
            warnings.append(
                f"{found}: uint8 pixels, which were not rescaled. Say what the model takes with --image-range: "
                "0,1 or -1,1, or 0,255 if they are right as they are"
            )
    return warnings


def real_range(port: Port) -> tuple[float, float] | None:
    """The values that a quantized input's codes stand for."""
    if not port.quantization:
        return None
    (scale, zero_point), limits = port.quantization, np.iinfo(port.dtype)
    return (limits.min - zero_point) * scale, (limits.max - zero_point) * scale


def lies_within(inner: Sequence[float], outer: Sequence[float]) -> bool:
    margin = _OVERSHOOT * (outer[1] - outer[0])
    return outer[0] - margin <= inner[0] and inner[1] <= outer[1] + margin


def _summary(values: Array, expected: tuple[float, float] | None) -> tuple[float, float, float]:
    """The lowest, the highest, and the share that is far outside the expected range."""
    outside = 0.0
    if expected:
        margin = _OVERSHOOT * (expected[1] - expected[0])
        outside = float(
            np.mean(np.isfinite(values) & ((values < expected[0] - margin) | (values > expected[1] + margin)))
        )
    return float(values.min()), float(values.max()), outside


def _is_narrow(found: tuple[float, float], expected: tuple[float, float], port: Port) -> bool:
    """Whether the values take up next to none of the range, or are pixels from 0 to 1 where those can be negative."""
    (low, high), width = found, expected[1] - expected[0]
    if 0 < high - low < _NARROWEST * width:
        return True
    # A 16-bit input has no zero point, so its range is symmetric whatever it was calibrated on.
    is_signed = expected[0] < -_OVERSHOOT * width and not (port.quantization and port.dtype.itemsize > 1)
    layout = layout_of(fixed_sizes(port))
    return bool(layout and layout.channel_axis is not None and is_signed and 0 <= low < 0.1 and 0.9 < high <= 1)

"""Where the marks of the page's charts go, in the units of an SVG viewBox."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from quantizer.core.curve import Curve, CurvePoint
from quantizer.evaluation.weights import WeightHistogram
from quantizer.numerics.snr import SNR_LIMIT_DB
from quantizer.report.findings import LayerReport
from quantizer.report.words import size_text

_MOST_MARKS = 240
_SHOWN_DB = (-20.0, 100.0)


@dataclass(frozen=True, slots=True)
class Axis:
    """Maps values from `low` to `high` onto coordinates from `start` to `end`, holding those outside at the edge."""

    low: float
    high: float
    start: float
    end: float
    ticks: Sequence[tuple[float, str]] = ()

    def __call__(self, value: float) -> float:
        part = (value - self.low) / (self.high - self.low)
        return round(self.start + min(max(part, 0), 1) * (self.end - self.start), 1)


def _step(span: float, count: int) -> float:
    power = 10.0 ** math.floor(math.log10(span / count))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * count >= span)


def _axis(values: Iterable[float], start: float, end: float, text: Callable[[float], str] = "{:g}".format) -> Axis:
    """One that runs between round numbers, with a tick at each."""
    ordered = sorted(values)
    low, high = ordered[0], ordered[-1]
    margin = (high - low) / 40 or abs(high) / 10 or 1
    step = _step(high - low + 2 * margin, 6)
    first, last = math.floor((low - margin) / step), math.ceil((high + margin) / step)
    first = max(first, 0) if low >= 0 else first
    return Axis(first * step, last * step, start, end, [(n * step, text(n * step)) for n in range(first, last + 1)])


def _line(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in points)


@dataclass(frozen=True, slots=True)
class DepthChart:
    x: Axis
    y: Axis
    cumulative: str
    marks: Sequence[LayerReport]
    group: int  # how many layers each mark stands for


def depth_chart(layers: Sequence[LayerReport]) -> DepthChart | None:
    """In a deep model, each mark is the worst of a run of layers."""
    ordered = sorted(layers, key=lambda layer: layer.position)
    group = math.ceil(len(ordered) / _MOST_MARKS) or 1

    def worst(figure: Callable[[LayerReport], float | None]) -> list[tuple[float, LayerReport]]:
        lossy = [(value, layer) for layer in ordered if (value := figure(layer)) is not None and value < SNR_LIMIT_DB]
        runs = itertools.groupby(lossy, lambda pair: pair[1].position // group)
        return [min(run, key=lambda pair: pair[0]) for _, run in runs]

    local, cumulative = worst(lambda layer: layer.local_snr_db), worst(lambda layer: layer.cumulative_snr_db)
    if not local and not cumulative:
        return None
    step = max(1, round(_step(len(ordered), 12)))
    ticks = [(n - 1, f"{n:,}") for n in sorted({1, *range(step, len(ordered) + 1, step)})]
    x = Axis(-0.5, len(ordered) - 0.5, 52, 976, ticks)
    y = _axis([min(max(value, _SHOWN_DB[0]), _SHOWN_DB[1]) for value, _ in local + cumulative], 250, 12)
    line = _line((x(layer.position), y(value)) for value, layer in cumulative)
    return DepthChart(x, y, line, [layer for _, layer in local], group)


@dataclass(frozen=True, slots=True)
class CurveChart:
    x: Axis
    y: Axis
    estimated: str
    measured: Sequence[CurvePoint]


def curve_chart(curve: Curve | None) -> CurveChart | None:
    if curve is None:
        return None
    points = [point for point in (*curve.points, curve.chosen) if point and math.isfinite(point.value)]
    # The SNR of a model left as it was is the limit, which would flatten the rest of the curve.
    values = [point.value for point in points if abs(point.value) != SNR_LIMIT_DB] or [p.value for p in points]
    if not points:
        return None
    sizes = [point.bytes for point in points]
    x = _axis(sizes if curve.max_bytes is None else [*sizes, curve.max_bytes], 52, 970, size_text)
    y = _axis(values if curve.min_value is None else [*values, curve.min_value], 250, 12)
    guesses = sorted((point.bytes, point.value) for point in curve.points if not point.measured)
    line = _line(dict.fromkeys((x(size), y(value)) for size, value in guesses))
    return CurveChart(x, y, line, [point for point in curve.points if point.measured])


def time_curve(curve: Curve | None) -> Curve | None:
    """The same models, with their time in place of their accuracy."""

    def timed(point: CurvePoint) -> CurvePoint:
        return CurvePoint(point.bytes, point.latency or 0.0, point.is_timed)

    if curve is None or curve.chosen is None or curve.chosen.latency is None:
        return None
    points = tuple(timed(point) for point in curve.points if point.latency is not None)
    return Curve("Time over float", points, timed(curve.chosen), curve.max_latency, curve.max_bytes)


@dataclass(frozen=True, slots=True)
class HistogramChart:
    x: Axis
    outline: str
    stems: Sequence[tuple[float, float]]
    is_dense: bool  # too many levels to draw each with a head
    zero_share: float | None


def histogram_chart(histogram: WeightHistogram) -> HistogramChart:
    """Float values and stored levels are drawn as densities, so that they match where nothing but rounding happened."""
    last = histogram.first_level + len(histogram.level_counts) - 1
    ends = {histogram.first_level, 0, last} if histogram.level_counts else {0}
    apart = (histogram.high - histogram.low) / 10
    ticks = [(n, str(n)) for n in sorted(ends) if histogram.low <= n <= histogram.high and (n == 0 or abs(n) > apart)]
    x = Axis(histogram.low, histogram.high, 16, 304, ticks)
    width = (histogram.high - histogram.low) / len(histogram.counts)
    densities = [count / width for count in histogram.counts]
    # Each channel's largest weight lands on the largest code. Such a spike must not flatten the rest.
    top = max(*histogram.level_counts[1:-1], sorted(densities)[-3], 1)
    y = Axis(0, top * 1.05, 110, 6)
    corners = [
        (x(histogram.low + (n + side) * width), y(value)) for n, value in enumerate(densities) for side in (0, 1)
    ]
    stems = [(x(histogram.first_level + n), y(count)) for n, count in enumerate(histogram.level_counts)]
    zeros = histogram.level_counts[-histogram.first_level] if histogram.first_level <= 0 <= last else None
    zero_share = None if zeros is None else zeros / sum(histogram.level_counts)
    return HistogramChart(
        x, _line([(x.start, y.start), *corners, (x.end, y.start)]), stems, len(stems) > 40, zero_share
    )

"""Size against accuracy."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CurvePoint:
    bytes: int
    value: float
    measured: bool = False
    latency: float | None = None  # over the float model's
    is_timed: bool = False  # whether `latency` was measured


@dataclass(frozen=True, slots=True)
class Curve:
    """Size against accuracy, as a budget search saw it. Higher values are better."""

    measure: str  # what the values are, with their unit: "SNR (dB)"
    points: tuple[CurvePoint, ...]
    chosen: CurvePoint | None = None
    min_value: float | None = None
    max_bytes: int | None = None
    max_latency: float | None = None

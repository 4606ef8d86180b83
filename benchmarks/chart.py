"""The README's chart of size against accuracy, as SVG."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.cells import Cell, brief
from benchmarks.jobs import Figures, Job
from benchmarks.tables import MOBILENET, SMOLLM2
from benchmarks.tools import LLAMA_CPP, NNCF, ONNXRUNTIME, OURS

_COLOURS = {OURS: "#0072b2", LLAMA_CPP: "#e69f00", NNCF: "#009e73", ONNXRUNTIME: "#cc79a7"}
_PANEL, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 320, 64, 24, 44, 52


class Panel(NamedTuple):
    title: str
    rows: Sequence[Sequence[Job]]
    megabytes: Sequence[float]  # the ticks across
    measure: str
    ticks: Sequence[float]  # from the bottom to the top
    value: Callable[[Figures], float]
    scale: Callable[[float], float] = float


_PANELS = (
    Panel(
        "SmolLM2-135M",
        SMOLLM2,
        range(60, 161, 20),
        "KL divergence",
        (1, 0.3, 0.1, 0.03, 0.01, 0.003),
        lambda x: x["kl_last_64"],
        math.log,
    ),
    Panel(
        "MobileNetV3-Small, full int8",
        MOBILENET,
        range(2, 6),
        "top-1 accuracy, %",
        range(0, 101, 20),
        lambda x: 100 * x["top1"],
    ),
)


def chart(results: Mapping[str, Figures]) -> str:
    width = _PANEL * len(_PANELS)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {_HEIGHT}" style="font: 12px sans-serif">',
        f'<rect width="{width}" height="{_HEIGHT}" fill="white"/>',
        *(line for at, panel in enumerate(_PANELS) for line in _drawn(panel, at * _PANEL, results)),
        "</svg>\n",
    ]
    return "\n".join(lines)


def _drawn(panel: Panel, start: int, results: Mapping[str, Figures]) -> Iterator[str]:
    left, right, bottom = start + _LEFT, start + _PANEL - _RIGHT, _HEIGHT - _BOTTOM

    def across(size: float) -> float:
        return left + (right - left) * (size - panel.megabytes[0]) / (panel.megabytes[-1] - panel.megabytes[0])

    def down(value: float) -> float:
        low, high = panel.scale(panel.ticks[0]), panel.scale(panel.ticks[-1])
        return bottom + (_TOP - bottom) * (panel.scale(value) - low) / (high - low)

    yield _text(left, 24, panel.title, "start", 'font-weight="bold"')
    for tick in panel.ticks:
        yield f'<path d="M{left} {down(tick):.0f}H{right}" stroke="#ddd"/>'
        yield _text(left - 8, down(tick) + 4, f"{tick:g}", "end")
    yield from (_text(across(tick), bottom + 18, f"{tick:g}") for tick in panel.megabytes)
    yield _text((left + right) / 2, bottom + 38, "file size, MB")
    yield _text(-(_TOP + bottom) / 2, start + 18, panel.measure, extra='transform="rotate(-90)"')
    for jobs in panel.rows:
        if (figures := Cell(jobs, brief).figures(results)) and "fails" not in figures:
            x, y, colour = across(figures["bytes"] / 1e6), down(panel.value(figures)), _COLOURS[jobs[0].tool]
            yield f'<circle cx="{x:.0f}" cy="{y:.0f}" r="6" fill="{colour}"/>'
            yield _text(x, y - 11, jobs[0].tool)


def _text(x: float, y: float, text: str, anchor: str = "middle", extra: str = 'fill="#222"') -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {extra}>{text}</text>'

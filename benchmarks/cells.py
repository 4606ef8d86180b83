"""What a table is made of, and how figures are worded in it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.jobs import Figures, Job, Race

#: A recipe that does not suit a model leaves most of it in float, so the best is sought among those near the smallest.
_NEAR_SMALLEST = 1.25
Show = Callable[[Figures], str]


@dataclass(frozen=True)
class Cell:
    """Shows the figures of one job or, of several, those of the most accurate."""

    jobs: Sequence[Job | Race]
    show: Show

    def figures(self, results: Mapping[str, Figures]) -> Figures | None:
        """Return them with the job's options, or None if a job has not been run."""
        if any(job.key not in results for job in self.jobs):
            return None
        found = [results[job.key] | {"options": job.options} for job in self.jobs]
        working = [each for each in found if "fails" not in each]
        if len(working) < 2:
            return (working or found)[0]
        limit = _NEAR_SMALLEST * min(each["bytes"] for each in working)
        return max((each for each in working if each["bytes"] <= limit), key=closeness)

    def text(self, results: Mapping[str, Figures]) -> str:
        if (figures := self.figures(results)) is None:
            return "not run"
        if "fails" in figures:
            return "fails"
        return self.show(figures) + (" (stand-in data)" if "is_stand_in" in figures else "")


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]

    @property
    def jobs(self) -> list[Job | Race]:
        return [job for row in self.rows for cell in row if isinstance(cell, Cell) for job in cell.jobs]

    def markdown(self, results: Mapping[str, Figures]) -> str:
        rows = [[cell if isinstance(cell, str) else cell.text(results) for cell in row] for row in self.rows]
        lines = (f"| {' | '.join(row)} |" for row in (self.header, ["---"] * len(self.header), *rows))
        return "\n".join(line.replace("|  |", "| |") for line in lines)


def closeness(figures: Figures) -> float:
    """Return what grows as a result comes nearer to the float model."""
    return float(-figures["kl"] if "kl" in figures else figures["snr_db"])


def ratio(figures: Figures) -> str:
    return f"{figures['bytes'] / figures['float_bytes']:.3f}"


def megabytes(figures: Figures) -> str:
    return f"{figures['bytes'] / 1e6:.1f} MB"


def error(figures: Figures) -> str:
    if "kl" in figures:
        return f"KL {figures.get('kl_last_64', figures['kl']):.3f}"
    return f"{figures['snr_db']:.1f} dB"


def task(figures: Figures, prefix: str = "") -> str:
    if "top1" in figures:
        return f"{figures[f'{prefix}top1']:.1%} top-1"
    if "wer" in figures:
        return f"{figures[f'{prefix}wer']:.1%} WER"
    return f"perplexity {figures[f'{prefix}perplexity']:.1f}" if "perplexity" in figures else ""


def in_float(figures: Figures) -> str:
    return ", ".join(filter(None, (f"{figures['float_bytes'] / 1e6:.1f} MB", task(figures, "float_"))))


def accuracy(figures: Figures) -> str:
    return ", ".join(filter(None, (error(figures), task(figures))))


def brief(figures: Figures) -> str:
    return f"{ratio(figures)}, {error(figures)}"


def scored(figures: Figures) -> str:
    return f"{ratio(figures)}, {accuracy(figures).removesuffix(' top-1')}"


def time(figures: Figures) -> str:
    return "" if figures["time_ratio"] is None else f"{figures['time_ratio']:.2f}"


def cpu(figures: Figures) -> str:
    return f"{figures['cpu_seconds']:.{0 if figures['cpu_seconds'] > 1 else 1}f} s"


def claim(figures: Figures) -> str:
    figure = f"KL {figures['claimed_kl']:.3f}" if "claimed_kl" in figures else f"{figures['claimed_snr_db']:.1f} dB"
    return "no evidence" if figures["evidence"] == "none" else f"{figures['quality']}, {figure}"


def settings(figures: Figures) -> str:
    return code(figures["options"])


def code(options: str) -> str:
    return f"`{options}`" if options else "none"

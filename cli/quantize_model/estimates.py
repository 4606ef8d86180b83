"""What the progress display says: the stage, the task, and the time left where the pace so far shows it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from quantizer.core.progress import STAGES, Stage
from quantizer.report.words import size_text

_LEAST_SECONDS = 1.0  # a pace taken over less says little


@dataclass(frozen=True)
class _Pace:
    """Since the first report of a task or a stage, as what came before that took an unknown time."""

    started: float
    first: int
    updated: float
    done: int
    total: int

    def left(self, now: float) -> float | None:
        """None too when the estimate has run out and the work has not."""
        spent = self.updated - self.started
        if self.done <= self.first or spent < _LEAST_SECONDS:
            return None
        seconds = spent * (self.total - self.done) / (self.done - self.first) - (now - self.updated)
        return seconds if seconds > 0 else None


def _advanced(pace: _Pace | None, now: float, done: int, total: int) -> _Pace:
    if pace and pace.total == total and pace.done <= done and pace.done < total:
        return replace(pace, updated=now, done=done)
    return _Pace(now, done, now, done, total)


class Estimates:
    """One thread writes and the display's reads, so each update replaces one value whole."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._start = clock, clock()
        self._paces: dict[str, _Pace] = {}  # by name, since an inner task takes turns with the outer one
        self._task: tuple[str, _Pace] | None = None
        self._stage: tuple[Stage, _Pace] | None = None

    @property
    def elapsed(self) -> float:
        return self._clock() - self._start

    def advance(self, task: str, done: int, total: int) -> None:
        self._paces[task] = _advanced(self._paces.get(task), self._clock(), done, total)
        self._task = task, self._paces[task]

    def enter(self, stage: Stage) -> None:
        pace = self._stage[1] if self._stage and self._stage[0].name == stage.name else None
        self._stage, self._task = (stage, _advanced(pace, self._clock(), stage.tried, stage.most or 0)), None
        self._paces.clear()

    def task(self) -> tuple[str, float, str] | None:
        """Its name, the share that is done, and the time left."""
        if not (current := self._task):
            return None
        name, pace = current
        left = pace.left(self._clock())
        return name, pace.done / (pace.total or 1), f"about {duration(left)} left" if left else ""

    def search_lines(self) -> list[str]:
        if not (current := self._stage):
            return []
        stage, pace = current
        line = f"Stage {STAGES.index(stage.name) + 1} of {len(STAGES)}, {stage.name}"
        if stage.most and stage.tried < stage.most > 1:
            line += f" ({stage.tried + 1} of up to {stage.most})"
        times = f"{duration(self.elapsed)} so far"
        if left := pace.left(self._clock()):
            times += f"; up to about {duration(left)} left in {'all' if stage.is_last else 'this stage'}"
        if stage.best_bytes is None:
            return [line, times]
        return [line, times, f"Best so far: {size_text(stage.best_bytes)}, within the budget. Ctrl-C offers it"]


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"

"""How long work reports its progress."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, get_args, runtime_checkable

#: Called with what is being done, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]

StageName = Literal["preparing", "ranking layers", "trying candidates", "refining the best"]
STAGES: tuple[StageName, ...] = get_args(StageName)


def silent(task: str, done: int, total: int) -> None:
    """Progress that goes nowhere."""


@dataclass(frozen=True, slots=True)
class Stage:
    """Where a budget search is. The tasks that follow belong to it."""

    name: StageName
    tried: int = 0  # the models that this stage has finished
    most: int | None = None  # how many it should need at most, if that can be told
    is_last: bool = False
    best_bytes: int | None = None  # of the best model so far that meets the budget


@runtime_checkable
class Staged(Protocol):
    """A Progress that follows the search as well as its tasks."""

    def enter(self, stage: Stage) -> None: ...


def announce(progress: Progress, stage: Stage) -> None:
    if isinstance(progress, Staged):
        progress.enter(stage)


class OutOfTime(BaseException):
    """A search's time limit has passed. Like KeyboardInterrupt, it is no error for the work that it ends to handle."""


class Deadline:
    """A Progress that passes reports on to another and, while it is armed, raises OutOfTime once its time is up."""

    def __init__(self, progress: Progress, seconds: float | None) -> None:
        self._progress, self._end, self.is_armed = progress, time.monotonic() + (seconds or math.inf), False

    def __call__(self, task: str, done: int, total: int) -> None:
        self._check()
        self._progress(task, done, total)

    def enter(self, stage: Stage) -> None:
        self._check()
        announce(self._progress, stage)

    def _check(self) -> None:
        if self.is_armed and time.monotonic() > self._end:
            raise OutOfTime

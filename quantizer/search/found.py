"""What a run came to. Kept apart from the search, which a run without samples does not import."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from quantizer.core.check import Check
from quantizer.pipeline.job import Job
from quantizer.pipeline.rewriting import Built

if TYPE_CHECKING:
    from quantizer.evaluation.measure import Measurement
    from quantizer.search.curve import Curve


@dataclass(frozen=True)
class Found:
    built: Built
    measurement: "Measurement | None" = None
    curve: "Curve | None" = None
    warnings: tuple[str, ...] = ()
    miss: str = ""  # how the budget is missed, if it is
    notes: tuple[str, ...] = ()
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # that tensors were clipped to
    timed_ratio: float | None = None  # its time over the float model's, if that was measured
    check: Check | None = None  # in place of `measurement`, where the samples were generated
    job: Job | None = None  # the one that built it, if that is not the one that was given
    #: Whether Ctrl-C ended the search. It also ends LiteRT's processes, so the job's executors must not be run again.
    is_interrupted: bool = False

    def with_note(self, note: str) -> "Found":
        return replace(self, notes=(*self.notes, note))

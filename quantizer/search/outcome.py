"""The model that a run chose, with its measurements and its verdict. It imports none of the search that makes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantizer.core.curve import Curve
from quantizer.core.timing import Latency
from quantizer.core.verdict import UNCHECKED, Verdict
from quantizer.formats.opening import name_of_entry
from quantizer.pipeline.job import Job
from quantizer.pipeline.rewriting import Built
from quantizer.pipeline.stages import build

if TYPE_CHECKING:
    from quantizer.evaluation.findings import Finding


@dataclass(frozen=True)
class Outcome:
    job: Job  # the one that built it
    built: Built
    verdict: Verdict
    findings: tuple[Finding, ...] = ()  # for each workload
    curve: Curve | None = None
    miss: str | None = None  # how it misses the budget
    notes: tuple[str, ...] = ()
    unseen: int = 0  # the layers that a budget's samples do not reach
    timed_ratio: float | None = None  # its time over the float model's, if that was measured
    #: Whether Ctrl-C ended the search. It also ends LiteRT's processes, so the job's executors must not be run again.
    is_interrupted: bool = False
    latency: Latency | None = None  # where that is of other files than those of `built`

    @property
    def measured(self) -> Finding | None:
        """The finding on the user's samples."""
        return next((each for each in self.findings if each.evidence == "measured"), None)

    @property
    def checks(self) -> list[Finding]:
        """The findings on generated samples. A language model's is first, and then the worst."""
        checks = (each for each in self.findings if each.check and not each.is_variant)
        return sorted(checks, key=lambda x: (x.check.kl is None, x.check.snr_db) if x.check else ())


def unchecked(job: Job) -> Outcome:
    """Return what the options alone give, for which nothing is run."""
    names = tuple(name_of_entry(job.model, entry) for entry in job.model.entry_points)
    return Outcome(
        job, build(job, job.default_choices), Verdict("none", "unknown", None, names, (UNCHECKED,) * len(names))
    )

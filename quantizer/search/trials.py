"""Building the model for a set of picks, and holding it to the budget."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

from quantizer.evaluation.measure import Baseline, Measurement, measure, record_baseline
from quantizer.pipeline import sequential
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.rewriting import Built
from quantizer.pipeline.stages import build
from quantizer.search.allocation import Picks
from quantizer.search.budget import Budget
from quantizer.search.candidates import Candidates
from quantizer.search.judge import Evidence, Judge, Verdict

_LEAST_NARROW = 0.25  # the share of weights under 8 bits that makes sequential calibration worth its time
_ENOUGH_SAMPLES = 256  # to show how the error scatters


@dataclass(frozen=True)
class Trial:
    picks: Picks
    built: Built
    measurement: Measurement | None
    verdict: Verdict

    @property
    def size(self) -> int:
        return self.built.model.size


class Trials:
    def __init__(
        self,
        job: Job,
        budget: Budget,
        baseline: Baseline | None,
        candidates: Candidates,
        begins: Callable[[bool], None],
    ) -> None:
        """`begins` is called before each trial, with whether it is calibrated sequentially."""
        self._begins = begins
        self._job, self._judge, self._baseline, self._candidates = job, Judge(budget), baseline, candidates
        self._is_decoder = bool(baseline and baseline.samples.decoder)
        self.plain: dict[Picks, Trial] = {}
        self.sequential: list[Trial] = []

    def build(self, picks: Picks) -> Built:
        return build(self._job, self._choices(picks))

    def run(self, picks: Picks) -> Trial:
        if picks not in self.plain:
            self._begins(False)
            self.plain[picks] = self._verify(picks, self.build(picks))
        return self.plain[picks]

    def gains_sequentially(self, picks: Picks) -> bool:
        choices = self._choices(picks)
        narrow = sum(layer.elements for layer, choice in choices.items() if choice.encoding.bits < 8)
        is_worthwhile = narrow >= _LEAST_NARROW * sum(layer.elements for layer in choices)
        return bool(self._baseline) and is_worthwhile and sequential.applies(self._job, choices)

    def run_sequentially(self, picks: Picks) -> Trial | None:
        if not self.gains_sequentially(picks):
            return None
        self._begins(True)
        self.sequential.append(self._verify(picks, sequential.build_sequentially(self._job, self._choices(picks))))
        return self.sequential[-1]

    def _choices(self, picks: Picks) -> Choices:
        groups = zip(self._candidates.choices, picks, strict=True)
        chosen = {layer: choice for options, pick in groups for layer, choice in options[pick].items()}
        return {layer: chosen[layer] for layer in self._job.requests}

    def _verify(self, picks: Picks, built: Built) -> Trial:
        task = f"Verifying candidate {len(self.plain) + len(self.sequential) + 1}"
        with self._job.runtime.measuring(built.model, self._is_decoder) as quantized:

            def measured(baseline: Baseline | None) -> Measurement | None:
                return measure(baseline, quantized, self._job.progress, task) if baseline else None

            evidence = Evidence(built.model, measured(self._baseline), cache(lambda: measured(self._calibrating)))
            return Trial(picks, built, evidence.held_out, self._judge(evidence))

    @cached_property
    def _calibrating(self) -> Baseline | None:
        """Samples that calibrated, to show the scatter where few were held out."""
        job, held_out = self._job, self._baseline
        if self._is_decoder:  # its windows hold hundreds of predictions, and more would take minutes
            return None
        if not held_out or not job.calibrator or held_out.independent_count >= _ENOUGH_SAMPLES // 2:
            return None
        samples = job.calibrator.samples.spread(_ENOUGH_SAMPLES - held_out.independent_count)
        return record_baseline(job.exact, samples, held_out.outputs, job.progress)

"""What a user has to be told about a quantized model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from quantizer.core.encoding import UNCHANGED
from quantizer.pipeline.job import Job
from quantizer.report.verdict import POOR_DB
from quantizer.search.budget import Budget
from quantizer.search.found import Found

if TYPE_CHECKING:
    from quantizer.data.samples import Samples


def result_warnings(job: Job, found: Found, budget: Budget, held_out: Samples | None) -> Iterator[str]:
    calibration, rounding = job.calibrator.samples if job.calibrator else None, job.recipe.settings.rounding
    plan, measurement = found.built.plan, found.measurement
    yield from (warning for samples in (calibration, held_out) if samples for warning in samples.warnings)
    yield from (*job.target.doubts(), *found.warnings, *found.built.warnings)
    if all(layer.encoding == UNCHANGED for layer in plan):
        reasons = "; ".join(dict.fromkeys(layer.reason for layer in plan if layer.reason))
        yield f"nothing was quantized, so the output is a copy of the input ({reasons or 'it has no weights'})"
    if (
        rounding in ("balanced", "calibrated")
        and job.recipe.settings.scheme == "float16"
        and not any(layer.rounding for layer in plan)
    ):
        yield f"--rounding {rounding} was not used: it is for integer weights, and float16 is always rounded to nearest"
    if calibration and calibration.decoder and any(layer.encoding.is_full_integer for layer in plan):
        yield (
            "activations' ranges were taken from the start of each text, so a full-integer language model can be wrong "
            "at later positions and in a second prefill, which were not measured; the default scheme has no such ranges"
        )
    if calibration and len(calibration) == 1 and not measurement:
        yield "one sample leaves none to measure on; give more, or --eval-data"
    if not measurement:
        return
    from quantizer.report.outputs import measurement_warnings

    # A budget in a task's metric covers only the outputs and parts that the metric is about. Logits that were
    # clipped on purpose are judged by their metric alone.
    is_covered = budget.judges_accuracy and (budget.min_snr is not None or not budget.task)
    tasks = [each for output in measurement.outputs for each in output.output.tasks if each.metric.name == budget.task]
    covered = {(each.signature, each.output, each.part) for each in tasks}
    covered |= {
        (each.output.signature, each.name, None) for each in measurement.outputs if each.output.label in found.ranges
    }
    others = [
        s
        for s in measurement.scores("snr")
        if covered.isdisjoint((*s.criterion[:2], part) for part in (None, s.criterion.part))
    ]
    worst = min(others, key=lambda score: score.value, default=None)
    if worst and worst.value < POOR_DB and not is_covered and not measurement.predictions:
        where = f"{'a part of ' * bool(worst.criterion.part)}output '{worst.criterion.output}'"
        yield (
            f"the result is poor: {worst.value:.1f} dB in {where}. "
            "--min-snr 30 would keep the sensitive layers in more bits"
        )
    budgeted = budget.task, "top1" * (budget.max_drop is not None), "kl" * budget.judges_accuracy
    yield from measurement_warnings(measurement, budgeted)

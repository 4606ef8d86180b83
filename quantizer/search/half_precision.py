"""Measuring the chosen .tflite model again in float16, as a phone's GPU computes by default."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace

from quantizer.core.errors import ModelError
from quantizer.evaluation.findings import Finding
from quantizer.evaluation.measure import measure
from quantizer.pipeline.job import Job
from quantizer.pipeline.rewriting import Built
from quantizer.runtimes.engines import Runtime


def in_float16(
    findings: Sequence[Finding], build: Callable[[bool], Built], job: Job
) -> tuple[list[Finding], list[str]]:
    """Return a second finding for each one with evidence, and notes on what could not be run so.

    `build` gives the model, with or without what was fitted to generated samples.
    """
    if importlib.util.find_spec("ai_edge_litert") is None:
        return [], ["It was not run in float16, as a GPU may compute. That needs `pip install ai-edge-litert`."]
    found, notes, runtime = [], [], Runtime("litert", job.runtime.threads, in_float16=True)
    for finding in (each for each in findings if each.evidence != "none"):
        subject, baseline = finding.subject, finding.subject.baseline
        assert baseline
        try:
            with runtime.load(build(not baseline.samples.is_generated).model) as executor:
                measured = measure(baseline, executor, job.progress, "Measuring in float16")
        except ModelError as error:
            notes.append(f"'{subject.name}' was not run in float16, as a GPU may compute: {str(error).rstrip('.')}.")
        else:
            subject = replace(subject, name=f"{subject.name} in float16")
            found.append(Finding(subject, measured, exempt=finding.exempt, is_variant=True))
    return found, notes

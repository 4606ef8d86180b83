"""What a user has to be told about a quantized model: its warnings and its notes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from quantizer.core.encoding import UNCHANGED
from quantizer.core.layers import NO_FORM, UNDECLARED, UNUSUAL_FORM
from quantizer.core.model import Model
from quantizer.core.verdict import Check
from quantizer.report.headline import GOOD_DB, check_line
from quantizer.search.budget import Budget
from quantizer.search.outcome import Outcome

if TYPE_CHECKING:
    from quantizer.data.samples import Samples
    from quantizer.evaluation.findings import Finding

_MOST_FORMLESS = 0.1
_FITTED = "--rounding calibrated fits the weights to generated samples, so real ones can miss the budget by far"


def result_warnings(outcome: Outcome, budget: Budget) -> Iterator[str]:
    job, plan, measured = outcome.job, outcome.built.plan, outcome.measured
    rounding, calibrations = job.recipe.settings.rounding, [each.samples for each in job.calibrators]
    yield from (warning for samples in _all_samples(outcome) for warning in samples.warnings)
    yield from job.target.doubts()
    if outcome.unseen:
        advice = "; give each signature its own, with --data SIGNATURE=PATH" if job.model.entry_points[1:] else ""
        yield f"the samples do not reach {outcome.unseen} layer(s), so the budget does not cover them{advice}"
    if budget.max_size is not None and not budget.own and all(each.evidence == "none" for each in outcome.findings):
        yield "without samples, layers were ranked by their weights' error alone, and nothing was measured"
    if budget.needs_samples and rounding == "calibrated" and not measured:
        yield _FITTED
    yield from outcome.built.warnings
    if all(layer.encoding == UNCHANGED for layer in plan):
        reasons = "; ".join(dict.fromkeys(layer.reason for layer in plan if layer.reason))
        yield f"nothing was quantized, so the output is a copy of the input ({reasons or 'it has no weights'})"
    else:
        yield from _formless(job.model)
    is_unused = job.recipe.settings.scheme == "float16" and not any(layer.rounding for layer in plan)
    if rounding in ("balanced", "calibrated") and is_unused:
        yield f"--rounding {rounding} was not used: it is for integer weights, and float16 is always rounded to nearest"
    if any(each.workload.logits for each in calibrations) and any(layer.encoding.is_full_integer for layer in plan):
        yield (
            "activations' ranges were taken from the start of each text, so a full-integer language model can be wrong "
            "at later positions and in a second prefill, which were not measured; the default scheme has no such ranges"
        )
    if calibrations and len(calibrations[0]) == 1 and not measured:
        yield "one sample leaves none to measure on; give more, or --eval-data"
    own = [each for each in outcome.findings if not each.is_variant]
    # Another device's finding is news only if it is the one that is poor.
    news = [x for x in outcome.findings if x.is_variant and x.is_poor and not any(each.is_poor for each in own)]
    for finding in (*own, *news):
        from quantizer.report.outputs import finding_warnings

        prefix = f"{finding.subject.name}: " if (own[1:] and finding is not measured) or finding.is_variant else ""
        is_covered = (finding is measured or not measured) and not finding.is_variant
        yield from (prefix + text for text in finding_warnings(finding, budget if is_covered else None))


def _formless(model: Model) -> Iterator[str]:
    """Yield a warning if a good part of the weights stay float for want of a quantized form."""
    layers = [layer for layer in model.layers if layer.fixed in (NO_FORM, UNUSUAL_FORM, UNDECLARED)]
    left, total = (sum(x.size for x in {x for y in each for x in y.weights}) for each in (layers, model.layers))
    if left > _MOST_FORMLESS * total:
        operators = ", ".join(dict.fromkeys(layer.operator for layer in sorted(layers, key=lambda x: -x.elements)))
        reasons = "; ".join(dict.fromkeys(layer.fixed for layer in layers))
        yield f"{left / total:.0%} of the weights stay float, in {operators} ({reasons})"


def result_notes(outcome: Outcome) -> Iterator[str]:
    yield from (note for samples in _all_samples(outcome) for note in samples.notes)
    for finding in outcome.findings:
        for output in finding.subject.baseline.outputs if finding.subject.baseline else ():
            if ends := outcome.job.recipe.ranges.get(output.label):
                yield (
                    f"Output '{output.name}' is clipped to {ends[0]:.3g} to {ends[1]:.3g}, where its decision lies, "
                    "so its SNR may be low."
                )
        worst = finding.measurement.worst.worst if finding.measurement else None
        if worst and worst.tolerance_db and worst.value < GOOD_DB:
            yield (
                f"Output '{worst.criterion.output}' stays near zero on generated samples, which hold nothing to "
                f"detect. So it reads low, and is allowed {worst.tolerance_db:.0f} dB."
            )
    # The summary ends with the leading check, which says it all if that is the only figure.
    for finding in outcome.findings if outcome.measured or outcome.checks[1:] else ():
        if finding.check and not finding.is_variant:
            yield f"{finding.subject.name}: {check_line(finding.check)}"
    for finding in (each for each in outcome.findings if each.is_variant):
        if measurement := finding.measurement:
            snr_db = finding.check.snr_db if finding.check else measurement.snr_db
            figure = f"{snr_db:.1f} dB SNR" if measurement.kl is None else f"a KL divergence of {measurement.kl:.2g}"
            yield f"{finding.subject.name}: {figure}."
    yield from (*outcome.notes, *outcome.built.notes)


def leading_check(outcome: Outcome) -> Check | None:
    """Return the check of a language model, or else the worst. It names its workload if there are several."""
    first: Finding | None = next(iter(outcome.checks), None)
    if not (first and first.check):
        return None
    inputs = first.check.inputs
    if sum(not each.is_variant for each in outcome.findings) > 1 or (first.subject.member and first.check.kl is None):
        inputs += f" in '{first.subject.name}'"
    return replace(first.check, inputs=inputs, repaired=any(x.check and x.check.repaired for x in outcome.checks))


def _all_samples(outcome: Outcome) -> list[Samples]:
    measured = outcome.measured and outcome.measured.subject.baseline
    return [*(each.samples for each in outcome.job.calibrators), *([measured.samples] if measured else [])]

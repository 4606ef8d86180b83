"""What a user has to be told about a quantized model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from quantizer.core.encoding import UNCHANGED
from quantizer.report.verdict import POOR_DB
from quantizer.search.budget import Budget
from quantizer.search.found import Found

if TYPE_CHECKING:
    from quantizer.data.samples import Samples


def result_warnings(
    found: Found, budget: Budget, calibration: Samples | None, held_out: Samples | None
) -> Iterator[str]:
    plan, measurement = found.built.plan, found.measurement
    yield from (warning for samples in (calibration, held_out) if samples for warning in samples.warnings)
    yield from (*found.warnings, *found.built.warnings)
    if all(layer.encoding == UNCHANGED for layer in plan):
        reasons = "; ".join(dict.fromkeys(layer.reason for layer in plan if layer.reason))
        yield f"nothing was quantized, so the output is a copy of the input ({reasons or 'it has no weights'})"
    if calibration and not measurement:
        yield "one sample leaves none to measure on; give more, or --eval-data"
    if measurement and not budget.judges_accuracy and measurement.snr_db < POOR_DB:
        yield (
            f"the result is poor: {measurement.snr_db:.1f} dB in output '{measurement.worst.name}'. "
            "--min-snr 30 would keep the sensitive layers in more bits"
        )

"""What measuring showed of each workload, and the one verdict over them all."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from quantizer.core.verdict import Check, Evidence, Quality, Verdict
from quantizer.evaluation.measure import Measurement
from quantizer.evaluation.quality import ESTIMATE_ERROR_DB, estimate, is_poor
from quantizer.evaluation.subjects import Subject
from quantizer.numerics.snr import SNR_LIMIT_DB


@dataclass(frozen=True, eq=False)
class Finding:
    subject: Subject
    measurement: Measurement | None = None
    calibrating: Measurement | None = None  # the same on samples that calibrated, which can lower its bound
    before: Measurement | None = None  # of the plain model, if it was repaired
    exempt: Collection[str] = ()  # the labels of outputs that were clipped on purpose, and have no SNR to keep
    is_broken: bool = False  # whether the float model runs and the quantized one does not
    is_variant: bool = False  # whether it repeats another finding, on other arithmetic or in a second file

    @property
    def evidence(self) -> Evidence:
        return self.subject.evidence if self.measurement else "none"

    @property
    def is_poor(self) -> bool:
        return self.measurement is not None and is_poor(self.measurement, self.exempt)

    @cached_property
    def check(self) -> Check | None:
        """Its figures, if they are from generated samples."""
        baseline, after, before = self.subject.baseline, self.measurement, self.before
        if not (baseline and after and self.subject.source):
            return None
        check = Check(self._estimate(after), len(baseline.samples), False, baseline.samples.source, kl=after.kl)
        return (
            replace(check, repaired=True, snr_db_before=self._estimate(before), kl_before=before.kl)
            if before
            else check
        )

    @property
    def snr_db_lower_bound(self) -> float | None:
        if self.evidence == "none" or not self.measurement:
            return None
        if self.check:
            return self.check.snr_db - ESTIMATE_ERROR_DB if self.check.snr_db < SNR_LIMIT_DB else SNR_LIMIT_DB
        return self.measurement.lower_bound("snr", self.calibrating)

    def _estimate(self, measurement: Measurement) -> float:
        outputs = [each for each in measurement.outputs if each.output.label not in self.exempt] or measurement.outputs
        return min(estimate(score) for output in outputs for score in output.scores("snr"))


def verdict_of(findings: Sequence[Finding]) -> Verdict:
    """Noise can show a ruined model, but also condemn a sound one. So it is warned of, and decides no quality."""
    unjudged = [each.subject for each in findings if each.evidence == "none"]
    evidence: Evidence = "estimated" if any(each.evidence == "estimated" for each in findings) else "measured"
    quality: Quality = "good"
    if unjudged or not findings:
        evidence, quality = "none", "unknown"
    if any(each.is_broken or (each.is_poor and each.evidence != "none") for each in findings):
        quality = "poor"
    bounds = [bound for each in findings if (bound := each.snr_db_lower_bound) is not None]
    names, causes = tuple(each.name for each in unjudged), tuple(each.cause for each in unjudged)
    return Verdict(evidence, quality, min(bounds, default=None), names, causes)

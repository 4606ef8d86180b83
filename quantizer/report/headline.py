"""What a report's figures mean, in words that the terminal and the page share."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from quantizer.core.verdict import Check, Verdict
from quantizer.numerics.divergence import GOOD_KL, POOR_KL
from quantizer.numerics.snr import POOR_DB as POOR_DB
from quantizer.numerics.snr import SNR_LIMIT_DB
from quantizer.report.columns import counted
from quantizer.report.words import kl_text, metric_title

if TYPE_CHECKING:
    from quantizer.report.findings import Findings, OutputReport

GOOD_DB = 30.0

RANDOM_INPUTS = (
    "Measured on RANDOM inputs: {}. They show a ruined model, but the figures can be far from those on real inputs, "
    "either way. Give real samples with --data before trusting them."
)

Grade = Literal["good", "fair", "poor", "unknown"]


@dataclass(frozen=True, slots=True)
class Headline:
    grade: Grade
    title: str
    detail: str


def headline(report: Findings) -> Headline:
    if report.snr_db is None and (check := report.check):
        is_low = check.snr_db < POOR_DB if check.kl is None else check.kl > POOR_KL
        is_poor = is_low and not _is_good(report)  # a quiet output reads low
        title = f"{'Far from the float model' if is_poor else 'Checked only'} on generated samples"
        return Headline("poor" if is_poor else "unknown", title, f"{check_line(check)} Real samples can differ.")
    if report.snr_db is None or report.samples is None:
        return Headline("unknown", "Accuracy not measured", "No samples were given, so only the weights were compared.")
    worst = min(report.outputs, key=lambda output: output.snr_db)
    grade, title = _judged(report, worst)
    noun = "random input" if report.samples.is_random else "sample"
    noun = "passage" if "perplexity" in report.metrics else noun
    inputs = counted(report.samples.count, noun)
    if worst.broken_samples:
        detail = f"{worst.name} has NaN, infinity or another size for {worst.broken_samples:,} of {inputs}."
    elif report.snr_db == SNR_LIMIT_DB:
        detail = f"No output differs on {inputs}."
    elif worst.tokens:
        detail = f"A KL divergence of {kl_text(report.metrics)}, on {counted(worst.tokens, 'token')} in {inputs}."
    else:
        where = " in the worst part" if worst.parts else " in the worst output" * (len(report.outputs) > 1)
        detail = f"{report.snr_db:.1f} dB SNR on {inputs}: the error is {error_size(report.snr_db)} the signal{where}."
    detail += "".join(f" The {metric_title(name)} is {report.metrics[name]:.3f}." for name in report.poor_metrics)
    if report.verdict and report.verdict.unjudged and not report.samples.is_random:
        grade, detail = (
            "unknown" if grade != "poor" else grade,
            f"{detail} There is {lack_of_evidence(report.verdict)}.",
        )
    if report.passed is not None:
        grade, title = "good" if report.passed else "poor", _against_threshold(report)
    if report.samples.is_random:
        return Headline("poor" if grade == "poor" else "unknown", f"{title}, on random inputs", detail)
    return Headline(grade, title, detail)


def check_line(check: Check) -> str:
    figure = "no difference" if check.snr_db == SNR_LIMIT_DB else f"{check.snr_db:.1f} dB SNR"
    figure = figure if check.kl is None else f"a KL divergence of {check.kl:.2g} nats a token"
    repair = "" if check.snr_db_before is None else f", repaired from {check.snr_db_before:.1f} dB"
    repair = repair if check.kl_before is None else f", repaired from {check.kl_before:.2g}"
    if (check.snr_db_before, check.kl_before) == (check.snr_db, check.kl):  # only fitted, which no figure shows
        repair = ""
    return f"Checked on {check.samples} {check.inputs}: {figure}{repair}."


def verdict_line(verdict: Verdict, is_text: bool = False) -> str:
    """Return the summary's last line."""
    if verdict.evidence == "none":
        return f"Verdict: {verdict.quality}, with {lack_of_evidence(verdict)}."
    if verdict.evidence == "estimated":
        return f"Verdict: {verdict.quality}, estimated on generated samples."
    bound = verdict.snr_db_lower_bound
    promise = "" if is_text or bound in (None, SNR_LIMIT_DB) else f" Fresh samples should have {bound:.1f} dB or more."
    return f"Verdict: {verdict.quality}, measured.{promise}"


def lack_of_evidence(verdict: Verdict) -> str:
    """Return which parts have no evidence and why, in a phrase that begins with "no evidence"."""
    names = defaultdict[str, list[str]](list)
    for name, cause in zip(verdict.unjudged, verdict.causes, strict=False):
        names[cause].append(f"'{name}'")
    parts = [f"for {', '.join(own)} ({cause})" for cause, own in names.items()]
    return f"no evidence {' or '.join(parts)}" if parts else "no evidence, as nothing was changed"


def _against_threshold(report: Findings) -> str:
    """With an extra decimal, so that a near miss does not read as "30.0 is below 30"."""
    word, relation = ("Pass", "meets") if report.passed else ("Fail", "is below")
    if report.drop is not None and report.max_drop is not None and (report.passed or report.drop > report.max_drop):
        relation = "is within" if report.passed else "is over"
        return f"{word}: a drop of {report.drop:.2f} points {relation} the allowed {report.max_drop:g}"
    if report.kl is not None and report.max_kl is not None and (report.passed or report.kl > report.max_kl):
        relation = "is within" if report.passed else "is over"
        return f"{word}: a KL divergence of {report.kl:.4g} {relation} the allowed {report.max_kl:g}"
    value, least = report.metrics.get(report.metric or ""), report.min_metric
    if report.metric and value is not None and least is not None and (report.passed or value < least):
        return f"{word}: {metric_title(report.metric)} of {value:.4f} {relation} the required {least:g}"
    return f"{word}: {report.snr_db:.2f} dB {relation} the required {report.min_snr_db:g} dB"


def _judged(report: Findings, worst: OutputReport) -> tuple[Grade, str]:
    if worst.broken_samples:
        return "poor", "The quantized model is broken"
    is_far = worst.snr_db < POOR_DB if report.kl is None else report.kl > POOR_KL
    if is_far and not _is_good(report):  # the task may vouch for a low SNR
        return "poor", "Far from the float model"
    if report.poor_metrics:
        return "poor", "Less accurate than the float model"
    if worst.snr_db < GOOD_DB if report.kl is None else report.kl > GOOD_KL:
        return "fair", "Near the float model, with some loss"
    return "good", "The same as the float model" if worst.snr_db == SNR_LIMIT_DB else "Close to the float model"


def _is_good(report: Findings) -> bool:
    return report.verdict is not None and report.verdict.quality == "good"


def classifier(report: Findings) -> OutputReport | None:
    """The output whose top-1 figures lead the report."""
    return min((o for o in report.outputs if o.is_classifier), key=lambda o: o.top1_accuracy is None, default=None)


def error_size(snr_db: float) -> str:
    """The error's amplitude against the signal's: "3.2% of" or "1.5 times"."""
    ratio = 10 ** (-snr_db / 20)
    return f"{ratio:.3g} times" if ratio >= 0.995 else "under 0.01% of" if ratio < 1e-4 else f"{100 * ratio:.2g}% of"


def change(before: float, after: float, less: str, more: str) -> str:
    """Such as "3.6x smaller" or "4% slower"."""
    small, large = sorted((before, after))
    word = less if after < before else more
    if small <= 0 or large / small < 1.005:
        return "no change"
    return f"{large / small:.1f}x {word}" if large / small >= 1.5 else f"{abs(after / before - 1):.0%} {word}"

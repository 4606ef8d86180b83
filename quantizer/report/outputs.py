"""What a measurement shows of a model's outputs, as data for reports."""

import math
from collections.abc import Container, Iterator

from quantizer.evaluation.findings import Finding
from quantizer.evaluation.measure import Measurement, OutputMeasurement
from quantizer.evaluation.metrics.base import Share
from quantizer.evaluation.metrics.kl import mean_and_error
from quantizer.evaluation.predictions import Predictions
from quantizer.evaluation.quality import loses_words, poor_metrics, poor_snrs, task_scores
from quantizer.evaluation.transcripts import Transcripts
from quantizer.numerics import Array
from quantizer.numerics.divergence import POOR_KL
from quantizer.numerics.snr import POOR_DB
from quantizer.report.findings import OutputReport, PartReport, WorstSample
from quantizer.report.words import metric_title
from quantizer.search.budget import Budget

#: A perplexity over this power of the vocabulary is near guessing. Small models get 0.3 to 0.4 on ordinary text.
_LOST = 0.75
_UNRELATED_WER = 0.9  # a good translation or summary can have 0.6 or 0.8
_FEW_SAMPLES, _FEW_TOKENS = 16, 128


def output_reports(measurement: Measurement) -> tuple[OutputReport, ...]:
    has_signatures = len({output.output.signature for output in measurement.outputs}) > 1

    def described(output: OutputMeasurement) -> OutputReport:
        picks, parts = output.picks, [(score.criterion.part, score.value) for score in output.scores("snr")]
        predictions = measurement.predictions if output.scores("kl") else None
        float_correct, correct = picks.correct or (None, None)
        # A lone row of numbers may well be logits. One of several is more often boxes or landmarks.
        may_be_classes = picks.is_classifier or len(measurement.outputs) == 1
        return OutputReport(
            name=output.name,
            snr_db=output.snr_db,
            cosine=output.cosine,
            max_error=output.max_error if output.max_error < math.inf else None,
            broken_samples=output.broken,
            is_classifier=picks.is_classifier,
            top1_agreement=_share(picks.agrees) if may_be_classes else None,
            top1_accuracy=_share(correct),
            float_top1_accuracy=_share(float_correct),
            worst_samples=tuple(WorstSample(output.sample_names[i], snr) for i, snr in output.worst_samples()),
            parts=tuple(PartReport(part.axis, part.start, part.stop, snr) for part, snr in parts if part),
            metrics=task_metrics(measurement if predictions else output),
            tokens=predictions.count if predictions else None,
            signature=output.output.signature if has_signatures else None,
        )

    return tuple(map(described, measurement.outputs))


def task_metrics(measured: Measurement | OutputMeasurement) -> dict[str, float]:
    """By name, the worst value."""
    found: dict[str, float] = {}
    for score in task_scores(measured):
        name = score.criterion.metric.name
        found[name] = min(score.value, found.get(name, 1.0))
    if isinstance(measured, Measurement) and measured.predictions:
        (kl, error), (before, after) = mean_and_error(measured.scores("kl")[0].terms), measured.predictions.perplexities
        found = {"kl": kl, "kl_error": error, **found}
        if measured.transcripts:
            found |= measured.transcripts.rates
        else:
            found |= {"perplexity": after, "float_perplexity": before}
    return found


def finding_warnings(finding: Finding, budget: Budget | None) -> Iterator[str]:
    """Yield what is poor or doubtful in one workload. What the budget covers needs no second bar."""
    measurement, check, budget = finding.measurement, finding.check, budget or Budget({})
    if finding.is_broken:
        yield finding.subject.cause
    if not measurement:
        return
    # A budget in a task's metric covers only the outputs and parts that the metric is about.
    is_covered = budget.judges_accuracy and (budget.min_snr is not None or not budget.task)
    tasks = [each for output in measurement.outputs for each in output.output.tasks if each.metric.name == budget.task]
    covered = {(each.signature, each.output, each.part) for each in tasks}
    for score, snr_db in () if is_covered else poor_snrs(measurement, finding.exempt):
        if covered.isdisjoint((*score.criterion[:2], part) for part in (None, score.criterion.part)):
            where = f"{'a part of ' if score.criterion.part else ''}output '{score.criterion.output}'"
            advice = "--min-snr 30 would keep the sensitive layers in more bits"
            if check:
                noun = check.inputs.partition(" from ")[0]
                remedy = f"With real samples, --data SAMPLES {advice}"
                if finding.evidence == "none":
                    remedy = f"Such inputs can condemn a sound model. {remedy}"
                yield f"the result is poor on {noun}: {snr_db:.1f} dB in {where}. {remedy}"
            else:
                yield f"the result is poor: {snr_db:.1f} dB in {where}. {advice}"
            break
    if not check:
        yield from _too_few(finding, budget)
        yield from measurement_warnings(measurement, budget.metrics | ({"kl"} if budget.judges_accuracy else set()))
    elif (check.kl or 0) > POOR_KL and not budget.judges_accuracy:
        yield (
            f"the result is poor on {check.inputs}: a KL divergence of {check.kl:.2g} nats a token. "
            "Calibrating with --data TEXT would lower it, and --max-kl 0.1 would keep the sensitive layers in more bits"
        )


def _too_few(finding: Finding, budget: Budget) -> Iterator[str]:
    """Yield a warning if the samples are too few to show that the budget is met."""
    measurement, baseline = finding.measurement, finding.subject.baseline
    assert measurement and baseline
    count = len(baseline.samples)
    if not baseline.samples.workload.is_serial:
        count = min(len(output.whole.independent_terms) for output in measurement.outputs)
    drop, least = budget.max_drop, budget.floors.get(budget.task or "", 1)
    scores = measurement.scores(budget.task or "")
    counted = [s for s in scores if isinstance(s.criterion.metric, Share) and s.criterion.metric.fewest_misses]
    cases = min((score.independent_terms[:, 1].sum() for score in counted), default=math.inf)
    if drop and measurement.transcripts:
        errors = measurement.transcripts.to_references or measurement.transcripts.to_float
        if (words := int(errors.words.sum())) * drop < 50:
            yield f"{words} words are too few to show {drop:g} points of word error rate; measure on more"
    elif drop and count * drop < 100:
        yield f"{count} samples cannot show a drop of {drop:g} points; measure on {math.ceil(100 / drop)} or more"
    elif least < 1 and cases * (1 - least) < 0.999:
        yield f"the samples hold too few cases to show {budget.task} of {least:g}; measure on more"
    elif measurement.predictions:
        if budget.needs_samples and (tokens := measurement.predictions.count) < _FEW_TOKENS:
            yield f"the budget was verified on only {tokens} token(s); give more text"
    elif budget.needs_samples and count < _FEW_SAMPLES:
        yield f"the budget was verified on only {count} sample(s) that differ; measure on {_FEW_SAMPLES} or more"


def measurement_warnings(measurement: Measurement, budgeted: Container[str | None] = ()) -> Iterator[str]:
    """A metric that is `budgeted` has the user's own bar, and needs no other."""
    for output, score in poor_metrics(measurement):
        if (name := score.criterion.metric.name) not in budgeted:
            though = f", though its SNR is {output.snr_db:.1f} dB" * (output.snr_db >= POOR_DB)
            yield (
                f"output '{output.name}' has {metric_title(name)} of only {score.value:.3f} against the float model"
                f"{though}. Quantizing with --metric {name} --min-metric 0.95 would hold it"
            )
    yield from _label_warnings(measurement)
    if measurement.transcripts:
        yield from _transcript_warnings(measurement.transcripts, "wer" not in budgeted and loses_words(measurement))
    if measurement.predictions:
        yield from _text_warnings(measurement.predictions, None if "kl" in budgeted else measurement.kl)


def _transcript_warnings(transcripts: Transcripts, is_poor: bool) -> Iterator[str]:
    rates = transcripts.rates
    if transcripts.samples.tokenizer is None:
        yield "without a tokenizer, error rates count tokens and no reference can be used; give --tokenizer"
    if is_poor:
        yield (
            f"the result is poor: a word error rate of {rates['wer']:.1%}, against {rates['float_wer']:.1%} in float. "
            "Quantizing with --max-drop 1 would keep the sensitive layers in more bits"
        )
    if rates.get("float_wer", 0) > _UNRELATED_WER:
        yield (
            f"the float model itself has a word error rate of {rates['float_wer']:.0%}, so the references say little. "
            "Check that they are for these samples and this task"
        )


def _text_warnings(predictions: Predictions, kl: float | None) -> Iterator[str]:
    logits, (perplexity, _) = predictions.samples.workload.logits, predictions.perplexities
    if logits and perplexity > logits.shape[-1] ** _LOST:
        yield (
            f"the float model itself can hardly predict this text (perplexity {perplexity:,.0f} among "
            f"{logits.shape[-1]:,} tokens), so the figures say little. Check that the tokenizer is the model's own"
        )
    if kl is not None and kl > POOR_KL:
        yield (
            f"the result is poor: a KL divergence of {kl:.2g} nats a token. "
            "Quantizing with --max-kl 0.1 would keep the sensitive layers in more bits"
        )


def _label_warnings(measurement: Measurement) -> Iterator[str]:
    doubts = [output.picks.doubt for output in measurement.outputs if output.picks.doubt]
    if measurement.is_labelled and all(output.picks.labels is None for output in measurement.outputs):
        yield "the labels fit no output, so accuracy was not measured" + "".join(f": {doubt}" for doubt in doubts[:1])
    elif doubts:
        yield f"top-1 accuracy says nothing here, since {doubts[0]}"


def _share(hits: Array | None) -> float | None:
    return None if hits is None else float(hits.mean())

"""What a measurement shows of a model's outputs, as data for reports."""

import math
from collections.abc import Container, Iterator

from quantizer.evaluation.measure import Measurement, OutputMeasurement, Score
from quantizer.evaluation.metrics.base import Fit, Share
from quantizer.evaluation.metrics.kl import mean_and_error
from quantizer.evaluation.metrics.registry import TASK_METRICS
from quantizer.evaluation.predictions import Predictions
from quantizer.numerics import Array
from quantizer.numerics.divergence import POOR_KL
from quantizer.report.findings import OutputReport, PartReport, WorstSample
from quantizer.report.verdict import POOR_DB
from quantizer.report.words import metric_title

_POOR_DROP = 0.05  # of top-1 accuracy
#: A perplexity over this power of the vocabulary is near guessing. Small models get 0.3 to 0.4 on ordinary text.
_LOST = 0.75


def output_reports(measurement: Measurement) -> tuple[OutputReport, ...]:
    has_signatures = len({output.output.signature for output in measurement.outputs}) > 1

    def described(output: OutputMeasurement) -> OutputReport:
        picks, parts = output.picks, [(score.criterion.part, score.value) for score in output.scores("snr")]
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
            worst_samples=tuple(WorstSample(measurement.sample_names[i], snr) for i, snr in output.worst_samples()),
            parts=tuple(PartReport(part.axis, part.start, part.stop, snr) for part, snr in parts if part),
            metrics=task_metrics(measurement if measurement.predictions else output),
            tokens=measurement.predictions.count if measurement.predictions else None,
            signature=output.output.signature if has_signatures else None,
        )

    return tuple(map(described, measurement.outputs))


def task_metrics(measured: Measurement | OutputMeasurement) -> dict[str, float]:
    """By name, the worst value."""
    found: dict[str, float] = {}
    for score in _task_scores(measured):
        name = score.criterion.metric.name
        found[name] = min(score.value, found.get(name, 1.0))
    if isinstance(measured, Measurement) and measured.predictions:
        (kl, error), (before, after) = mean_and_error(measured.scores("kl")[0].terms), measured.predictions.perplexities
        found = {"kl": kl, **({} if error is None else {"kl_error": error}), **found}
        found |= {"perplexity": after, "float_perplexity": before}
    return found


def poor_metrics(measurement: Measurement) -> Iterator[tuple[OutputMeasurement, Score]]:
    """Those that surely describe the task, and show it done badly. With labels, accuracy outranks agreement."""
    outputs = {(each.output.signature, each.name): each for each in measurement.outputs}
    for score in _task_scores(measurement):
        output, metric, (kept, total) = outputs[score.criterion[:2]], score.criterion.metric, score.terms.sum(0)
        assert isinstance(metric, Share)
        is_poor = score.value < metric.poor and total - kept >= metric.fewest_misses
        if metric.name == "top1" and output.picks.correct and not output.picks.doubt:
            before, after = (int(each.sum()) for each in output.picks.correct)
            is_poor = before - after >= max(_POOR_DROP * total, metric.fewest_misses)
        if is_poor and score.criterion.fit == Fit.SURE:
            yield output, score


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
    if measurement.predictions:
        yield from _text_warnings(measurement.predictions, None if "kl" in budgeted else measurement.kl)


def _text_warnings(predictions: Predictions, kl: float | None) -> Iterator[str]:
    decoder, (perplexity, _) = predictions.samples.decoder, predictions.perplexities
    if decoder and perplexity > decoder.vocabulary**_LOST:
        yield (
            f"the float model itself can hardly predict this text (perplexity {perplexity:,.0f} among "
            f"{decoder.vocabulary:,} tokens), so the figures say little. Check that the tokenizer is the model's own"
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


def _task_scores(measured: Measurement | OutputMeasurement) -> list[Score]:
    """Without those that have nothing to count, as when no score of either model passes the threshold."""
    return [score for name in TASK_METRICS for score in measured.scores(name) if score.terms.any()]


def _share(hits: Array | None) -> float | None:
    return None if hits is None else float(hits.mean())

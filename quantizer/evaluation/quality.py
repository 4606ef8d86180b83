"""Whether a measurement shows a good result or a poor one. The task decides where it is known, and else the SNR."""

from collections.abc import Container, Iterator

from quantizer.evaluation.measure import Measurement, OutputMeasurement, Score
from quantizer.evaluation.metrics.base import Fit, Share
from quantizer.evaluation.metrics.kl import Kl
from quantizer.evaluation.metrics.paired import PairedValues
from quantizer.evaluation.metrics.registry import TASK_METRICS
from quantizer.evaluation.parts import Part
from quantizer.numerics.divergence import POOR_KL
from quantizer.numerics.snr import POOR_DB

#: Real samples may read this far below the figure for generated ones.
ESTIMATE_ERROR_DB = 3.0
#: The share of top-1 accuracy whose loss is poor. Without labels it is only expected, and is held to half as much.
_POOR_DROP = 0.05
_FEWEST_DECISIONS = 16  # that can vouch for an output whose SNR is low


def estimate(score: Score) -> float:
    """Return a figure in decibels for generated samples: their own, or less where they are few or scattered."""
    return min(score.value, score.lower_bound + ESTIMATE_ERROR_DB)


def deciding_estimate(score: Score) -> float:
    """Return the figure that is held to a floor. A quiet output's scatter is no reason to spend bytes, as one sample
    always holds most of its signal."""
    return score.value if score.tolerance_db else estimate(score)


def task_scores(measured: Measurement | OutputMeasurement) -> list[Score]:
    """Return those that have something to count. None has where no score of either model passes the threshold."""
    return [score for name in TASK_METRICS for score in measured.scores(name) if score.terms.any()]


def poor_metrics(measurement: Measurement) -> Iterator[tuple[OutputMeasurement, Score]]:
    """Yield the scores that surely describe the task, and show it done badly."""
    outputs = {(each.output.signature, each.name): each for each in measurement.outputs}
    for score in task_scores(measurement):
        output, metric, (kept, total) = outputs[score.criterion[:2]], score.criterion.metric, score.terms.sum(0)
        assert isinstance(metric, Share)
        is_chance = total - kept < metric.fewest_misses
        if score.criterion.fit == Fit.SURE and not (is_chance or _is_generated(output) or _is_kept(output, score)):
            yield output, score


def poor_snrs(measurement: Measurement, exempt: Container[str] = ()) -> list[tuple[Score, float]]:
    """Return the outputs and parts whose SNR is low with no task to vouch for them, with that SNR, the worst first.

    `exempt` has the labels of outputs that were clipped on purpose. A decoder goes by its divergence instead.
    """
    found = []
    for output in measurement.outputs:
        if output.output.label in exempt or output.scores(Kl.name):
            continue
        vouched = set() if output.broken or _is_generated(output) else _vouched_parts(output, measurement)
        for score in output.scores("snr"):
            figure = deciding_estimate(score) if _is_generated(output) else score.value
            is_vouched = not isinstance(score.criterion.metric, PairedValues) and vouched & {None, score.criterion.part}
            if figure + score.tolerance_db < POOR_DB and not is_vouched:
                found.append((score, figure))
    return sorted(found, key=lambda pair: pair[1])


def is_poor(measurement: Measurement, exempt: Container[str] = ()) -> bool:
    is_far = (measurement.kl or 0) > POOR_KL or loses_words(measurement)
    return is_far or bool(poor_snrs(measurement, exempt) or list(poor_metrics(measurement)))


def loses_words(measurement: Measurement) -> bool:
    """Tell whether the word error rate against references has risen far, and by more than chance."""
    if not (measurement.transcripts and measurement.transcripts.to_references):
        return False
    added, error = measurement.transcripts.drop
    return added >= max(_POOR_DROP, 1.5 * error)


def _vouched_parts(output: OutputMeasurement, measurement: Measurement) -> set[Part | None]:
    """Return those whose decisions are kept. A detector's heads are counted together."""
    if output.output.is_tap:
        lists = (x for x in measurement.outputs if x.output.lists and x.output.signature == output.output.signature)
        return {part for each in lists for part in _vouched_parts(each, measurement)}
    vouched = set()
    for task in output.output.tasks:
        if isinstance(task.metric, Share) and task.metric.fewest_misses:
            pooled = (x for x in measurement.scores(task.metric.name) if x.criterion.signature == task.signature)
            score = next(pooled) if task.metric.pools_outputs else output.score(task)
            if score.independent_terms[:, 1].sum() >= _FEWEST_DECISIONS and _is_kept(output, score):
                vouched.add(task.part)
    return vouched


def _is_kept(output: OutputMeasurement, score: Score) -> bool:
    """With labels, accuracy outranks agreement."""
    metric, picks = score.criterion.metric, output.picks
    assert isinstance(metric, Share)
    if metric.name != "top1" or score.criterion.part:
        return score.value >= metric.poor
    if picks.correct and not picks.doubt:
        before, after = (int(each.sum()) for each in picks.correct)
        return before - after < max(_POOR_DROP * len(picks.correct[0]), metric.fewest_misses)
    return score.value >= metric.poor or (picks.expected_drop is not None and picks.expected_drop < _POOR_DROP / 2)


def _is_generated(output: OutputMeasurement) -> bool:
    """Generated samples show no class and no object, so the task says nothing on them."""
    return output.samples is not None and output.samples.is_generated

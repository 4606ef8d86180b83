"""Equalizing a model's activations where some of the calibration samples show that it needs that, and gains by it."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from quantizer.evaluation.measure import Baseline, measure, record_baseline
from quantizer.evaluation.outputs import Output
from quantizer.graph.qat_ranges import qat_ranges
from quantizer.graph.rescaling import rescaling_record
from quantizer.pipeline.job import Job
from quantizer.pipeline.stages import build, default_choices
from quantizer.search.candidates import encoded_plans

#: A model that is this accurate is not worth calibrating a second time. Classifiers keep their top-1 from about 25 dB.
_ENOUGH_DB = 30.0
#: Generated samples misjudge which channels are narrow, so they serve only for a model that is otherwise ruined.
_RUINED_DB = 10.0
_LEAST_GAIN_DB = 0.5
#: One calibration sample in this many judges, and has no say in the factors, which would otherwise flatter them.
_JUDGING_SHARE, _MOST_JUDGING = 6, 32
_MOST_FITTING = 256  # a channel's range grows little beyond this many
_FEWEST_SAMPLES = 2 * _JUDGING_SHARE
MAX_ELEMENTS = 1 << 27  # the rescaled weights are held in memory
_CEILING_DB = 60.0  # an output that is exact must not outweigh the others


@contextmanager
def best_job(job: Job, outputs: Sequence[Output], will_search: bool = False) -> Iterator[Job]:
    """The job itself, or its equalized form."""
    if not job.calibrator or not _may_gain(job):
        yield job
        return
    samples = job.calibrator.typical_samples
    step = max(_JUDGING_SHARE, len(samples) // _MOST_JUDGING)
    judging = samples.select(range(step - 1, len(samples), step))
    fitting = samples.select(at for at in range(len(samples)) if (at + 1) % step).spread(_MOST_FITTING)
    before = baseline = None
    if job.recipe.equalize is None:
        outputs = [output for output in outputs if output.label not in job.recipe.ranges] or outputs
        baseline = record_baseline(job.exact, judging, outputs, job.progress)
        if will_search:  # most models are not equalized, and their samples then need not be run again
            encoded_plans(job)
        before = _decibels(job, baseline)
        if min(before) >= (_RUINED_DB if samples.is_random else _ENOUGH_DB):
            yield job
            return
    from quantizer.pipeline.equalizing import equalized

    with equalized(job, fitting) as other:
        if other and before and baseline and _merit(_decibels(other, baseline)) < _merit(before) + _LEAST_GAIN_DB:
            other = None
        yield other or job


def _may_gain(job: Job) -> bool:
    """Under hybrid that takes convolutions, since the input of a dense layer is smoothed instead."""
    if not job.calibrator or job.recipe.equalize is False or rescaling_record(job.model):
        return False
    if job.prepared.qat_layers or qat_ranges(job.model):  # it was trained for the ranges that it has
        return False
    samples, encoding = job.calibrator.samples, job.recipe.settings.encoding()
    if job.recipe.equalize:
        return True
    if samples.stateful or samples.decoder or len(samples) < _FEWEST_SAMPLES or encoding.bits != 8:
        return False
    if job.elements > MAX_ELEMENTS:
        return False
    if encoding.scheme != "hybrid":
        return encoding.scheme == "int8"
    hybrid = (layer for layer, choice in default_choices(job).items() if choice.encoding.scheme == "hybrid")
    return any(weight.kernel_axes for layer in hybrid for weight in layer.weights)


def _decibels(job: Job, baseline: Baseline) -> list[float]:
    with job.runtime.load(build(job, default_choices(job)).model) as quantized:
        measured = measure(baseline, quantized, job.progress, "Trying equalization")
    found = [min(max(score.value, -_CEILING_DB), _CEILING_DB) for score in measured.scores("snr")]
    return found or [_CEILING_DB]


def _merit(decibels: Sequence[float]) -> float:
    """The worst output counts most, but alone it is erratic on so few samples."""
    return (min(decibels) + statistics.mean(decibels)) / 2

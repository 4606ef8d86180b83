"""Equalizing a model's activations where some of the calibration samples show that it needs that, and gains by it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from quantizer.evaluation.measure import Baseline
from quantizer.evaluation.outputs import Output
from quantizer.pipeline.job import Job
from quantizer.pipeline.stages import build, default_choices
from quantizer.search.candidates import encoded_plans
from quantizer.search.judging_samples import (
    FEWEST_SAMPLES,
    is_better,
    judging_and_others,
    judging_baseline,
    output_decibels,
)

#: A model that is this accurate is not worth calibrating a second time. Classifiers keep their top-1 from about 25 dB.
_ENOUGH_DB = 30.0
#: Generated samples misjudge which channels are narrow, so they serve only for a model that is otherwise ruined.
_RUINED_DB = 10.0
_MOST_FITTING = 256  # a channel's range grows little beyond this many
MAX_ELEMENTS = 1 << 27  # the rescaled weights are held in memory


@contextmanager
def best_job(job: Job, outputs: Sequence[Output], will_search: bool = False) -> Iterator[Job]:
    """The job itself, or its equalized form."""
    if not job.calibrator or not _may_gain(job):
        yield job
        return
    samples = job.calibrator.typical_samples
    judging, fitting = judging_and_others(samples)  # the factors would flatter the samples that they came from
    before = baseline = None
    if job.recipe.equalize is None:
        baseline = judging_baseline(job, judging, outputs)
        if will_search:  # most models are not equalized, and their samples then need not be run again
            encoded_plans(job)
        before = _decibels(job, baseline)
        if min(before) >= (_RUINED_DB if samples.is_random else _ENOUGH_DB):
            yield job
            return
    from quantizer.pipeline.equalizing import equalized

    with equalized(job, fitting.spread(_MOST_FITTING)) as other:
        if other and before and baseline and not is_better(_decibels(other, baseline), before):
            other = None
        yield other or job


def _may_gain(job: Job) -> bool:
    """Under hybrid that takes convolutions, since the input of a dense layer is smoothed instead."""
    if not job.calibrator or job.recipe.equalize is False or job.model.rescaling_record:
        return False
    if job.prepared.trained or job.model.trained_ranges():  # it was trained for the ranges that it has
        return False
    samples, encoding = job.calibrator.samples, job.recipe.settings.encoding()
    if job.recipe.equalize:
        return True
    if samples.stateful or samples.decoder or len(samples) < FEWEST_SAMPLES or encoding.bits != 8:
        return False
    if job.elements > MAX_ELEMENTS:
        return False
    if encoding.scheme != "hybrid":
        return encoding.scheme == "int8"
    hybrid = (layer for layer, choice in default_choices(job).items() if choice.encoding.scheme == "hybrid")
    return any(weight.kernel_axes for layer in hybrid for weight in layer.weights)


def _decibels(job: Job, baseline: Baseline) -> list[float]:
    return output_decibels(job, build(job, default_choices(job)).model, baseline, "Trying equalization")

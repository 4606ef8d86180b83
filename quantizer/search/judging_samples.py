"""Choosing between two ways to quantize by some of the calibration samples, so that those held out have no say."""

import statistics
from collections.abc import Sequence

from quantizer.core.model import Model
from quantizer.data.samples import Samples
from quantizer.evaluation.measure import Baseline, measure, record_baseline
from quantizer.evaluation.outputs import Output
from quantizer.pipeline.job import Job

_SHARE, _MOST = 6, 32  # one sample in six judges
FEWEST_SAMPLES = 2 * _SHARE
_LEAST_GAIN_DB = 0.5
_CEILING_DB = 60.0  # an output that is exact must not outweigh the others


def judging_and_others(samples: Samples) -> tuple[Samples, Samples]:
    step = max(_SHARE, len(samples) // _MOST)
    others = (at for at in range(len(samples)) if (at + 1) % step)
    return samples.select(range(step - 1, len(samples), step)), samples.select(others)


def judging_baseline(job: Job, samples: Samples, outputs: Sequence[Output]) -> Baseline:
    """Outputs that are clipped on purpose have no SNR to keep."""
    outputs = [output for output in outputs if output.label not in job.recipe.ranges] or outputs
    return record_baseline(job.exact, samples, outputs, job.progress)


def output_decibels(job: Job, model: Model, baseline: Baseline, task: str) -> list[float]:
    with job.runtime.load(model) as quantized:
        measured = measure(baseline, quantized, job.progress, task)
    found = [min(max(score.value, -_CEILING_DB), _CEILING_DB) for score in measured.scores("snr")]
    return found or [_CEILING_DB]


def is_better(after: Sequence[float], before: Sequence[float]) -> bool:
    return _merit(after) >= _merit(before) + _LEAST_GAIN_DB


def _merit(decibels: Sequence[float]) -> float:
    """The worst output counts most, but alone it is erratic on so few samples."""
    return (min(decibels) + statistics.mean(decibels)) / 2

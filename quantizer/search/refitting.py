"""Calibrating a poor full-integer model block by block, where that measures better."""

from collections.abc import Sequence

from quantizer.evaluation.outputs import Output
from quantizer.numerics.snr import POOR_DB
from quantizer.pipeline.job import Job
from quantizer.pipeline.rewriting import Built
from quantizer.pipeline.sequential import build_sequentially
from quantizer.search.judging_samples import (
    FEWEST_SAMPLES,
    is_better,
    judging_and_others,
    judging_baseline,
    output_decibels,
)

#: A tensor's scale depends on its neighbours, so each block is cut from the whole, and time grows with this squared.
MAX_LAYERS = 400
_TASK = "Trying block by block"


def refitted_if_better(job: Job, plain: Built, outputs: Sequence[Output]) -> Built:
    calibrator = job.calibrator
    if not calibrator or job.recipe.statistics or job.recipe.settings.encoding().scheme != "int8":
        return plain
    samples = calibrator.typical_samples
    is_unsuited = samples.is_random or samples.stateful or samples.decoder or len(samples) < FEWEST_SAMPLES
    is_calibrated = any(layer.rounding == "calibrated" for layer in plain.plan)
    if is_unsuited or not is_calibrated or len(job.model.layers) > MAX_LAYERS:
        return plain
    baseline = judging_baseline(job, judging_and_others(samples)[0], outputs)
    before = output_decibels(job, plain.model, baseline, _TASK)
    if min(before) >= POOR_DB or calibrator.route is None:
        return plain
    built = build_sequentially(job, plain.planned)
    return built if is_better(output_decibels(job, built.model, baseline, _TASK), before) else plain

"""The check without data for a decoder: its predictions, on a little text that the float model writes."""

from dataclasses import replace

import numpy as np

from quantizer.core.check import Check
from quantizer.core.errors import ModelError
from quantizer.data.generators.writing import DESCRIPTION, Writer
from quantizer.data.spool import Spool
from quantizer.evaluation.measure import Baseline, measure
from quantizer.evaluation.options import Judging
from quantizer.evaluation.outputs import find_outputs
from quantizer.numerics.divergence import GOOD_KL, POOR_KL
from quantizer.pipeline.job import Job, calibrated_on
from quantizer.pipeline.rewriting import Built
from quantizer.pipeline.sequential import build_best
from quantizer.recipe.rules import Generated
from quantizer.search.found import Found
from quantizer.search.trial_run import TooLarge

#: The check is to take seconds, and 1e10 multiply-adds are about five when they come a token at a time.
_WORK, _TOKENS, _MOST_TEXTS, _MOST_WEIGHTS = 1e10, 24, 16, 2_000_000_000
#: A repair that nobody asked for should take no more than a few minutes, so it writes less than `--synthetic` does.
_REPAIR_SHARE, _FEWEST_PROMPTS, _MOST_REPAIRED = 3, 4, 600_000_000


def checked_text(job: Job, found: Found, writer: Writer, may_repair: bool) -> tuple[Job, Found]:
    """A repair only calibrates. No layer gets more bits, since the size was the user's choice."""
    baseline = _baseline(job, writer)
    try:
        check = _checked(job, found.built, baseline)
        if may_repair and _is_worth_repairing(job, found.built, check):
            fitted, built = _calibrated(job, found.built, writer)
            if ((after := _checked(fitted, built, baseline)).kl or 0) < (check.kl or 0):
                job, found = fitted, replace(found, built=built)
                check = replace(after, repaired=True, snr_db_before=check.snr_db, kl_before=check.kl)
    except ModelError as error:
        return job, replace(found, warnings=(*found.warnings, f"the float model runs, but {error}"))
    assert check.kl is not None
    poor = (
        f"the result is poor on {DESCRIPTION}: a KL divergence of {check.kl:.2g} nats a token. "
        "Calibrating with --data TEXT would lower it, and --max-kl 0.1 would keep the sensitive layers in more bits"
    )
    return job, replace(found, check=check, warnings=(*found.warnings, *[poor] * (check.kl > POOR_KL)))


def _checked(job: Job, built: Built, baseline: Baseline) -> Check:
    job.exact.set_down()
    with job.runtime.measuring(built.model, is_decoder=True) as quantized:
        return measure(baseline, quantized, job.progress, "Checking on generated text").as_check(DESCRIPTION)


def _is_worth_repairing(job: Job, built: Built, check: Check) -> bool:
    is_narrow = any(choice.encoding.is_packed for choice in built.planned.values())
    is_open = job.calibrator is None and job.recipe.settings.rounding in (None, "auto")
    return is_open and is_narrow and job.elements <= _MOST_REPAIRED and (check.kl or 0) > GOOD_KL


def _calibrated(job: Job, plain: Built, writer: Writer) -> tuple[Job, Built]:
    plan = Generated(max(writer.calibrating_count // _REPAIR_SHARE, _FEWEST_PROMPTS))
    samples = writer.calibration(job.exact, plan.samples)
    job.exact.set_down()
    fitted = calibrated_on(replace(job, recipe=replace(job.recipe, generated=plan)), samples)
    return fitted, build_best(fitted, plain.planned)


def _baseline(job: Job, writer: Writer) -> Baseline:
    """The float model's logits are those that it wrote the text by."""
    decoder, texts, values = writer.windows.decoder, [], Spool()
    if decoder.weights > _MOST_WEIGHTS:
        raise TooLarge(f"over {_MOST_WEIGHTS:,} weights")
    count = int(np.clip(_WORK / (_TOKENS * max(decoder.weights, 1)), 1, _MOST_TEXTS))
    outputs = find_outputs(job.original, job.exact, writer.samples([]), Judging())
    for tokens, logits in writer.written(job.exact, range(count), _TOKENS):
        texts.append(tokens)
        values.append({decoder.logits.name: logits[decoder.prompt_of(len(tokens)) :]})
    return Baseline(writer.samples(texts), outputs, values)

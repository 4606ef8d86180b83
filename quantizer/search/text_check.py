"""The check without data for a decoder: its predictions, on a little text that the float model writes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from quantizer.core.check import Check
from quantizer.core.encoding import Choice
from quantizer.core.errors import ModelError
from quantizer.data.generators.writing import DESCRIPTION, Writer
from quantizer.data.spool import Spool
from quantizer.evaluation.measure import Baseline, measure
from quantizer.evaluation.options import Judging
from quantizer.evaluation.outputs import find_outputs
from quantizer.numerics.divergence import GOOD_KL, POOR_KL
from quantizer.pipeline import planning
from quantizer.pipeline.job import Job, calibrated_on
from quantizer.pipeline.rewriting import Built
from quantizer.pipeline.sequential import build_best
from quantizer.pipeline.stages import build
from quantizer.recipe.rules import Generated
from quantizer.search import raising
from quantizer.search.found import Found
from quantizer.search.trial_run import TooLarge, rehearse_if_onnx

#: The check is to take seconds, and 1e10 multiply-adds are about five when they come a token at a time.
_WORK, _TOKENS, _MOST_TEXTS, _MOST_WEIGHTS = 1e10, 24, 16, 2_000_000_000
#: A repair that nobody asked for should take no more than a few minutes, so it writes less than `--synthetic` does.
_REPAIR_SHARE, _FEWEST_PROMPTS, _MOST_REPAIRED = 3, 4, 600_000_000
#: The check can read twice what real text gives. Float activations are slower, so they have to halve the divergence.
_DOUBTFUL_KL, _WORTH_THE_TIME = 2 * GOOD_KL, 2


def checked_text(job: Job, found: Found, writer: Writer, may_repair: bool) -> tuple[Job, Found]:
    """A repair gives no weight more bits, since the size was the user's choice."""
    baseline = _baseline(job, writer)
    try:
        check = first = _checked(job, found.built, baseline)
        for fitted, built, gain in _repairs(job, found.built, first, writer) if may_repair else ():
            if gain * ((after := _checked(fitted, built, baseline)).kl or 0) < (check.kl or 0):
                job, found = fitted, replace(found, built=built)
                check = replace(after, repaired=True, snr_db_before=first.snr_db, kl_before=first.kl)
            if (check.kl or 0) <= _DOUBTFUL_KL:
                break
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


def _repairs(job: Job, plain: Built, check: Check, writer: Writer) -> Iterator[tuple[Job, Built, float]]:
    """Each with the factor by which it has to lower the divergence."""
    if _is_worth_repairing(job, plain, check):
        yield *_calibrated(job, plain, writer), 1
    elif (rungs := raising.rungs(job.recipe.settings)) and (check.kl or 0) > _DOUBTFUL_KL:
        # A few huge channels ruin 8-bit activations, most often in the head, as in GPT-2.
        hybrid = [x for x, c in plain.planned.items() if job.requests[x].is_open and c.encoding.scheme == "hybrid"]
        heads = [layer for layer in hybrid if layer.weights[0].channels == writer.windows.decoder.vocabulary]
        for layers in filter(None, (heads, hybrid)):
            wanted = plain.planned | dict.fromkeys(layers, Choice(rungs[0], raising.RAISED))
            yield job, build(job, planning.plan(job.model, wanted, job.target)), _WORTH_THE_TIME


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
    rehearse_if_onnx(job.original, decoder.feeds(None, decoder.decode, np.zeros(1, int)))
    count = int(np.clip(_WORK / (_TOKENS * max(decoder.weights, 1)), 1, _MOST_TEXTS))
    outputs = find_outputs(job.original, job.exact, writer.samples([]), Judging())
    for tokens, logits in writer.written(job.exact, range(count), _TOKENS):
        texts.append(tokens)
        values.append({decoder.logits.name: logits[decoder.prompt_of(len(tokens)) :]})
    return Baseline(writer.samples(texts), outputs, values)

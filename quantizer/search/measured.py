"""A run with samples or a budget: find what to judge, build or search, and measure."""

from dataclasses import replace

from quantizer.core.errors import OptionError
from quantizer.core.progress import Stage, announce
from quantizer.data.samples import Samples
from quantizer.evaluation.measure import Baseline, measure, record_baseline
from quantizer.evaluation.options import Judging
from quantizer.evaluation.outputs import find_outputs
from quantizer.evaluation.state import Remarks, unmeasured_state
from quantizer.pipeline import sequential
from quantizer.pipeline.decisions import protect_outputs
from quantizer.pipeline.job import Job
from quantizer.pipeline.stages import default_choices
from quantizer.search.budget import Budget
from quantizer.search.equalizing import best_job
from quantizer.search.found import Found
from quantizer.search.judge import refuse_empty
from quantizer.search.search import search


def find_model(job: Job, budget: Budget, held_out: Samples | None, judging: Judging, continues: bool = False) -> Found:
    """The best model within the budget or, without one, the one that the options describe.

    `continues` says that `held_out` was split from the end of the calibration samples' stream.
    """
    if budget.is_given:
        announce(job.progress, Stage("preparing"))
    calibration = job.calibrator.samples if job.calibrator else None
    examples = _examples(calibration, held_out)
    decoder = examples and examples.decoder
    if decoder and budget.max_drop is not None:
        raise OptionError("--max-drop is for classifiers; on text, use --max-kl or --metric top1 with --min-metric")
    outputs = find_outputs(job.model, job.reference, examples, judging) if examples else ()
    job = protect_outputs(job, outputs, judging.metric, keeps_snr=budget.min_snr is not None)
    lead_in = calibration if continues and calibration and calibration.stateful else None
    baseline = record_baseline(job.exact, held_out, outputs, job.progress, lead_in) if held_out else None
    if baseline and (budget.task or budget.max_drop is not None) and not decoder:
        refuse_empty(budget, measure(baseline, job.reference, job.progress, "Checking the samples"))
    state = unmeasured_state(job.model, job.reference, held_out) if held_out else Remarks()
    with best_job(job, outputs, budget.is_given) as best:
        found = replace(_found(best, budget, baseline, judging), job=replace(best, reference=job.reference))
    if found.miss and best.is_equalized and job.recipe.equalize is None:
        # Equalization adds some bytes and operators, which a budget may have no room for.
        found = min(found, _found(job, budget, baseline, judging), key=lambda each: bool(each.miss))
    notes = [note for each in (calibration, held_out) if each for note in each.notes]
    notes += [
        f"Output '{output.name}' is clipped to {ends[0]:.3g} to {ends[1]:.3g}, where its decision lies, "
        "so its SNR may be low."
        for output in outputs
        if (ends := job.recipe.ranges.get(output.label))
    ]
    if held_out:
        notes += [*state.notes, *_unmeasured_signatures(job, held_out)]
        found = replace(found, warnings=(*found.warnings, *state.warnings))
    return replace(found, notes=tuple(dict.fromkeys([*notes, *found.notes])), ranges=job.recipe.ranges)


def _found(job: Job, budget: Budget, baseline: Baseline | None, judging: Judging) -> Found:
    if budget.is_given:
        return search(job, budget, baseline, spares_unjudged=not judging.output_names)
    built = sequential.build_best(job, default_choices(job))
    with job.runtime.measuring(built.model, bool(baseline and baseline.samples.decoder)) as quantized:
        return Found(built, measure(baseline, quantized, job.progress) if baseline else None)


def _examples(calibration: Samples | None, held_out: Samples | None) -> Samples | None:
    """What shows the outputs' nature. It shapes the model, so held-out samples serve only where there are no others."""
    if calibration and (not held_out or held_out.by_signature().keys() <= calibration.by_signature().keys()):
        return calibration
    return held_out


def _unmeasured_signatures(job: Job, held_out: Samples) -> list[str]:
    fed = [entry.signature for entry in held_out.decoder.entries] if held_out.decoder else list(held_out.by_signature())
    others = [f"'{entry.signature}'" for entry in job.model.entry_points if entry.signature not in fed]
    advice = "" if held_out.decoder else " --data SIGNATURE=PATH gives each its own samples."
    return [f"Not measured: signature {', '.join(others)}.{advice}"] * bool(others)

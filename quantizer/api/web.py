"""A folder for the browser. No one form is best on WebGPU and on wasm, so it is quantized once for each."""

from collections.abc import Callable
from dataclasses import replace

from quantizer.core.model import Model
from quantizer.evaluation.findings import verdict_of
from quantizer.formats.folders.folder import Folder
from quantizer.formats.folders.web import WebFolder, read_config
from quantizer.pipeline.latency import latency_of
from quantizer.recipe.rules import Recipe
from quantizer.report.words import size_text
from quantizer.search.budget import Budget
from quantizer.search.outcome import Outcome


def for_both_devices(folder: Model, recipe: Recipe, budget: Budget, run: Callable[[Recipe], Outcome]) -> Outcome:
    """Return the outcome for WebGPU, with the files for wasm in its model and their findings in its verdict."""
    assert isinstance(folder, Folder)
    read_config(folder)  # so that a folder without one is refused before any work
    first = second = run(recipe)
    if not (first.miss or first.is_interrupted):
        # Under 8 bits a product takes longer on wasm than in float.
        settings = replace(
            recipe.settings, bits=8 if budget.trades_accuracy else None, granularity=None, block_size=None
        )
        targeting = {**recipe.targeting, "target": first.job.target.companion}
        second = run(replace(recipe, settings=settings, targeting=targeting))
    if second.miss or second.is_interrupted:  # the first is right on wasm too, and only slower
        first = second = replace(first, is_interrupted=second.is_interrupted)
    assert isinstance(first.built.model, Folder) and isinstance(second.built.model, Folder)
    model = WebFolder.of(first.built.model, second.built.model)
    if second is first:
        return replace(first, built=replace(first.built, model=model))
    latency = latency_of(folder, second.built.model, second.job.target, second.job.phases, None)
    note = f"These are the files for WebGPU. Those for wasm have {size_text(second.built.model.size)}."
    more = [
        replace(x, subject=replace(x.subject, name=f"{x.subject.name} on wasm"), is_variant=True)
        for x in second.findings
    ]
    findings = (*first.findings, *more)
    built = replace(first.built, model=model, warnings=(*first.built.warnings, *second.built.warnings))
    verdict = verdict_of(findings) if findings else first.verdict
    return replace(first, built=built, findings=findings, verdict=verdict, notes=(*first.notes, note), latency=latency)

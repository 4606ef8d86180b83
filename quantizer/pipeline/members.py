"""One model of a bundle as a job of its own, and what came of that put back into the bundle's result."""

from dataclasses import replace

from quantizer.core.model import Prepared
from quantizer.core.plan import Applied
from quantizer.formats.containers.bundle import Bundle
from quantizer.formats.opening import members_of
from quantizer.pipeline.job import Job
from quantizer.pipeline.rewriting import Built


def job_for(job: Job, member: str) -> Job:
    """Without samples. Its layers are the same objects as the bundle's, so their encoded weights are shared."""
    model = members_of(job.model)[member]
    requests = {layer: job.requests[layer] for layer in model.layers if layer in job.requests}
    original, recipe = members_of(job.original)[member], replace(job.recipe, generated=None)
    own = (
        Applied(x.name, tuple(name for name in x.layers if Bundle.owner(name) == member)) for x in job.prepared.passes
    )
    prepared = Prepared(model, tuple(each for each in own if each.layers))
    return replace(
        job, model=model, recipe=recipe, original=original, prepared=prepared, requests=requests, calibrator=None
    )


def built_for(built: Built, member: str) -> Built:
    planned = {layer: choice for layer, choice in built.planned.items() if Bundle.owner(layer) == member}
    plan = tuple(row for row in built.plan if Bundle.owner(row.name) == member)
    return Built(members_of(built.model)[member], planned, plan, (), ())


def with_member(job: Job, built: Built, member: str, new: Built) -> Built:
    assert isinstance(built.model, Bundle)
    rows = {row.name: row for row in new.plan}
    passes: dict[str, list[str]] = {}
    for each in built.passes:
        kept = [name for name in each.layers if Bundle.owner(name) != member]
        if kept or not each.layers:
            passes.setdefault(each.name, []).extend(kept)
    for each in new.passes:
        passes.setdefault(each.name, []).extend(each.layers)

    def updated(old: tuple[str, ...], own: tuple[str, ...]) -> tuple[str, ...]:
        others = (text for text in old if not text.startswith(f"{member}: ") or text in job.prepared.warnings)
        return (*others, *(f"{member}: {text}" for text in own))

    return replace(
        built,
        model=built.model.with_members({member: new.model}, built.model.name),
        planned=built.planned | new.planned,
        plan=tuple(rows.get(row.name, row) for row in built.plan),
        warnings=updated(built.warnings, new.warnings),
        notes=updated(built.notes, new.notes),
        passes=tuple(Applied(name, tuple(layers)) for name, layers in passes.items()),
    )

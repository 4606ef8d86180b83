"""The job for a model whose activations are equalized: a float model with the same outputs that quantizes better."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from quantizer.calibration.channels import collect_channels
from quantizer.calibration.equalization import equalization
from quantizer.core.encoding import UNCHANGED
from quantizer.core.errors import OptionError
from quantizer.core.plan import EQUALIZATION
from quantizer.data.samples import Samples
from quantizer.graph.flow import flow_of
from quantizer.graph.rescaling.edits import edits_for, rescale
from quantizer.graph.rescaling.gates import saturating_inputs
from quantizer.pipeline.job import Job, calibrated_on
from quantizer.recipe.matching import match_rules

#: Puts a limit more than a step beyond where a function saturates, so that rounding cannot bring it short.
_MARGIN = 1.01


@contextmanager
def equalized(job: Job, samples: Samples) -> Iterator[Job | None]:
    """With factors from these samples. None if no tensor would gain."""
    assert job.calibrator
    flow, kept, is_static = flow_of(job.model), _kept_layers(job), job.recipe.settings.encoding().is_full_integer
    flow = replace(flow, pinned={*flow.pinned, *job.recipe.ranges})
    has_float = job.target.folds_constants and not job.target.has_integer_ends
    found = equalization(flow, collect_channels(job.reference, samples, flow, job.progress), kept, is_static, has_float)
    edits = edits_for(flow, found.rescaling)
    if not edits.weights:
        yield None
        return
    rescaled = rescale(job.model, edits)
    model = rescaled.model
    limits = saturating_inputs(flow_of(model)) | {label: (floor, float("inf")) for label, floor in found.floors.items()}
    limits = {label: (low * _MARGIN, high * _MARGIN) for label, (low, high) in limits.items()}
    twins = {layer.name: layer for layer in model.layers}
    changed = [layer.name for layer in job.model.layers if layer in edits.weights or layer in edits.scaled]
    with job.runtime.load(model) as reference:
        other = replace(
            job,
            model=model,
            recipe=replace(job.recipe, equalize_except=tuple(sorted(kept))),
            requests={twins[layer.name]: request for layer, request in job.requests.items()},
            reference=reference,
            prepared=job.prepared.then(model, EQUALIZATION, changed, rescaled.warnings),
            guarded=frozenset(twins[layer.name] for layer in job.guarded),
            added=frozenset(model.layers) - {twins[layer.name] for layer in job.model.layers},
        )
        yield calibrated_on(other, job.calibrator.samples, limits)


def _kept_layers(job: Job) -> set[str]:
    """Those that the user asked to leave alone. A recipe that asks for equalization lists them itself, since a saved
    one also leaves alone the layers that a budget raised."""
    recipe, names = job.recipe, {layer.name for layer in job.model.layers}
    if unknown := set(recipe.equalize_except) - names:
        raise OptionError(f"the recipe has {min(unknown)!r} in equalize_except, but the model has no such layer")
    rules = [replace(x, may_miss=True) for x in recipe.rules if recipe.equalize is None or x.origin == "--skip"]
    matched = match_rules(rules, job.original.layers).items()
    alone = {layer.name for layer, rule in matched if rule.settings.over(recipe.settings).encoding() == UNCHANGED}
    return {*recipe.equalize_except, *(alone & names)}

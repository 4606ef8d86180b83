"""The job for a model whose activations are equalized: a float model with the same outputs that quantizes better."""

from dataclasses import replace

from quantizer.algorithms.equalization import equalization
from quantizer.calibration.channels import collect_channels
from quantizer.core.encoding import UNCHANGED
from quantizer.core.errors import OptionError
from quantizer.core.graph import Edits
from quantizer.core.plan import EQUALIZATION
from quantizer.data.samples import Samples
from quantizer.graph.flow import flow_of
from quantizer.graph.qat_ranges import qat_ranges
from quantizer.graph.rescaling import rescaling_record
from quantizer.graph.rescaling.edits import edits_for, rescale
from quantizer.graph.rescaling.gates import saturating_inputs
from quantizer.numerics.channels import Channels
from quantizer.pipeline.job import Job
from quantizer.recipe.matching import match_rules

#: Puts a limit more than a step beyond where a function saturates, so that rounding cannot bring it short.
_MARGIN = 1.01
MAX_ELEMENTS = 1 << 27  # the rescaled weights are held in memory
#: One calibration sample in this many validates, and has no say in the factors, which would otherwise flatter them.
_VALIDATING_SHARE, _MOST_VALIDATING = 6, 32
FEWEST_VALIDATING = 2
_MOST_FITTING = 256  # a channel's range grows little beyond this many


def may_equalize(job: Job) -> bool:
    """Tell whether equalization is worth a try. Under hybrid, dense layers are smoothed instead."""
    if not job.calibrators or job.recipe.equalize is False or rescaling_record(job.model):
        return False
    if job.prepared.qat_layers or qat_ranges(job.model):  # it was trained for the ranges that it has
        return False
    if job.recipe.equalize:
        return True
    samples, encoding = job.calibrators[0].samples, job.recipe.settings.encoding()
    if samples.workload.is_serial or samples.workload.logits or len(samples) < 2 * _VALIDATING_SHARE:
        return False
    if encoding.bits != 8 or job.elements > MAX_ELEMENTS:
        return False
    if encoding.scheme != "hybrid":
        return encoding.scheme == "int8"
    hybrid = (layer for layer, choice in job.default_choices.items() if choice.encoding.scheme == "hybrid")
    return any(weight.kernel_axes for layer in hybrid for weight in layer.weights)


def fitting_and_validating(samples: Samples) -> tuple[Samples, Samples]:
    """Split calibration samples into those that set the factors, and a few that can then judge them."""
    step = max(_VALIDATING_SHARE, len(samples) // _MOST_VALIDATING)
    fitting = samples.select(at for at in range(len(samples)) if (at + 1) % step).spread(_MOST_FITTING)
    return fitting, samples.select(range(step - 1, len(samples), step))


def equalized(job: Job) -> Job | None:
    """Return the job for the equalized model, or None if no tensor would gain."""
    flow, kept, is_static = flow_of(job.model), kept_layers(job), job.recipe.settings.encoding().is_full_integer
    flow, seen = replace(flow, pinned={*flow.pinned, *job.recipe.ranges}), dict[str, Channels]()
    for calibrator in [each for each in job.calibrators if not each.samples.is_generated] or job.calibrators:
        samples, _ = fitting_and_validating(calibrator.typical_samples)
        seen |= collect_channels(job.reference, samples, flow, job.progress)
    has_float = job.target.folds_constants and not job.target.has_integer_ends
    found = equalization(flow, seen, kept, is_static, has_float)
    edits = edits_for(flow, found.rescaling)
    if not edits.weights:
        return None
    job = rescaled(job, edits, EQUALIZATION)
    limits = saturating_inputs(flow_of(job.model)) | {x: (floor, float("inf")) for x, floor in found.floors.items()}
    limits = {label: (low * _MARGIN, high * _MARGIN) for label, (low, high) in limits.items()}
    calibrators = tuple(replace(each, limits=limits) for each in job.calibrators)
    return replace(job, recipe=replace(job.recipe, equalize_except=tuple(sorted(kept))), calibrators=calibrators)


def rescaled(job: Job, edits: Edits, name: str) -> Job:
    """Return the job for the model with these edits, which are listed as the pass of that name."""
    made = rescale(job.model, edits)
    model, reference = made.model, job.resources.enter_context(job.runtime.load(made.model))
    twins = {layer.name: layer for layer in model.layers}
    changed = [layer.name for layer in job.model.layers if layer in edits.weights or layer in edits.scaled]
    return replace(
        job,
        model=model,
        requests={twins[layer.name]: request for layer, request in job.requests.items()},
        reference=reference,
        prepared=job.prepared.then(model, name, changed, made.warnings),
        calibrators=tuple(replace(each, model=model, executor=reference) for each in job.calibrators),
        guarded=frozenset(twins[layer.name] for layer in job.guarded),
        added=frozenset(model.layers) - {twins[layer.name] for layer in job.model.layers},
    )


def kept_layers(job: Job) -> set[str]:
    """Those that the user asked to leave alone. A recipe that asks for equalization lists them itself, since a saved
    one also leaves alone the layers that a budget raised."""
    recipe, names = job.recipe, {layer.name for layer in job.model.layers}
    if unknown := set(recipe.equalize_except) - names:
        raise OptionError(f"the recipe has {min(unknown)!r} in equalize_except, but the model has no such layer")
    rules = [replace(x, may_miss=True) for x in recipe.rules if recipe.equalize is None or x.origin == "--skip"]
    matched = match_rules(rules, job.original.layers).items()
    alone = {layer.name for layer, rule in matched if rule.settings.over(recipe.settings).encoding() == UNCHANGED}
    return {*recipe.equalize_except, *(alone & names)}

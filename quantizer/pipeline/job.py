"""One model with its options and samples, from which any number of quantized models can be built."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from quantizer.core.encoding import UNCHANGED, Encoding
from quantizer.core.errors import OptionError
from quantizer.core.layers import Layer, Weight
from quantizer.core.model import Model, Prepared
from quantizer.core.plan import EQUALIZATION
from quantizer.core.progress import Progress
from quantizer.core.runner import Executor
from quantizer.core.target import Target
from quantizer.core.timing import Phase
from quantizer.formats.opening import target_for
from quantizer.numerics.ranges import Distribution
from quantizer.pipeline import planning
from quantizer.pipeline.encoding.encoder import Task, WeightEncoder
from quantizer.pipeline.preparing import prepare
from quantizer.pipeline.qat import has_trained_ranges, trained_requests
from quantizer.recipe.rules import Recipe
from quantizer.runtimes.engines import Runtime

if TYPE_CHECKING:
    from quantizer.calibration.calibrator import Calibrator
    from quantizer.data.samples import Samples
    from quantizer.numerics.half import Reach


@dataclass(frozen=True)
class Job:
    """The calibrators and the encoder keep their results, so that the plans of a search share them."""

    model: Model  # prepared: the one whose layers are planned and calibrated
    recipe: Recipe
    target: Target
    requests: dict[Layer, planning.Request]
    runtime: Runtime
    reference: Executor  # runs the float model
    encoder: WeightEncoder
    progress: Progress
    original: Model  # the user's, which results are measured against
    exact: Executor  # runs that one
    prepared: Prepared
    phases: Sequence[Phase]  # the calls by which time is estimated
    resources: ExitStack  # closes what the job opens later
    calibrators: tuple[Calibrator, ...] = ()  # no two serve the same model of a bundle, and the user's own is first
    fits_generated: bool = True  # False gives the model that generated samples may judge
    guarded: frozenset[Layer] = frozenset()  # a budget may raise these above their request, but not lower them
    added: frozenset[Layer] = frozenset()  # by equalization. They have no requests
    reaches: Mapping[str, Reach] = field(default_factory=dict)  # by label, for a target that may compute in float16

    @property
    def is_equalized(self) -> bool:
        return any(each.name == EQUALIZATION for each in self.prepared.passes)

    def calibrator_of(self, weight: Weight) -> Calibrator | None:
        return next((each for each in self.calibrators if weight in each.operands), None)

    def fits_to(self, calibrator: Calibrator) -> bool:
        """Tell whether weights are rounded to suit the calibrator's samples."""
        return calibrator.fits_weights and (self.fits_generated or not calibrator.samples.is_generated)

    def encode(self, tasks: Iterable[Task]) -> None:
        """Have the encoder hold each of these weights in its form."""
        self.encoder.encode(tasks, lambda needs: (x for each in self.calibrators for x in each.statistics(needs)))

    def distributions(self) -> dict[str, Distribution]:
        """Return the activations' values on the samples, with those that have a range clipped to it."""
        found: dict[str, Distribution] = {}
        for calibrator in self.calibrators:
            seen, ranges = calibrator.distributions, {**calibrator.limits, **self.recipe.ranges}
            found |= {**seen, **{label: seen[label].clamped(*ends) for label, ends in ranges.items() if label in seen}}
        return found

    @cached_property
    def default_choices(self) -> planning.Choices:
        """What each layer gets by the options alone."""
        return planning.plan(self.model, {layer: each.choice for layer, each in self.requests.items()}, self.target)

    @cached_property
    def elements(self) -> int:
        """Of all the weights, each counted once."""
        return sum(weight.size for weight in {weight for layer in self.requests for weight in layer.weights})


@contextmanager
def open_job(
    original: Model, recipe: Recipe, runtime: Runtime, phases: Sequence[Phase], samples: int, progress: Progress
) -> Iterator[Job]:
    """Give the job, which has no calibrator yet. `samples` is about how many will be run."""
    target = target_for(original, recipe.targeting)
    original.check()
    prepared = prepare(original, recipe, target.has_gelu)
    model = prepared.model
    requests = planning.requests(model, recipe, target, original)
    _check(model, recipe, target)
    requests = trained_requests(prepared, requests, target)
    with ExitStack() as resources:
        runtime = replace(runtime, taps_all=bool(integer_scheme(recipe)) or target.has_float16)
        runtime = resources.enter_context(runtime.for_job(model, phases, samples))
        reference = resources.enter_context(runtime.load(model))
        exact = reference if model is original else resources.enter_context(runtime.load(original))
        encoder = WeightEncoder(runtime.threads or 1, progress)
        yield Job(
            model, recipe, target, requests, runtime, reference, encoder, progress, original, exact, prepared, phases,
            resources,
        )  # fmt: skip


def calibrated_on(job: Job, samples: Samples, fits_weights: bool = True) -> Job:
    """Return the job with one more calibrator."""
    from quantizer.calibration.calibrator import Calibrator

    calibrator = Calibrator(job.model, job.reference, samples, job.progress, job.runtime, fits_weights)
    return replace(job, calibrators=(*job.calibrators, calibrator))


def check_calibration(job: Job) -> None:
    """Raise OptionError if the options need samples that the job lacks, or that may be at the wrong scale."""
    integer = integer_scheme(job.recipe)
    if integer and not job.calibrators and not has_trained_ranges(job.model):
        raise OptionError(f"--scheme {integer} needs --data or --synthetic: samples for the activations' ranges")
    if integer and (guesses := [guess for each in job.calibrators for guess in each.samples.guesses]):
        raise OptionError(f"a full-integer model is wrong for values unlike its samples, and {guesses[0]}")
    if not job.calibrators and any(request.rounding == "calibrated" for request in job.requests.values()):
        raise OptionError("--rounding calibrated needs --data")


def integer_scheme(recipe: Recipe) -> str | None:
    """Return the full-integer scheme that the options or any rule ask for, if there is one."""
    return next((encoding.scheme for encoding in _encodings(recipe) if encoding.is_full_integer), None)


def _encodings(recipe: Recipe) -> set[Encoding]:
    return {recipe.settings.encoding(), *(rule.settings.over(recipe.settings).encoding() for rule in recipe.rules)}


def _check(model: Model, recipe: Recipe, target: Target) -> None:
    target.check(_encodings(recipe) - {UNCHANGED})
    if target.has_integer_ends and not integer_scheme(recipe):
        raise OptionError("--input-type and --output-type need --scheme int8 or int16x8")
    tensors = {label for layer in model.layers for label in (*layer.inputs, *layer.outputs)} if recipe.ranges else ()
    if unknown := next((label for label in recipe.ranges if label not in tensors), None):
        raise OptionError(f"the recipe gives a range for {unknown!r}, but the model has no such tensor")
    operators = {layer.operator for layer in model.layers}
    for custom in recipe.custom_operators:
        if custom.name not in operators:
            raise OptionError(f"the recipe declares {custom.name!r}, but the model has: {', '.join(sorted(operators))}")

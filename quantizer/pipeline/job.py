"""One model with its options and samples, from which any number of quantized models can be built."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from quantizer.core.encoding import UNCHANGED
from quantizer.core.errors import OptionError
from quantizer.core.layers import Layer
from quantizer.core.model import Model, Prepared
from quantizer.core.plan import EQUALIZATION
from quantizer.core.progress import Progress
from quantizer.core.target import Target
from quantizer.formats.opening import target_for
from quantizer.pipeline import planning
from quantizer.pipeline.encoding.encoder import WeightEncoder
from quantizer.pipeline.preparing import prepare
from quantizer.pipeline.trained import has_trained_ranges, trained_requests
from quantizer.recipe.rules import Recipe
from quantizer.runtimes.engines import Executor, Runtime
from quantizer.runtimes.suiting import suited

if TYPE_CHECKING:
    from quantizer.calibration.calibrator import Calibrator
    from quantizer.data.samples import Samples


@dataclass(frozen=True)
class Job:
    """The calibrator and the encoder keep their results, so that the plans of a search share them."""

    model: Model  # prepared: the one whose layers are planned and calibrated
    recipe: Recipe
    target: Target
    requests: dict[Layer, planning.Request]
    runtime: Runtime
    reference: Executor  # runs the float model
    calibrator: Calibrator | None
    encoder: WeightEncoder
    progress: Progress
    original: Model  # the user's, which results are measured against
    exact: Executor  # runs that one
    prepared: Prepared
    guarded: frozenset[Layer] = frozenset()  # a budget may raise these above their request, but not lower them
    added: frozenset[Layer] = frozenset()  # by equalization. They have no requests

    @property
    def is_equalized(self) -> bool:
        return any(each.name == EQUALIZATION for each in self.prepared.passes)

    @cached_property
    def elements(self) -> int:
        """Of all the weights, each counted once."""
        return sum(weight.size for weight in {weight for layer in self.requests for weight in layer.weights})


@contextmanager
def open_job(
    original: Model, recipe: Recipe, samples: Samples | None, runtime: Runtime, progress: Progress
) -> Iterator[Job]:
    """`samples` are those to calibrate on."""
    target = target_for(original, recipe.targeting)
    original.check()
    prepared = prepare(original, recipe)
    model = prepared.model
    requests = planning.requests(model, recipe, target, original, bool(samples and not samples.is_random))
    _check(model, recipe, target, samples)
    requests = trained_requests(prepared, requests, target)
    if not samples and any(request.rounding == "calibrated" for request in requests.values()):
        raise OptionError("--rounding calibrated needs --data")
    count = len(samples) if samples and not (samples.stateful or samples.decoder) else 0
    with suited(runtime, model, count) as runtime, runtime.load(model) as reference, runtime.load(original) as exact:
        exact = reference if model is original else exact
        encoder = WeightEncoder(runtime.threads or 1, None, progress)
        job = Job(
            model, recipe, target, requests, runtime, reference, None, encoder, progress, original, exact, prepared
        )
        yield calibrated_on(job, samples) if samples else job


def calibrated_on(job: Job, samples: Samples, limits: Mapping[str, tuple[float, float]] | None = None) -> Job:
    from quantizer.calibration.calibrator import Calibrator

    calibrator = Calibrator(job.model, job.reference, samples, job.progress, job.runtime, limits or {})
    return replace(
        job, calibrator=calibrator, encoder=WeightEncoder(job.runtime.threads or 1, calibrator.statistics, job.progress)
    )


def _check(model: Model, recipe: Recipe, target: Target, samples: Samples | None) -> None:
    wanted = {recipe.settings.encoding(), *(rule.settings.over(recipe.settings).encoding() for rule in recipe.rules)}
    target.check(wanted - {UNCHANGED})
    integer = next((encoding.scheme for encoding in wanted if encoding.is_full_integer), None)
    if integer and not samples and not has_trained_ranges(model):
        raise OptionError(f"--scheme {integer} needs --data or --synthetic: samples for the activations' ranges")
    if integer and samples and samples.guesses:
        raise OptionError(f"a full-integer model is wrong for values unlike its samples, and {samples.guesses[0]}")
    if not integer and target.has_integer_ends:
        raise OptionError("--input-type and --output-type need --scheme int8 or int16x8")
    tensors = {label for layer in model.layers for label in (*layer.inputs, *layer.outputs)} if recipe.ranges else ()
    if unknown := next((label for label in recipe.ranges if label not in tensors), None):
        raise OptionError(f"the recipe gives a range for {unknown!r}, but the model has no such tensor")
    operators = {layer.operator for layer in model.layers}
    for custom in recipe.custom_operators:
        if custom.name not in operators:
            raise OptionError(f"the recipe declares {custom.name!r}, but the model has: {', '.join(sorted(operators))}")

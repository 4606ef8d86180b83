"""One model, its options and its samples, from which any number of quantized models can be built."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from quantizer.core.encoding import FLOAT16, UNCHANGED, Choice, Encoding
from quantizer.core.errors import OptionError
from quantizer.core.layers import Layer, Operand, Weight
from quantizer.core.model import EntryPoint, Model, Rewritten
from quantizer.core.plan import Changes, LayerPlan
from quantizer.core.progress import Progress
from quantizer.core.runner import Engine, Runner
from quantizer.numerics.encoded import Encoded
from quantizer.pipeline import planning
from quantizer.pipeline.encoding.encoder import Statistics, WeightEncoder
from quantizer.pipeline.encoding.streaming import Form, Method
from quantizer.pipeline.planning import Choices
from quantizer.recipe.rules import Recipe
from quantizer.runtimes.engines import open_runner

if TYPE_CHECKING:
    from quantizer.data.samples import Samples
    from quantizer.numerics.ranges import Distribution


@dataclass(frozen=True)
class Built:
    model: Model
    planned: Choices  # what the rewrite was asked for
    plan: tuple[LayerPlan, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    is_sequential: bool


class Job(ExitStack):
    """Keeps what does not depend on the plan: encoded weights, activation ranges and the float model's runner."""

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        entry: EntryPoint,
        calibration: "Samples | None",
        engine: Engine,
        threads: int,
        progress: Progress,
    ) -> None:
        super().__init__()
        self.model, self.recipe, self.entry, self.calibration = model, recipe, entry, calibration
        self.engine, self.threads, self.progress = engine, threads, progress
        self.target = recipe.target
        self.requests = planning.requests(model, recipe)
        self._check()
        self.encoder = WeightEncoder(threads, self._statistics if calibration else None, progress)

    def _check(self) -> None:
        base = self.recipe.settings.encoding()
        wanted = {base, *(rule.settings.over(self.recipe.settings).encoding() for rule in self.recipe.rules)}
        self.model.check(wanted - {UNCHANGED}, self.target)
        if self.engine == "litert" and self.model.format != "tflite":
            raise OptionError("--engine litert runs .tflite models; ONNX models run on ONNX Runtime")
        integer = next((encoding.scheme for encoding in wanted if encoding.is_full_integer), None)
        if integer and not self.calibration:
            raise OptionError(f"--scheme {integer} needs --data: samples from which to take the activations' ranges")
        if not integer and self.target.has_integer_ends:
            raise OptionError("--input-type and --output-type need --scheme int8 or int16x8")
        if not self.calibration and any(request.rounding == "calibrated" for request in self.requests.values()):
            raise OptionError("--rounding calibrated needs --data")
        operators = {layer.operator for layer in self.model.layers}
        for custom in self.recipe.custom_operators:
            if custom.name not in operators:
                raise OptionError(
                    f"the recipe declares {custom.name!r}, but the model has: {', '.join(sorted(operators))}"
                )

    @cached_property
    def runner(self) -> Runner:
        runner = self.open_runner(self.model)
        self.callback(runner.close)
        return runner

    def open_runner(self, model: Model) -> Runner:
        entry = next(entry for entry in model.entry_points if entry.signature == self.entry.signature)
        return open_runner(model, entry, self.engine, self.threads)

    @cached_property
    def _operands(self) -> dict[Weight, list[Operand]]:
        from quantizer.calibration.hessians import operands_by_weight

        return operands_by_weight(self.model.layers)

    @cached_property
    def typical_samples(self) -> "Samples":
        """Those to take statistics from: one wild sample would outweigh the rest in a covariance."""
        from quantizer.calibration.ranges import without_outliers

        assert self.calibration is not None
        return without_outliers(self.calibration)

    @property
    def _statistics(self) -> Statistics:
        from quantizer.calibration.hessians import InputStatistics

        return InputStatistics(self.runner, self.typical_samples, self._operands, self.progress)

    @cached_property
    def _distributions(self) -> Mapping[str, "Distribution"]:
        from quantizer.calibration.ranges import collect_distributions

        assert self.calibration is not None
        return collect_distributions(self.runner, self.calibration, self.model.activations(), self.progress)

    @cached_property
    def _first_readers(self) -> dict[Weight, Layer]:
        return {weight: layer for layer in reversed(self.requests) for weight in layer.weights}

    def form(self, weight: Weight, encoding: Encoding) -> Form:
        if encoding == FLOAT16:
            return Form(16)
        rounding = self.requests[self._first_readers[weight]].rounding
        method: Method
        if rounding in ("nearest", "balanced"):
            method = "nearest" if rounding == "nearest" else "balanced"
        elif self.calibration and weight in self._operands:
            method = "calibrated"
        else:
            # At 8 bits, balancing gains nothing on dense layers and tables, which are most of a large model.
            method = "balanced" if weight.kernel_axes or encoding.bits == 4 else "nearest"
        operands = self._operands[weight] if method == "calibrated" else []
        # Beside the noise of int4 weights, that of the activations does not count.
        may_smooth = (encoding.scheme, encoding.bits, len(operands)) == ("hybrid", 8, 1) and operands[0].rescales_input
        return Form(encoding.bits, encoding.granularity, encoding.block_size, method, may_smooth)

    def default_plan(self) -> Choices:
        wanted = {layer: request.choice for layer, request in self.requests.items()}
        return planning.plan(self.model, wanted, self.target)

    def prepare(self, plans: Iterable[Choices]) -> None:
        """Encode the weights of several plans together, so that statistics are gathered once."""
        self.encoder.encode(job for choices in plans for job in self.forms(choices).items())

    def forms(self, choices: Choices) -> dict[Weight, Form]:
        changed = ((layer, choice.encoding) for layer, choice in choices.items() if choice.encoding != UNCHANGED)
        return {weight: self.form(weight, encoding) for layer, encoding in changed for weight in layer.weights}

    def build(self, choices: Choices, ready: Mapping[Weight, Encoded] | None = None) -> Built:
        """`ready` holds weights that were calibrated for this plan alone."""
        forms, ready = self.forms(choices), ready or {}
        jobs = [(weight, form) for weight, form in forms.items() if weight not in ready]
        self.encoder.encode(jobs)
        refusals = {job[0]: self.encoder.refused[job] for job in jobs if job in self.encoder.refused}
        if refusals:
            choices = self._without(choices, refusals)
            forms = self.forms(choices)
        encodings = {layer: choice.encoding for layer, choice in choices.items()}
        is_integer = self.target.has_integer_ends or any(encoding.is_full_integer for encoding in encodings.values())
        weights = {weight: ready.get(weight) or self.encoder.encoded[weight, form] for weight, form in forms.items()}
        rewritten = self.model.rewrite(
            Changes(encodings, weights, self.target, self._distributions if is_integer else {})
        )
        must_shrink = not is_integer and self.target.runtime != "micro" and rewritten.model is not self.model
        if must_shrink and rewritten.model.size >= self.model.size:
            # Each layer's cost is an estimate, and a tiny model's savings can be less than its error.
            choices = {x: c if c.encoding == UNCHANGED else planning.NO_GAIN for x, c in choices.items()}
            rewritten = Rewritten(self.model)
        warnings = [f"weight '{weight.name}' was left as it was: {why}" for weight, why in refusals.items()]
        counted: set[Weight] = set()
        plan = tuple(
            _layer_plan(layer, rewritten.overruled.get(layer, choice), forms, counted)
            for layer, choice in choices.items()
        )
        smoothed = sum(encoded.input_factors is not None for encoded in weights.values())
        notes = [f"{smoothed} layer(s) now scale down their input's outliers first, and their weights make up for it."]
        return Built(
            rewritten.model, choices, plan, (*warnings, *rewritten.warnings),
            (*notes[: bool(smoothed)], *rewritten.notes), bool(ready),
        )  # fmt: skip

    def _without(self, choices: Choices, refusals: Mapping[Weight, str]) -> Choices:
        choices = dict(choices)
        for group in planning.sharing_groups(choices):
            if why := next((refusals[w] for layer in group for w in layer.weights if w in refusals), ""):
                choices.update(dict.fromkeys(group, Choice(UNCHANGED, why)))
        return choices


def _layer_plan(layer: Layer, choice: Choice, forms: Mapping[Weight, Form], counted: set[Weight]) -> LayerPlan:
    """A shared weight's bytes count for the first layer that reads it."""
    before = after = 0
    rounding = None
    for weight in layer.weights:
        form = forms.get(weight) if choice.encoding != UNCHANGED else None
        rounding = form.method if form and form.bits < 16 else None
        if weight not in counted:
            counted.add(weight)
            before += weight.stored_bytes
            after += form.length(weight) + form.scale_bytes(weight) if form else weight.stored_bytes
    return LayerPlan(
        layer.name, layer.operator, choice.encoding, choice.reason, rounding, layer.elements, before, after
    )

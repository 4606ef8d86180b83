"""`quantizer.quantize`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from quantizer.api.result import BudgetError, Result
from quantizer.core.encoding import UNCHANGED, Granularity, Rounding, Scheme
from quantizer.core.errors import OptionError
from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Engine
from quantizer.formats.opening import ModelSource, entry_point, open_model
from quantizer.pipeline.job import Built, Job
from quantizer.recipe.files import RecipeSource, load_recipe
from quantizer.recipe.rules import checked, whole_number
from quantizer.search.budget import Budget

if TYPE_CHECKING:
    from quantizer.data.samples import Data, Samples
    from quantizer.evaluation.measure import Measurement
    from quantizer.report.model import Curve, OutputReport, Report

_MOST_THREADS = 8  # by default; memory bandwidth runs out first


def quantize(
    model: ModelSource,
    *,
    scheme: Scheme | None = None,
    bits: int | None = None,
    granularity: Granularity | None = None,
    block_size: int | None = None,
    min_elements: int | None = None,
    rounding: Rounding | None = None,
    skip: str | Sequence[str] = (),
    recipe: RecipeSource | None = None,
    target: str | None = None,
    runtime_version: str | None = None,
    input_type: str | None = None,
    output_type: str | None = None,
    data: "Data | None" = None,
    eval_data: "Data | None" = None,
    image_range: Sequence[float] | None = None,
    image_mean: float | Sequence[float] | None = None,
    image_std: float | Sequence[float] | None = None,
    signature: str | None = None,
    output_name: str | Sequence[str] | None = None,
    stateful: bool = False,
    min_snr: float | None = None,
    max_drop: float | None = None,
    max_size: int | str | None = None,
    metric: Callable[[bytes], float] | None = None,
    min_metric: float | None = None,
    engine: Engine = "reference",
    strict: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Result:
    """Quantize a .tflite or ONNX model, given as a path, bytes or an `onnx.ModelProto`.

    The arguments mirror the command's options (docs/commands.md), and None stands for the recipe's value or else the
    default. `metric` is called with a candidate model's bytes, and must return `min_metric` or more. `progress` is
    called with a task's name, how much of it is done and how much there is.

    Raises a QuantizerError: BudgetError, which carries the best result, if a budget is missed or `strict` meets a
    warning.
    """
    options = {
        "scheme": scheme, "bits": bits, "granularity": granularity, "block_size": block_size,
        "min_elements": min_elements, "rounding": rounding, "target": target, "runtime_version": runtime_version,
        "input_type": input_type, "output_type": output_type,
    }  # fmt: skip
    wanted = load_recipe(recipe).with_options(options, [skip] if isinstance(skip, str) else skip or ())
    budget = Budget.checked(min_snr, max_drop, max_size, metric, min_metric)
    engine = checked("engine", engine, "--engine")
    original = open_model(model, wanted.custom_operators)
    entry = entry_point(original, signature)

    calibration = evaluation = None
    if data is not None or eval_data is not None:
        from quantizer.data.samples import ImageOptions, load_samples

        images = ImageOptions(image_range, image_mean, image_std)
        calibration, evaluation = (
            None
            if each is None
            else load_samples(each, entry.inputs, images, stateful=stateful, signature=entry.signature)
            for each in (data, eval_data)
        )
        if calibration and not evaluation:
            calibration, evaluation = calibration.split()
    if budget.needs_samples and not evaluation:
        raise OptionError("--min-snr and --max-drop need samples to measure on: give --data, with two or more")
    if output_name and not calibration and not evaluation:
        raise OptionError("--output-name chooses what is measured, so it needs --data")

    workers = min(_cores(), _MOST_THREADS) if threads is None else whole_number(threads, "--threads", 1)
    with Job(original, wanted, entry, calibration, engine, workers, progress or silent) as job:
        result, miss = _run(job, budget, evaluation, output_name, (model, data, eval_data))
    if miss or (strict and result.warnings):
        raise BudgetError(miss or f"--strict does not allow warnings: {'; '.join(result.warnings)}", result)
    return result


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run(
    job: Job,
    budget: Budget,
    evaluation: "Samples | None",
    output_name: str | Sequence[str] | None,
    inputs: tuple[object, ...],
) -> tuple[Result, str]:
    """The result, and how it misses the budget if it does."""
    baseline = measurement = curve = None
    miss, warnings = "", [warning for each in (job.calibration, evaluation) if each for warning in each.warnings]
    if evaluation:
        from quantizer.evaluation.measure import judged_outputs, measure, record_baseline

        baseline = record_baseline(job.runner, evaluation, judged_outputs(job.entry, output_name), job.progress)
    if budget.is_given:
        from quantizer.search.search import search

        found = search(job, budget, baseline)
        built, measurement, curve, miss = found.built, found.measurement, found.curve, found.miss
        warnings += found.warnings
    else:
        built = _build(job)
        if baseline:
            with closing(job.open_runner(built.model)) as runner:
                measurement = measure(baseline, runner, job.progress)
    told = tuple(dict.fromkeys([*warnings, *built.warnings, *_warnings(job, built, budget, measurement)]))
    return _result(job, built, evaluation, output_name, measurement, curve, told, inputs), miss


def _build(job: Job) -> Built:
    choices = job.default_plan()
    if job.calibration:
        from quantizer.pipeline import sequential

        if sequential.applies(job, choices):
            return sequential.build_sequentially(job, choices)
    return job.build(choices)


def _warnings(job: Job, built: Built, budget: Budget, measurement: "Measurement | None") -> Iterator[str]:
    if all(layer.encoding == UNCHANGED for layer in built.plan):
        reasons = "; ".join(dict.fromkeys(layer.reason for layer in built.plan if layer.reason))
        yield f"nothing was quantized, so the output is a copy of the input ({reasons or 'it has no weights'})"
    if job.calibration and not measurement:
        yield "one sample leaves none to measure on; give more, or --eval-data"
    if measurement and not budget.judges_accuracy:
        from quantizer.report.verdict import POOR_DB

        if measurement.snr_db < POOR_DB:
            yield (
                f"the result is poor: {measurement.snr_db:.1f} dB in output '{measurement.worst.name}'. "
                "--min-snr 30 would keep the sensitive layers in more bits"
            )


def _result(
    job: Job,
    built: Built,
    evaluation: "Samples | None",
    output_name: str | Sequence[str] | None,
    measurement: "Measurement | None",
    curve: "Curve | None",
    warnings: tuple[str, ...],
    inputs: tuple[object, ...],
) -> Result:
    original, signature, engine, progress = job.model, job.entry.signature, job.engine, job.progress

    def make_report() -> "Report":
        from quantizer.report.build import build_report

        return build_report(
            original, built.model, evaluation or None, signature=signature, output_name=output_name or None,
            engine=engine, plan=built.plan, curve=curve, measurement=measurement, warnings=warnings, progress=progress,
        )  # fmt: skip

    outputs: tuple[OutputReport, ...] = ()
    if measurement:
        from quantizer.report.build import output_reports

        outputs = output_reports(measurement)
    return Result(
        job, built, inputs=inputs, warnings=warnings, outputs=outputs, samples=len(evaluation or ()), curve=curve,
        make_report=make_report,
    )  # fmt: skip

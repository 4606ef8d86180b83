"""`quantizer.quantize`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from quantizer.api.choosing import without_data
from quantizer.api.result import BudgetError, Result, SearchInterrupted
from quantizer.core.encoding import Granularity, Rotation, Rounding, Scheme
from quantizer.core.errors import OptionError
from quantizer.core.ledger import recording
from quantizer.core.progress import Progress, silent
from quantizer.core.runner import DEFAULT_ENGINE, Engine
from quantizer.data.options import Data, Labels, Preprocess, SampleOptions, State
from quantizer.evaluation.options import Judging
from quantizer.formats.opening import ModelSource, entry_point, members_of, open_model
from quantizer.pipeline.compiling import with_compiler_figures
from quantizer.pipeline.job import open_job
from quantizer.pipeline.stages import build, default_choices
from quantizer.recipe.files import RecipeSource, load_recipe
from quantizer.recipe.rules import whole_number
from quantizer.runtimes.engines import Runtime, checked_engine, usable_cores
from quantizer.search.budget import Budget
from quantizer.search.found import Found

_MOST_THREADS = 8  # by default; memory bandwidth runs out first
_MEMBERS_UNCHECKED = "any model of the bundle that the samples do not run was quantized, but not checked"


@recording()
def quantize(
    model: ModelSource,
    *,
    scheme: Scheme | None = None,
    bits: int | None = None,
    granularity: Granularity | None = None,
    block_size: int | None = None,
    min_elements: int | None = None,
    rounding: Rounding | None = None,
    rotation: Rotation | None = None,
    skip: str | Sequence[str] = (),
    recipe: RecipeSource | None = None,
    target: str | None = None,
    runtime_version: str | None = None,
    input_type: str | None = None,
    output_type: str | None = None,
    allow_float: bool | None = None,
    data: Data | None = None,
    eval_data: Data | None = None,
    image_range: Sequence[float] | None = None,
    image_mean: float | Sequence[float] | None = None,
    image_std: float | Sequence[float] | None = None,
    image_fit: str | None = None,
    image_channels: str | None = None,
    labels: Labels | None = None,
    preprocess: Preprocess | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    sample_rate: int | None = None,
    signature: str | None = None,
    output_name: str | Sequence[str] | None = None,
    stateful: bool = False,
    state: State | None = None,
    synthetic: bool = False,
    check: bool = True,
    no_check: bool = False,
    min_snr: float | None = None,
    max_drop: float | None = None,
    max_kl: float | None = None,
    max_size: int | str | None = None,
    max_latency: float | None = None,
    max_arena: int | str | None = None,
    metric: str | Callable[[bytes], float] | None = None,
    min_metric: float | None = None,
    score_threshold: float | None = None,
    engine: Engine = DEFAULT_ENGINE,
    strict: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Result:
    """Quantize a .tflite or ONNX model, given as a path, bytes or an `onnx.ModelProto`.

    The arguments mirror the command's options (docs/commands.md), and None stands for the recipe's value or else the
    default. `metric` is a name, or a function that is called with a candidate model's bytes and must return
    `min_metric` or more. `progress` is called with a task's name, how much of it is done and how much there is.
    `check=False` is `--no-check`.

    Raises a QuantizerError: BudgetError, which carries the best result, if a budget is missed or `strict` meets a
    warning. Ctrl-C raises KeyboardInterrupt: SearchInterrupted, if a model already meets the budget.
    """
    options = {
        "scheme": scheme, "bits": bits, "granularity": granularity, "block_size": block_size,
        "min_elements": min_elements, "rounding": rounding, "target": target, "runtime_version": runtime_version,
        "input_type": input_type, "output_type": output_type, "allow_float": allow_float, "rotation": rotation,
    }  # fmt: skip
    wanted = load_recipe(recipe).with_options(options, [skip] if isinstance(skip, str) else skip or ())
    judging = Judging.checked(output_name, None if callable(metric) else metric, score_threshold)
    budget = Budget.checked(
        min_snr, max_drop, max_size, judging.metric or metric, min_metric, max_latency, max_arena, max_kl
    )
    threads = min(usable_cores(), _MOST_THREADS) if threads is None else whole_number(threads, "--threads", 1)
    runtime = Runtime(checked_engine(engine), threads)
    original = open_model(model, wanted.custom_operators)
    entry = entry_point(original, signature)

    reading = SampleOptions(
        image_range, image_mean, image_std, signature, stateful, state, image_fit, image_channels, labels, preprocess,
        tokenizer, sample_rate,
    )  # fmt: skip
    generated = without_data(original, entry, reading, progress or silent)
    calibration = evaluation = None
    if synthetic and data is not None:
        raise OptionError("--synthetic takes the place of --data; to measure on real samples, give --eval-data")
    if data is not None or eval_data is not None:
        from quantizer.data.loading import load_samples
        from quantizer.data.splitting import calibration_and_evaluation
        from quantizer.evaluation.recorded import as_recorded

        given, own = (None if each is None else load_samples(each, original, reading) for each in (data, eval_data))
        given, own = (each and as_recorded(each, original, runtime) for each in (given, own))
        calibration, evaluation = calibration_and_evaluation(given, own, for_budget=budget.needs_samples)
    if data is not None:
        wanted = replace(wanted, generated=None)
    elif synthetic or wanted.generated:
        wanted, calibration = generated.calibration(wanted, runtime)
        if synthetic and budget.needs_samples and not evaluation:
            wanted = generated.for_budget(wanted)
    if budget.needs_samples and not evaluation and not synthetic:
        few = "--data has only one distinct sample, which calibrates; give more, or --eval-data"
        advice = "give --data or --synthetic" if data is None else few
        raise OptionError(f"accuracy budgets need samples to measure on: {advice}")
    budget.check_kl(any(each and each.decoder for each in (calibration, evaluation)))
    if (output_name or judging.metric) and not calibration and not evaluation:
        raise OptionError("--output-name and --metric choose what is measured, so each needs --data")

    with open_job(original, wanted, calibration, runtime, progress or silent) as job:
        if synthetic and budget.is_given and not evaluation:
            found = generated.search(job, budget, judging)
        elif calibration or evaluation or budget.is_given:
            from quantizer.search.measured import find_model

            found = find_model(job, budget, evaluation, judging, continues=data is not None and eval_data is None)
        else:
            found = Found(build(job, default_choices(job)))
        job = found.job or job
        checks = check and not no_check
        if not found.is_interrupted:
            if checks and data is None and eval_data is None:
                job, found = generated.check(job, found, judging, may_repair=recipe is None and not budget.is_given)
            may_repair = recipe is None and not budget.is_on_file
            job, found = generated.for_members(job, found, evaluation, checks, may_repair)
        elif checks and len(members_of(original)) > 1:
            found = replace(found, warnings=(*found.warnings, _MEMBERS_UNCHECKED))
    found = replace(found, built=with_compiler_figures(found.built, job.target))
    result = Result(job, budget, found, evaluation, entry.signature)
    if found.is_interrupted:
        raise KeyboardInterrupt if strict and result.warnings else SearchInterrupted(result)
    if found.miss or (strict and result.warnings):
        raise BudgetError(found.miss or f"--strict does not allow warnings: {'; '.join(result.warnings)}", result)
    return result

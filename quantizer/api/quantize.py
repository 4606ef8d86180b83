"""`quantizer.quantize`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from quantizer.api.result import BudgetError, Result, SearchInterrupted
from quantizer.core.encoding import Granularity, Rotation, Rounding, Scheme
from quantizer.core.errors import OptionError
from quantizer.core.ledger import recording
from quantizer.core.model import Model
from quantizer.core.progress import Deadline, Progress, silent
from quantizer.core.runner import Engine
from quantizer.core.timing import Phase
from quantizer.data.export import Export
from quantizer.data.options import Data, InputShape, Labels, Preprocess, SampleOptions, State
from quantizer.evaluation.options import Judging
from quantizer.formats.opening import ModelSource, entry_point, members_of, open_model, target_for
from quantizer.pipeline.compiling import with_compiler_figures
from quantizer.pipeline.job import check_calibration, open_job
from quantizer.recipe.files import RecipeSource, load_recipe
from quantizer.recipe.rules import Recipe, checked, whole_number
from quantizer.report.headline import lack_of_evidence
from quantizer.runtimes.engines import Runtime, usable_cores
from quantizer.search.budget import Budget
from quantizer.search.outcome import Outcome, unchecked

if TYPE_CHECKING:
    from quantizer.data.samples import Samples

_MOST_THREADS = 8  # by default; memory bandwidth runs out first
#: About how many samples are run where the user gives none, which decides the engine.
_CHECKED_SAMPLES, _GENERATED_SAMPLES = 4, 96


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
    input_shape: InputShape | None = None,
    text_column: str | Sequence[str] | None = None,
    label_column: str | None = None,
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
    time_limit: float | None = None,
    engine: Engine = "auto",
    strict: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Result:
    """Quantize a .tflite or ONNX model, given as a path to its file or folder, as bytes or as an `onnx.ModelProto`.

    The arguments mirror the command's options (docs/commands.md), and None stands for the recipe's value or else the
    default. `metric` is a name, or a function that is called with a candidate model's bytes and must return
    `min_metric` or more. `progress` is called with a task's name, how much of it is done and how much there is.
    `check=False` is `--no-check`.

    Raises a QuantizerError: BudgetError, which carries the best result, if a budget is missed or `strict` meets a
    warning or a verdict with no evidence. Ctrl-C raises KeyboardInterrupt: SearchInterrupted, if a model already meets
    the budget.
    """
    options = {
        "scheme": scheme, "bits": bits, "granularity": granularity, "block_size": block_size,
        "min_elements": min_elements, "rounding": rounding, "target": target, "runtime_version": runtime_version,
        "input_type": input_type, "output_type": output_type, "allow_float": allow_float, "rotation": rotation,
    }  # fmt: skip
    wanted = load_recipe(recipe).with_options(options, [skip] if isinstance(skip, str) else skip or ())
    judging = Judging.checked(output_name, None if callable(metric) else metric, score_threshold)
    budget = Budget.checked(
        min_snr, max_drop, max_size, judging.metric or metric, min_metric, max_latency, max_arena, max_kl, time_limit
    )
    threads = min(usable_cores(), _MOST_THREADS) if threads is None else whole_number(threads, "--threads", 1)
    runtime = Runtime(checked("engine", engine, "--engine"), threads, covers_arm=True)
    original = open_model(model, wanted.custom_operators)
    entry = entry_point(original, signature)
    if callable(metric) and original.format == "onnx" and members_of(original):
        raise OptionError("metric= is called with a model's bytes, which a folder does not have; give one of its files")

    reading = SampleOptions(
        image_range, image_mean, image_std, signature, stateful, state, image_fit, image_channels, labels, preprocess,
        tokenizer, sample_rate, input_shape, text_column, label_column, Export.beside(model),
    )  # fmt: skip
    if synthetic and data is not None:
        raise OptionError("--synthetic takes the place of --data; to measure on real samples, give --eval-data")
    if data is None and eval_data is None and input_shape is None and _is_called_as_declared(original):
        calibration, held_out, phases = None, None, [Phase(entry.signature)]
    else:  # importing the workloads takes an eighth of a small model's time
        from quantizer.workloads.registry import split_samples, usual_phases

        calibration, held_out = split_samples(
            data, eval_data, original, reading, runtime, budget.needs_samples, progress or silent
        )
        phases = usual_phases(original, reading, held_out or calibration)
    if data is not None:
        wanted = replace(wanted, generated=None)
    is_generated = bool(synthetic or wanted.generated or wanted.generated_members)
    _check_samples(budget, judging, calibration, held_out, synthetic, is_generated)
    checks, given = check and not no_check, held_out or calibration
    count = len(calibration or held_out or ()) or (_GENERATED_SAMPLES if is_generated else _CHECKED_SAMPLES * checks)
    deadline = Deadline(progress or silent, budget.time_limit)

    def run(own: Recipe) -> Outcome:
        with open_job(
            original, own, runtime, phases, 0 if given and given.workload.is_serial else count, deadline
        ) as job:
            if not (given or checks or is_generated or budget.is_given):
                check_calibration(job)
                return unchecked(job)
            from quantizer.search.running import Order, find_outcome

            continues, may_repair = data is not None and eval_data is None, recipe is None
            order = Order(budget, judging, reading, calibration, held_out, continues, synthetic, checks, may_repair)
            return find_outcome(job, order, deadline)

    if members_of(original) and target_for(original, wanted.targeting).companion:
        from quantizer.api.web import for_both_devices

        outcome = for_both_devices(original, wanted, budget, run)
    else:
        outcome = run(wanted)
    result = Result(
        replace(outcome, built=with_compiler_figures(outcome.built, outcome.job.target)),
        budget,
        entry.signature,
        reading.export,
    )
    objection = _strict_objection(result) if strict else None
    if outcome.is_interrupted:
        raise KeyboardInterrupt if objection else SearchInterrupted(result)
    if failure := outcome.miss or objection:
        raise BudgetError(failure, result)
    return result


def _is_called_as_declared(model: Model) -> bool:
    """Tell whether the file alone says how the model is called, as it cannot for a free length or a decoder's cache.

    A cache never has the type of the tokens beside it.
    """
    entry, *others = model.entry_points
    is_fixed = not any(port.has_free_length for port in entry.inputs)
    return not others and is_fixed and len({port.dtype for port in entry.inputs}) == 1


def _check_samples(
    budget: Budget,
    judging: Judging,
    calibration: "Samples | None",
    held_out: "Samples | None",
    synthetic: bool,
    is_generated: bool,
) -> None:
    if budget.needs_samples and not held_out and not synthetic:
        few = "--data has only one distinct sample, which calibrates; give more, or --eval-data"
        raise OptionError(
            f"accuracy budgets need samples to measure on: {few if calibration else 'give --data or --synthetic'}"
        )
    if held_out:
        budget.check_text(held_out.workload.logits is not None, held_out.workload.writes_text)
    if (judging.output_names or judging.metric) and not (calibration or held_out or is_generated):
        raise OptionError("--output-name and --metric choose what is measured, so each needs --data")


def _strict_objection(result: Result) -> str | None:
    if result.warnings:
        return f"--strict does not allow warnings: {'; '.join(result.warnings)}"
    return (
        f"--strict needs evidence, and there is {lack_of_evidence(result.verdict)}"
        if result.verdict.evidence == "none"
        else None
    )

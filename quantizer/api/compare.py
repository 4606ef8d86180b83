"""`quantizer.compare`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from quantizer.api.result import Result
from quantizer.core.errors import ModelError, OptionError
from quantizer.core.ledger import recording
from quantizer.core.model import Model
from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Engine, Executor
from quantizer.data.export import Export
from quantizer.data.generators.source import Unbounded, plain_source
from quantizer.data.options import Data, InputShape, Labels, Preprocess, SampleOptions, State
from quantizer.data.samples import Samples
from quantizer.evaluation.comparison import Pair
from quantizer.evaluation.findings import Finding, verdict_of
from quantizer.evaluation.measure import merged
from quantizer.evaluation.options import Judging
from quantizer.evaluation.subjects import (
    THOROUGH,
    Subject,
    baseline_with_outputs,
    generated_subjects,
    measured_subject,
    other_subjects,
    with_baseline,
)
from quantizer.formats.opening import ModelSource, entry_point, open_model
from quantizer.pipeline.preparing import prepared_like
from quantizer.recipe.rules import checked
from quantizer.report.build import build_report
from quantizer.report.outputs import measurement_warnings
from quantizer.report.report import Report
from quantizer.runtimes.engines import Runtime
from quantizer.search.budget import Budget
from quantizer.search.judge import measured_drop, refuse_empty
from quantizer.workloads.calls import Calls
from quantizer.workloads.finding_state import with_unmeasured_state
from quantizer.workloads.registry import split_samples, usual_phases


@recording()
def compare(
    float_model: "ModelSource | Result",
    quantized_model: "ModelSource | Result | None" = None,
    *,
    data: Data | None = None,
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
    engine: Engine = "auto",
    min_snr: float | None = None,
    max_drop: float | None = None,
    max_kl: float | None = None,
    metric: str | None = None,
    min_metric: float | None = None,
    score_threshold: float | None = None,
    layers: bool = True,
    no_layers: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Measure how much a quantized model lost against its float original, and in which layers.

    A `Result` stands for its quantized model or, given alone, for both. `layers=False` is `--no-layers`.
    Any tool may have quantized it. A signature or a bundle's model that `data` does not feed gets generated samples,
    which show a ruined model but not a small loss.

    With `min_snr`, `max_drop`, `max_kl` or `min_metric`, `Report.passed` says whether it was met; a miss raises
    nothing.
    """
    runtime, progress = Runtime(checked("engine", engine, "--engine"), covers_arm=True), progress or silent
    if quantized_model is None and not isinstance(float_model, Result):
        raise OptionError("compare() takes a float model and a quantized one, or the Result of quantize()")
    quantized_model = float_model if quantized_model is None else quantized_model
    original = float_model._original if isinstance(float_model, Result) else open_model(float_model)
    quantized = quantized_model._model if isinstance(quantized_model, Result) else open_model(quantized_model)
    export = float_model._export if isinstance(float_model, Result) else Export.beside(float_model)
    options = SampleOptions(
        image_range, image_mean, image_std, signature, stateful, state, image_fit, image_channels, labels, preprocess,
        tokenizer, sample_rate, input_shape, text_column, label_column, export,
    )  # fmt: skip
    judging = Judging.checked(output_name, metric, score_threshold)
    budget = Budget.checked(min_snr, max_drop, None, judging.metric, min_metric, max_kl=max_kl)
    _, samples = split_samples(None, data, original, options, runtime, progress=progress)
    prepared, phases = prepared_like(original, quantized), usual_phases(original, options, samples)
    count = 0 if samples and samples.workload.is_serial else len(samples or ()) or THOROUGH.most
    with runtime.for_job(original, phases, count) as runtime:
        pair = Pair(original, prepared, quantized, runtime, progress)
        pair.match(samples.signatures[0] if samples else signature)  # so that unlike models are refused at once
        with runtime.for_layers.load(prepared) as executor, runtime.load(original) as exact:
            executors = exact if prepared is original else executor, exact
            subjects = list(_subjects(prepared, executors, samples, options, judging, progress))
        subjects = [_unless_fitted(pair, subject, budget) for subject in subjects]
        findings = [_finding(pair, subject, is_first=subject is subjects[0]) for subject in subjects]
        judged = [(x.subject.baseline.samples, x.measurement) for x in findings if x.subject.baseline and x.measurement]
        if not judged:
            raise subjects[0].error or AssertionError
        measurement = merged([each for _, each in judged])
        budget.check_text(measurement.predictions is not None, measurement.transcripts is not None)
        refuse_empty(budget, measurement)
        comparison = pair.compare([each for each, _ in judged], measurement, signature, layers and not no_layers)
    verdict, budgeted = verdict_of(findings), budget.metrics
    return build_report(
        comparison,
        min_snr=budget.min_snr,
        max_kl=budget.max_kl,
        max_drop=budget.max_drop,
        drop=None if budget.max_drop is None else measured_drop(measurement)[0],
        metric=judging.metric,
        min_metric=budget.floors.get(judging.metric or ""),
        warnings=measurement_warnings(judged[0][1], budgeted) if samples else (),
        notes=[
            f"'{each.subject.name}' was given {each.check.inputs}. --data NAME=PATH gives it samples of its own."
            for each in findings
            if each.check and samples
        ],
        verdict=verdict,
    )


def _subjects(
    model: Model,
    executors: tuple[Executor, Executor],
    samples: Samples | None,
    options: SampleOptions,
    judging: Judging,
    progress: Progress,
) -> Iterator[Subject]:
    """Yield every workload with its baseline. If the user names a signature or outputs, the others get none."""
    executor = executors[0]
    chosen = entry_point(model, options.signature).signature
    covered = samples.signatures if samples else ()
    if samples:
        samples = with_unmeasured_state(samples, model, executor)
        yield measured_subject(model, baseline_with_outputs(model, executors, samples, judging, progress))
    left_out = other_subjects(model, options, covered) if options.signature or judging.output_names else []
    left_out = [each for each in left_out if samples or chosen not in each.signatures]
    covered += tuple(signature for each in left_out for signature in each.signatures)
    for subject in generated_subjects(model, options, covered, executor, progress):
        if isinstance(subject.error, Unbounded):
            source = plain_source(entry_point(model, subject.signatures[0]), Calls())
            subject = replace(subject, source=source, error=None, is_noise=True)
        own = judging if not samples and chosen in subject.signatures else Judging()
        yield with_baseline(subject, model, executors, own, THOROUGH, progress, by_scores=False)
    yield from left_out


def _unless_fitted(pair: Pair, subject: Subject, budget: Budget) -> Subject:
    """Generated samples still show a ruined model if it was fitted to their kind, but they prove nothing."""
    if not (subject.source and subject.baseline and pair.is_fitted(subject.signatures[0])):
        return subject
    cause = "its weights were fitted to generated samples, which flatter it"
    if budget.needs_samples:
        raise OptionError(f"a threshold cannot be checked for '{subject.name}', since {cause}; give --data")
    return replace(subject, is_noise=True, error=ModelError(cause))


def _finding(pair: Pair, subject: Subject, is_first: bool) -> Finding:
    try:
        return Finding(subject, pair.measure(subject.baseline) if subject.baseline else None)
    except ModelError as error:
        if is_first:
            raise
        return Finding(replace(subject, error=error), is_broken=True)

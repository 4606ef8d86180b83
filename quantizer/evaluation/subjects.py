"""The parts of a model that are judged, each on the user's samples or else on generated ones."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from quantizer.core.errors import ModelError, OptionError, QuantizerError
from quantizer.core.model import EntryPoint, Model
from quantizer.core.progress import Progress
from quantizer.core.runner import Executor
from quantizer.core.verdict import UNCHECKED, Evidence
from quantizer.data.options import SampleOptions
from quantizer.data.positions import spread
from quantizer.data.samples import Samples, Source, Workload
from quantizer.evaluation.measure import Baseline, record_baseline
from quantizer.evaluation.metrics.snr import CentredSnr
from quantizer.evaluation.options import Judging
from quantizer.evaluation.outputs import EXAMPLES, Output, find_outputs
from quantizer.evaluation.tolerance import with_tolerances
from quantizer.formats.opening import entry_point, members_of, name_of_entry
from quantizer.graph.decisions import scores_and_outputs
from quantizer.workloads.registry import other_workloads

#: Whatever a model that is odd, or that does not take what was guessed, can raise. None may fail the user's run.
FAILURES = (QuantizerError, ArithmeticError, LookupError, MemoryError, OSError, ValueError)
_FEWEST, _FEWEST_TEXTS = 4, 2
NOISE = "nothing says what values its inputs take, so they could only be noise"
_NEAR_TIES = "output '{}' holds ids whose scores cannot be seen, and on generated samples those are near ties"


class Thoroughness(NamedTuple):
    """How many generated samples to take."""

    effort: float
    most: int


#: Under a second for a first look, several for figures that steer a search, and a minute to prove a budget.
QUICK, THOROUGH, FOR_A_BUDGET = Thoroughness(1.2e10, 32), Thoroughness(1e11, 32), Thoroughness(2e12, 64)


@dataclass(frozen=True, eq=False)
class Subject:
    """One workload of a model, with the samples that judge it or the reason why none can."""

    name: str  # its signature, or its model where that has no other
    signatures: tuple[str | None, ...]  # all that it runs or stands for, with the one that gives its outputs first
    baseline: Baseline | None = None
    source: Source | None = None  # None for the user's own samples
    error: Exception | None = None  # what keeps it from being run
    member: str = ""  # its model, in a bundle
    is_noise: bool = False

    @property
    def evidence(self) -> Evidence:
        if self.baseline is None or self.is_noise:
            return "none"
        return "estimated" if self.source else "measured"

    @property
    def cause(self) -> str:
        """Why it has no evidence."""
        if self.error:
            return str(self.error).rstrip(".") or type(self.error).__name__
        return NOISE if self.is_noise else UNCHECKED


def measured_subject(model: Model, baseline: Baseline) -> Subject:
    signatures = baseline.samples.signatures
    return Subject(name_of_entry(model, entry_point(model, signatures[0])), signatures, baseline)


def baseline_with_outputs(
    model: Model, executors: tuple[Executor, Executor], samples: Samples, judging: Judging, progress: Progress
) -> Baseline:
    """Run the samples through the user's model, and tell from the same run what its outputs are.

    The executors run `model` and the user's file that it was prepared from.
    """
    executor, exact = executors
    if samples.workload.logits or len(samples.signatures) > 1:
        return record_baseline(exact, samples, find_outputs(model, executor, samples, judging), progress)
    baseline = record_baseline(exact, samples, (), progress)
    known = (baseline.values[index] for index in spread(len(baseline.values), EXAMPLES, False))
    outputs = find_outputs(model, executor, samples, judging, known)
    if any(each.is_tap for each in outputs):
        return record_baseline(exact, samples, outputs, progress)
    return replace(baseline, outputs=outputs)


def other_subjects(model: Model, options: SampleOptions, covered: Collection[str | None]) -> list[Subject]:
    """Return those that are not `covered`, without running anything."""
    return [_subject(model, entry, workload) for entry, workload, _ in other_workloads(model, options, covered, False)]


def generated_subjects(
    model: Model, options: SampleOptions, covered: Collection[str | None], executor: Executor, progress: Progress
) -> list[Subject]:
    """Return those that are not `covered`, each with a source of samples or an error, and no baseline yet."""
    subjects = []
    for entry, workload, obstacle in other_workloads(model, options, covered):
        subject = _subject(model, entry, workload)
        try:
            with np.errstate(all="ignore"):
                source = workload.generate(model, entry, options, executor, progress)
            is_noise = bool(obstacle) or not source.is_realistic
            subjects.append(replace(subject, source=source, error=obstacle, is_noise=is_noise))
        except FAILURES as error:
            if isinstance(error, OptionError) and "pip install" not in str(error):
                raise
            subjects.append(replace(subject, error=obstacle or error))
    return subjects


def with_baseline(
    subject: Subject,
    model: Model,
    executors: tuple[Executor, Executor],
    judging: Judging,
    thoroughness: Thoroughness,
    progress: Progress,
    by_scores: bool = True,
) -> Subject:
    """Return a generated subject with the float outputs for its samples, or with an error.

    The executors run `model` and the user's file that it was prepared from. With `by_scores`, an output that holds
    decisions is judged by the scores behind them.
    """
    if (source := subject.source) is None:
        return subject
    entry, (executor, exact) = entry_point(model, subject.signatures[0]), executors
    is_text = source.is_text
    fewest = _FEWEST_TEXTS if is_text and thoroughness == QUICK else _FEWEST
    count = int(np.clip(thoroughness.effort / source.effort, fewest, thoroughness.most))
    scores, plain = scores_and_outputs(model.layers, entry) if by_scores and not is_text else ([], [])
    try:
        with np.errstate(all="ignore"):
            baseline = record_baseline(exact, source.to_measure(count), (), progress, taps=scores)
            known = (baseline.values[index] for index in range(len(baseline.values)))
            outputs = find_outputs(model, executor, baseline.samples, judging, known)
            if any(each.lists for each in outputs):  # their metrics bear near ties
                baseline, scores = record_baseline(exact, baseline.samples, outputs, progress), []
            values = [baseline.values[index] for index in range(min(len(baseline.values), _FEWEST))]
    except FAILURES as error:
        if isinstance(error, OptionError):
            raise
        return replace(subject, error=error)
    finally:
        for each in executors:  # the quantized model is loaded next
            each.release()
    if scores:
        outputs = (
            *(x for x in outputs if x.name in plain),
            *(Output.tap(entry.signature, x) for x in scores if x in values[0]),
        )
    if source.is_realistic and "noise" in source.kinds:
        outputs = tuple(x if x.lists or x.holds_ids else replace(x, measures=(CentredSnr(),)) for x in outputs)
    judged = [found for each in values for x in outputs if (found := x.snrs[0].values(each)) is not None]
    if any(each.dtype.kind in "fc" and np.isnan(each).any() for each in judged):
        return replace(subject, error=ModelError("the float model itself gives NaN for generated samples"))
    if not any(each.any() for each in judged):
        return replace(subject, error=ModelError("the float model gives only zeros for generated samples"))
    if by_scores and (ids := next((each for each in outputs if each.holds_ids), None)):
        subject = replace(subject, is_noise=True, error=ModelError(_NEAR_TIES.format(ids.name)))
    return replace(subject, baseline=with_tolerances(replace(baseline, outputs=outputs)))


def _subject(model: Model, entry: EntryPoint, workload: Workload) -> Subject:
    member = (entry.signature or "").partition("/")[0] if members_of(model) else ""
    return Subject(
        name_of_entry(model, entry), tuple(dict.fromkeys((entry.signature, *workload.signatures))), member=member
    )

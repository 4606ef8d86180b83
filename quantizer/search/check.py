"""Checking a result on generated samples when the user has given none, and having it repaired if it is poor."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantizer.core.check import Check
from quantizer.core.errors import ModelError, QuantizerError
from quantizer.core.model import EntryPoint, Model
from quantizer.data.generators.source import Source, find_source
from quantizer.data.options import SampleOptions
from quantizer.data.samples import Samples
from quantizer.evaluation.allowance import allowances, snrs
from quantizer.evaluation.measure import Measurement, measure, record_baseline
from quantizer.evaluation.options import Judging
from quantizer.evaluation.outputs import Output, find_outputs
from quantizer.evaluation.parts import Tails
from quantizer.evaluation.scores import ScoresRuntime, scores_and_outputs
from quantizer.evaluation.state import state_pairs
from quantizer.numerics.snr import POOR_DB
from quantizer.pipeline.job import Job
from quantizer.pipeline.stages import build_uncalibrated
from quantizer.search.found import Found
from quantizer.search.trial_run import TrialRun, refuse_large

#: Generated pictures and sounds mostly read within 3 dB of real ones, so this much stands for 22 dB. Other generated
#: inputs are a rougher guess, on which bytes and time are spent only when the result is plainly poor.
_DOUBTFUL_DB = 25.0
#: The check starts with the samples that `_FIRST_WORK` allows, and takes those of `_SECOND_WORK` (under a second's)
#: unless the result is clear of its threshold by more than so few can mislead.
_FIRST_WORK, _SECOND_WORK, _CLEAR_DB = 3e9, 8e9, 10.0
_FLATTERING_DB = 3.0  # a smaller gain from calibration is within the check's own error
_FEWEST, _FIRST_MOST, _MOST = 2, 8, 16
#: A model with state runs this many steps for each sample, work allowing, since its error can grow over a stream.
_STEPS, _STEPS_WORK = 16, 3e8
_KEEPS_STATE = ("RNN", "LSTM", "SVDF", "ASSIGN_VARIABLE")
#: Whatever a model that is odd, or that does not take what was guessed, can raise. None may fail the user's run.
FAILURES = (QuantizerError, ArithmeticError, LookupError, MemoryError, OSError, ValueError)


class _Broken(ModelError):
    """The float model runs and the quantized one does not."""


def checked(
    job: Job, found: Found, entry: EntryPoint, options: SampleOptions, source: Source | None, may_repair: bool
) -> tuple[Job, Found]:
    """The result with its check, or a repaired one and the job that built it. `entry` has the outputs to judge.

    `source` is that of the samples that calibrated, if they were generated. The check then need not be quick.
    """
    try:
        with np.errstate(all="ignore"):
            source, work = (source, 1) if source else _source_and_work(job, entry, options)
            return _checked(job, found, entry, source, work, may_repair)
    except _Broken as error:
        return job, replace(found, warnings=(*found.warnings, f"the float model runs, but {error}"))
    except FAILURES as error:
        return job, unchecked(found, error)


def unchecked(found: Found, error: Exception) -> Found:
    return found.with_note(f"Not checked on generated samples: {_cause(error)}.")


def _checked(
    job: Job, found: Found, entry: EntryPoint, source: Source, work: float, may_repair: bool
) -> tuple[Job, Found]:
    job, outputs = _judged(job, entry, source)
    threshold = _DOUBTFUL_DB if source.kind in ("picture", "waveform") else POOR_DB
    first, most = int(np.clip(_FIRST_WORK / work, _FEWEST, _FIRST_MOST)), int(np.clip(_SECOND_WORK / work, 4, _MOST))
    samples = source.samples(range(first))
    measured, expected_db = _measure(job, found.built.model, samples, outputs)
    if expected_db < threshold + _CLEAR_DB:
        samples = source.samples(range(most))
        measured, expected_db = _measure(job, found.built.model, samples, outputs)
    if job.calibrator and job.calibrator.samples.is_random:
        plain_db = _measure(job, build_uncalibrated(job, found.built.planned).model, samples, outputs)[0].snr_db
        if measured.snr_db > plain_db + _FLATTERING_DB:
            gain = f"Calibrating on generated samples raised the SNR on them from {plain_db:.1f} dB"
            found = found.with_note(f"{gain}. Real samples may gain much less.")
    before_db = None
    if may_repair and (measured.snr_db < POOR_DB or expected_db < threshold):
        from quantizer.search.repair import repaired

        try:
            if repair := repaired(job, found.built, source, outputs, work):
                job, found = repair.job, replace(found, built=repair.built)
                measured, before_db = repair.after, repair.before_db
        except FAILURES as error:
            found = found.with_note(f"Not repaired: {_cause(error)}.")
    if others := [f"'{each.signature}'" for each in job.model.entry_points if each.signature != entry.signature]:
        found = found.with_note(f"Not checked: signature {', '.join(others)}. --signature chooses the one to check.")
    check = Check(measured.snr_db, len(measured.sample_names), before_db is not None, source.description, before_db)
    poor = (
        f"the result is poor on {source.noun}: {measured.snr_db:.1f} dB in '{measured.worst.name}'. "
        "With real samples, --data SAMPLES --min-snr 30 would keep the sensitive layers in more bits"
    )
    return job, replace(found, check=check, warnings=(*found.warnings, *[poor] * (measured.snr_db < POOR_DB)))


def _cause(error: Exception) -> str:
    return str(error).rstrip(".") or type(error).__name__


def _source_and_work(job: Job, entry: EntryPoint, options: SampleOptions) -> tuple[Source, float]:
    """The work is that of one sample."""
    refuse_large(job.model, entry)
    with job.runtime.load(job.model) as reference:
        trial = TrialRun(job.model, reference[entry.signature])
        source, work = find_source(job.model, entry, options, reference[entry.signature], trial), max(trial.work, 1)
    # A cache with a free axis grows with each step, and its mask would have to follow.
    named = {x.port.name for x in source.roles if x.kind == "state" and 0 not in x.port.shape}
    state = source.state or {given: made for given, made in state_pairs(entry) if given in named}
    if not (source.stateful or state or any(layer.operator in _KEEPS_STATE for layer in job.model.layers)):
        return source, work
    steps = int(np.clip(_STEPS_WORK / work, 1, _STEPS))
    return replace(source, stateful=True, state=state, steps=steps), work * steps


def _judged(job: Job, entry: EntryPoint, source: Source) -> tuple[Job, list[Output]]:
    """The outputs, in parts where they join unlike things, and a job whose runners give them all."""
    scores, names = scores_and_outputs(job.model.layers, entry)
    ports, tails = [port for port in entry.outputs if port.name in names], Tails(job.model.layers)
    outputs = [Output(entry.signature, port.name, port.label) for port in ports]
    if any(tails.joined(port.label) for port in ports):
        with job.runtime.load(job.model) as reference:
            found = find_outputs(job.model, reference, source.samples(range(_FEWEST)), Judging(tuple(names)))
        outputs = [replace(output, tasks=()) for output in found]
    if scores:
        job = replace(job, runtime=ScoresRuntime(job.runtime.engine, job.runtime.threads, scores=scores))
    return job, [*outputs, *(Output(entry.signature, label, label) for label in scores if label not in names)]


def _measure(job: Job, quantized: Model, samples: Samples, outputs: Sequence[Output]) -> tuple[Measurement, float]:
    """And the SNR to expect on real samples. The two models are loaded one after the other, to halve the memory."""
    with job.runtime.load(job.original) as reference:
        baseline = record_baseline(reference, samples, outputs, job.progress)
        reference.set_down()
    del reference
    try:
        with job.runtime.load(quantized) as executor:
            measured = measure(baseline, executor, job.progress, "Checking on generated samples")
    except ModelError as error:
        raise _Broken(str(error)) from error
    if any(output.float_nans for output in measured.outputs):
        raise ModelError("the float model itself gives NaN for them")
    if not any(output.signal or output.max_error for output in measured.outputs):
        raise ModelError("the float model gives only zeros for them")
    return measured, float((snrs(measured) + allowances(baseline)).min())

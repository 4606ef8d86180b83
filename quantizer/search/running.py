"""One run from start to end: find what judges each workload, set the goal, search, and reach the verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from quantizer.calibration.calibrator import Calibrator
from quantizer.core.encoding import FLOAT16, UNCHANGED
from quantizer.core.errors import ModelError, OptionError
from quantizer.core.layers import Layer
from quantizer.core.progress import Deadline, OutOfTime, Stage, announce
from quantizer.core.timing import Phase
from quantizer.data.options import SampleOptions
from quantizer.data.samples import Samples, Source, joined
from quantizer.evaluation.findings import Finding, verdict_of
from quantizer.evaluation.measure import Baseline, measure, record_baseline
from quantizer.evaluation.options import Judging
from quantizer.evaluation.outputs import Output, find_outputs
from quantizer.evaluation.subjects import (
    FOR_A_BUDGET,
    QUICK,
    THOROUGH,
    Subject,
    Thoroughness,
    generated_subjects,
    measured_subject,
    other_subjects,
    with_baseline,
)
from quantizer.formats.opening import entry_point, member_for, members_of
from quantizer.pipeline import planning
from quantizer.pipeline.equalizing import FEWEST_VALIDATING, fitting_and_validating, may_equalize
from quantizer.pipeline.generated import calibrated_as_asked
from quantizer.pipeline.half_precision import within_float16
from quantizer.pipeline.job import Job, calibrated_on, check_calibration, integer_scheme
from quantizer.pipeline.output_protection import protect_outputs
from quantizer.pipeline.precise_layers import uneven_layers
from quantizer.search.budget import Budget
from quantizer.search.candidate import Candidate, Workshop
from quantizer.search.goal import Clause, Goal, promotions
from quantizer.search.half_precision import in_float16
from quantizer.search.judge import refuse_empty
from quantizer.search.outcome import Outcome
from quantizer.search.search import Searched, search
from quantizer.workloads.finding_state import with_unmeasured_state

#: Generated samples flatter a model whose ranges they set, by up to 5 dB in the benchmarks. A decoder's own text is
#: much like real text, so its margin is a guess at far less.
MARGIN_DB, _TEXT_MARGIN_DB = 6.0, 1.0
_ENOUGH_SAMPLES = 256  # to show how the error scatters
_VALIDATING_WINDOWS = 4
_RANGING, _FEWEST_RANGING = 16, 2  # samples
_FITTED = "The weights were then fitted to generated samples. That would flatter the figure, which is from before it."
_STOPPED = {
    KeyboardInterrupt: "The search was interrupted, so a better model may meet the budget too.",
    OutOfTime: "--time-limit ended the search, so a better model may exist.",
}


@dataclass(frozen=True)
class Order:
    """What the user gave and asked for, beside the recipe."""

    budget: Budget
    judging: Judging
    options: SampleOptions
    calibration: Samples | None = None
    held_out: Samples | None = None
    continues: bool = False  # whether `held_out` was split from the end of the calibration samples' stream
    is_synthetic: bool = False
    checks: bool = True
    may_repair: bool = True


def find_outcome(job: Job, order: Order, deadline: Deadline) -> Outcome:
    """Return the best model within the budget or, without one, what the options and the default's floor give."""
    if order.budget.is_given:
        announce(job.progress, Stage("preparing"))
    if order.calibration:
        job = calibrated_on(job, order.calibration)
    others = _other_subjects(job, order)
    job = calibrated_as_asked(
        job, others, order.is_synthetic, order.budget.needs_samples and not order.held_out, order.options
    )
    check_calibration(job)
    if job.target.has_float16:
        job = within_float16(job, _ranging_samples(job, order, others))
    job, outputs = _with_outputs_protected(job, order)
    measured = _measured_subject(job, order, outputs)
    run = _Run(job, order, measured)
    seed, generated = run.first_look(others)
    goal = run.goal(generated)
    return run.outcome(goal, generated, search(run.workshop, goal, seed, deadline))


def _other_subjects(job: Job, order: Order) -> list[Subject]:
    """Return the workloads that the user's samples do not both calibrate and measure, unless they stay as they are."""
    model, given = job.model, [set(each.signatures if each else ()) for each in (order.calibration, order.held_out)]
    covered = given[0] & given[1]
    for member in members_of(model).values() or [model]:
        choices = (job.default_choices[layer] for layer in member.layers if layer in job.requests)
        if all(each.encoding == UNCHANGED for each in choices) and not (job.prepared.qat_layers or order.is_synthetic):
            covered |= {entry.signature for entry in member.entry_points}
    if order.checks or order.is_synthetic or job.recipe.generated or job.recipe.generated_members:
        return generated_subjects(model, order.options, covered, job.reference, job.progress)
    return other_subjects(model, order.options, covered)


def _ranging_samples(job: Job, order: Order, others: Sequence[Subject]) -> Iterator[Samples]:
    """Yield a few samples of each workload, to show how far its tensors reach. Held-out ones must shape nothing."""
    if order.calibration:
        yield order.calibration.spread(_FEWEST_RANGING if order.calibration.workload.logits else _RANGING)
    for source in (each.source for each in others if each.source and not each.is_noise):
        yield source.to_measure(int(min(max(QUICK.effort / source.effort, _FEWEST_RANGING), _RANGING)))


def _with_outputs_protected(job: Job, order: Order) -> tuple[Job, Sequence[Output]]:
    """Return the job and the outputs of the user's samples. Held-out ones show those only where there are no others."""
    examples, held_out = order.calibration, order.held_out
    if held_out and not (examples and set(held_out.signatures) <= set(examples.signatures)):
        examples = held_out
    outputs = protected = find_outputs(job.model, job.reference, examples, order.judging) if examples else ()
    for samples in (
        each.samples for each in job.calibrators if each.samples.is_generated and integer_scheme(job.recipe)
    ):
        protected += find_outputs(job.model, job.reference, samples, _judging_for(job, order, samples.signatures))
    return protect_outputs(job, protected, order.judging.metric, keeps_snr=order.budget.min_snr is not None), outputs


def _judging_for(job: Job, order: Order, signatures: Sequence[str | None]) -> Judging:
    """What the user says of outputs is about those of the samples, or else of the signature that they would feed."""
    chosen = order.held_out or order.calibration
    own = chosen.signatures if chosen else [entry_point(job.model, order.options.signature).signature]
    return order.judging if set(own) & set(signatures) else Judging(threshold=order.judging.threshold)


def _measured_subject(job: Job, order: Order, outputs: Sequence[Output]) -> Subject | None:
    if not order.held_out:
        return None
    budget, is_text = order.budget, bool(order.held_out.workload.logits)
    lead_in = order.calibration if order.continues and order.held_out.workload.is_serial else None
    samples = with_unmeasured_state(order.held_out, job.model, job.reference)
    baseline = record_baseline(job.exact, samples, outputs, job.progress, lead_in)
    if (budget.task or budget.max_drop is not None) and not is_text:
        refuse_empty(budget, measure(baseline, job.reference, job.progress, "Checking the samples"))
    return measured_subject(job.model, baseline)


class _Run:
    def __init__(self, job: Job, order: Order, measured: Subject | None) -> None:
        self._job, self._order, self._measured = job, order, measured
        self._sources: dict[str, list[Source]] = {}
        self._broken: set[str] = set()
        self.workshop = Workshop(job, self._sources)
        self._plain = replace(Candidate.of(job, job.default_choices), is_sequential=not order.budget.is_given)
        self._promotions = promotions(job.recipe.settings) if order.may_repair else ()

    def first_look(self, subjects: Sequence[Subject]) -> tuple[Candidate, list[Subject]]:
        """Measure the plain model on a few generated samples. Return the seed, and the subjects with their baselines.

        Those that are below the floor get more samples. Those with no evidence get what their weights alone advise.
        """
        job, order, found = self._job, self._order, []
        plain, doubtful = self._plain, set[Layer]()
        for subject in subjects:
            is_budgeted, is_clear = self._is_budgeted(subject), False
            if order.checks or (is_budgeted and order.is_synthetic):
                subject = self._with_baseline(subject, FOR_A_BUDGET if is_budgeted and order.is_synthetic else QUICK)
            if subject.baseline and not (is_budgeted and order.is_synthetic):
                try:
                    is_clear = not Clause(subject).read(partial(self.workshop.measure, plain)).shortfall
                except ModelError as error:
                    self.workshop.build(plain)  # what cannot be built is an error of the run's
                    subject = replace(subject, baseline=None, error=ModelError(f"the float model runs, but {error}"))
                    self._broken.add(subject.name)
                if subject.evidence == "estimated" and (is_budgeted or (order.may_repair and not is_clear)):
                    subject = self._with_baseline(subject, THOROUGH)
            if order.checks and subject.evidence == "none" and not is_clear and not self._is_measured(subject):
                doubtful.update(*(job.model.work(Phase(each)) for each in subject.signatures))
            found.append(subject)
        if FLOAT16 not in self._promotions or order.budget.trades_accuracy:
            return plain, found
        choices = {x: y for x, y in job.default_choices.items() if x in doubtful and job.requests[x].is_open}
        cautious = (
            planning.plan(job.model, job.default_choices | uneven_layers(choices), job.target) if choices else None
        )
        return plain.with_choices(job, cautious) if cautious else plain, found

    def goal(self, generated: Sequence[Subject]) -> Goal:
        job, order, budget, clauses = self._job, self._order, self._order.budget, []
        estimated = [each for each in generated if each.evidence == "estimated"]
        if budget.trades_accuracy:
            clauses = list(self._budget_clauses(generated))
        covered = {signature for each in clauses if each.subject for signature in each.subject.signatures}
        calibrated = {signature for each in job.calibrators for signature in _signatures(job, each)}
        if order.may_repair and job.recipe.settings.rounding in (None, "auto") and not integer_scheme(job.recipe):
            for subject in (each for each in estimated if each.signatures[0] not in calibrated):
                assert subject.source
                self._sources.setdefault(subject.member, []).append(subject.source)
        steers = self._promotions or (may_equalize(job) and job.recipe.equalize is None)
        if steers and order.calibration and not budget.trades_accuracy and (validating := self._validating()):
            clauses.append(Clause(validating, ranking=lambda: job.calibrators[0].typical_samples))
            covered |= set(validating.signatures)
        for subject in estimated if steers or self._sources else ():
            if subject.signatures[0] not in covered:
                clauses.append(
                    Clause(self._without_clipped(subject), ranking=partial(self._ranking, subject, generated))
                )
        return Goal(budget, tuple(clauses), self._promotions, self._sources, not order.judging.output_names)

    def outcome(self, goal: Goal, generated: Sequence[Subject], searched: Searched) -> Outcome:
        workshop, best, stop = self.workshop, searched.best, searched.stopped_by
        job, is_interrupted = workshop.job_for(best.candidate), isinstance(stop, KeyboardInterrupt)
        measure = partial(workshop.known if is_interrupted else workshop.measure, best.candidate)
        plain, findings = self._plain, []
        if (subject := self._measured) and subject.baseline:
            others = (
                x.calibrating() if x.budget else x.baseline for x in goal.clauses if x.subject and not x.subject.source
            )
            other = None if is_interrupted and not goal.budget.needs_samples else next(others, None)
            calibrating = workshop.known(best.candidate, other) if other else None
            findings.append(Finding(subject, measure(subject.baseline), calibrating, exempt=job.recipe.ranges))
        for subject in (each for each in generated if not self._is_measured(each)):
            clause = next((x for x in goal.clauses if x.subject and x.subject.name == subject.name), None)
            subject = clause.subject if clause and clause.subject else subject
            if (baseline := subject.baseline) is None:
                findings.append(Finding(subject, is_broken=subject.name in self._broken))
                continue
            is_changed = workshop.key(plain, baseline) != workshop.key(best.candidate, baseline)
            is_repaired = is_changed and subject.evidence == "estimated" and not goal.budget.is_given
            before = workshop.known(plain, baseline) if is_repaired else None
            findings.append(Finding(subject, measure(baseline), before=before, exempt=job.recipe.ranges))
        notes = [_STOPPED.get(type(stop), f"Not repaired: {str(stop).rstrip('.')}.")] if stop else []
        if job.target.has_float16 and job.model.format == "tflite" and not is_interrupted:
            halved, lacks = in_float16(findings, partial(workshop.build, best.candidate), job)
            findings, notes = [*findings, *halved], [*notes, *lacks]
        is_fitted = workshop.is_fitted(best.candidate) and any(x.rounding == "calibrated" for x in best.built.plan)
        if is_fitted and any(each.check for each in findings):
            notes.append(_FITTED)
        miss, first = (
            searched.miss,
            next((x for x in goal.clauses if x.budget and x.subject and x.subject.source), None),
        )
        if first and goal.budget.needs_samples:
            margin_db = _margin_db(first.baseline)
            notes.append(f"Generated samples can flatter, so the budget was given {margin_db:g} dB of margin.")
            miss = miss and f"on generated samples and with {margin_db:g} dB of margin, {miss}"
        return Outcome(
            job, best.built, verdict_of(findings), tuple(findings), searched.curve, miss, tuple(notes), searched.unseen,
            best.timed_ratio, is_interrupted,
        )  # fmt: skip

    def _is_measured(self, subject: Subject) -> bool:
        return self._measured is not None and subject.signatures[0] in self._measured.signatures

    def _is_budgeted(self, subject: Subject) -> bool:
        """Without the user's samples a budget covers every workload, or only the one that `--signature` names."""
        order, model = self._order, self._job.model
        is_chosen = (
            not order.options.signature or entry_point(model, order.options.signature).signature in subject.signatures
        )
        return order.budget.trades_accuracy and not self._measured and is_chosen

    def _with_baseline(self, subject: Subject, thoroughness: Thoroughness) -> Subject:
        job, order = self._job, self._order
        judging, by_scores = (
            _judging_for(job, order, subject.signatures),
            not order.budget.needs_samples or bool(order.held_out),
        )
        executors = job.reference, job.exact
        return with_baseline(subject, job.model, executors, judging, thoroughness, job.progress, by_scores)

    def _budget_clauses(self, generated: Sequence[Subject]) -> Iterator[Clause]:
        job, budget = self._job, self._order.budget
        if subject := self._measured:
            yield Clause(subject, budget, cache(partial(self._ranking, subject, generated)), cache(self._calibrating))
            return
        own = list(filter(self._is_budgeted, generated))
        estimated = [each for each in own if each.evidence == "estimated"]
        if budget.needs_samples and (lacking := next((x for x in own if x.is_noise or not estimated), None)):
            raise OptionError(
                f"generated samples cannot prove a budget for '{lacking.name}': {lacking.cause}; give --data"
            )
        budget.check_text(any(each.source and each.source.is_text for each in estimated))
        for subject in estimated:
            assert subject.baseline
            if budget.task or budget.max_drop is not None:
                refuse_empty(budget, measure(subject.baseline, job.reference, job.progress, "Checking the samples"))
            yield Clause(
                subject, budget.with_margin(_margin_db(subject.baseline)), partial(self._ranking, subject, generated)
            )
        if not estimated:
            yield Clause(None, budget)

    def _ranking(self, subject: Subject, generated: Sequence[Subject]) -> Samples | None:
        """Return the samples that calibrate the subject, or else generated ones that stand for real ones."""
        wanted = set(subject.signatures)
        for calibrator in self._job.calibrators:
            own = [each for key, each in calibrator.typical_samples.by_signature().items() if key in wanted]
            if own:
                return joined(own)
        sources = [x.source for x in generated if x.source and not x.is_noise and x.signatures[0] in wanted]
        parts = [source.to_calibrate(source.calibration(is_asked=False)) for source in sources]
        return joined(parts) if parts and all(part.workload == parts[0].workload for part in parts) else None

    def _validating(self) -> Subject | None:
        """Return calibration samples to steer the default by, so that those held out have no part in the result."""
        job, measured = self._job, self._measured
        if not (measured and measured.baseline):
            return None
        samples = job.calibrators[0].typical_samples
        if samples.workload.logits:
            samples = samples.spread(_VALIDATING_WINDOWS)
        elif not samples.workload.is_serial:
            samples = max(fitting_and_validating(samples)[1], samples.spread(FEWEST_VALIDATING), key=len)
        outputs = [each for each in measured.baseline.outputs if each.signature in samples.signatures]
        if not outputs:
            return None
        return self._without_clipped(
            measured_subject(job.model, record_baseline(job.exact, samples, outputs, job.progress))
        )

    def _without_clipped(self, subject: Subject) -> Subject:
        assert subject.baseline
        outputs = tuple(each for each in subject.baseline.outputs if each.label not in self._job.recipe.ranges)
        is_same = len(outputs) in (0, len(subject.baseline.outputs))
        return subject if is_same else replace(subject, baseline=replace(subject.baseline, outputs=outputs))

    def _calibrating(self) -> Baseline | None:
        job, calibration, held_out = self._job, self._order.calibration, self._measured and self._measured.baseline
        if not (calibration and held_out) or held_out.independent_count >= _ENOUGH_SAMPLES // 2:
            return None
        if calibration.workload.logits:  # its windows hold hundreds of predictions, and more would take minutes
            return None
        samples = calibration.spread(_ENOUGH_SAMPLES - held_out.independent_count)
        return record_baseline(job.exact, samples, held_out.outputs, job.progress)


def _signatures(job: Job, calibrator: Calibrator) -> list[str | None]:
    """Return those of every model that the calibrator serves."""
    members = {member_for(job.model, entry_point(job.model, each)) for each in calibrator.samples.signatures}
    return [entry.signature for member in members for entry in member.entry_points]


def _margin_db(baseline: Baseline | None) -> float:
    return _TEXT_MARGIN_DB if baseline and baseline.samples.workload.logits else MARGIN_DB

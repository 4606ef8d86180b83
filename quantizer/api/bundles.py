"""What `quantize` does without samples for a bundle: each model is checked and repaired as it would be alone."""

from dataclasses import replace

from quantizer.api.without_data import COMPARED, WithoutData
from quantizer.core.check import Check
from quantizer.core.errors import OptionError
from quantizer.core.model import EntryPoint, Model
from quantizer.data.generators.members import Sources, decoder_members, open_sources, separate_entries
from quantizer.data.samples import Samples
from quantizer.evaluation.options import Judging
from quantizer.formats.containers.bundle import Bundle
from quantizer.formats.opening import members_of
from quantizer.pipeline.job import Job, calibrated_on
from quantizer.pipeline.members import built_for, job_for, with_member
from quantizer.pipeline.stages import build
from quantizer.recipe.rules import Generated, Recipe
from quantizer.report.verdict import check_line
from quantizer.runtimes.engines import Runtime
from quantizer.search import synthetic
from quantizer.search.found import Found


class BundleWithoutData(WithoutData):
    def calibration(self, recipe: Recipe, runtime: Runtime) -> tuple[Recipe, Samples]:
        """A recipe records one range of pixels, so only one that the user gave. The others are found again."""
        sources = open_sources(self.model, self.options, runtime)
        if sources is None:
            return super().calibration(recipe, runtime)
        planned = [synthetic.planned(part, self.options, recipe.generated) for part in sources.parts]
        self.source = sources = replace(sources, parts=[part for part, _ in planned])
        is_given = self.options.scales_pixels or (recipe.generated and recipe.generated.black)
        plan = next((plan for _, plan in planned if plan.black and is_given), Generated(planned[0][1].samples))
        doubts = [f"{part.signature}: {doubt}" for part in sources.parts for doubt in synthetic.doubts(part)]
        samples = synthetic.calibration_samples(sources, plan).with_guesses(*doubts * (plan != recipe.generated))
        return replace(recipe, generated=plan), samples

    def compared_on(self, runtime: Runtime) -> Samples:
        sources = open_sources(self.model, self.options, runtime)
        return sources.samples(range(COMPARED)) if sources else super().compared_on(runtime)

    def check(self, job: Job, found: Found, judging: Judging, may_repair: bool) -> tuple[Job, Found]:
        """Only a language model is checked on the whole bundle, since it may need several of its models."""
        return super().check(job, found, judging, may_repair) if decoder_members(job.model) else (job, found)

    def for_members(
        self, job: Job, found: Found, measured: Samples | None, checks: bool, may_repair: bool
    ) -> tuple[Job, Found]:
        entries = separate_entries(job.model, self.options.signature)
        if unknown := job.recipe.generated_members.keys() - entries.keys():
            raise OptionError(f"the recipe generates samples for {min(unknown)!r}, but the bundle has no such model")
        for member, stored in job.recipe.generated_members.items():
            found = self._replayed(job, found, entries[member], stored)
        # With --synthetic, a budget has measured every model that runs.
        if not checks or found.miss or (found.check and isinstance(self.source, Sources)):
            return job, found
        done = _members_fed(measured) | ({Bundle.owner(self.entry.signature or "")} if found.check else set())
        fed = _members_fed(job.calibrator.samples if job.calibrator else None)
        checked: dict[str, Check] = {}
        for member, entry in entries.items():
            if member not in done:
                job, found, check = self._checked(job, found, entry, may_repair and member not in fed)
                checked |= {member: check} if check else {}
        # The summary ends with the worst check, which says it all if that is the only one.
        for member, check in checked.items() if measured or found.check or len(checked) > 1 else ():
            found = found.with_note(f"{member}: {check_line(check)}")
        results = [replace(check, inputs=f"{check.inputs} in '{member}'") for member, check in checked.items()]
        if not results or measured or found.check:
            return job, found
        worst = min(results, key=lambda check: check.snr_db)
        return job, replace(found, check=replace(worst, repaired=any(check.repaired for check in results)))

    def _checked(self, job: Job, found: Found, entry: EntryPoint, may_repair: bool) -> tuple[Job, Found, Check | None]:
        member = Bundle.owner(entry.signature or "")
        parts = self.source.parts if isinstance(self.source, Sources) else [self.source] if self.source else []
        source = next((part for part in parts if part.signature == entry.signature), None)
        plain = Found(built_for(found.built, member), ranges=found.ranges)
        # A repair raises layers of a model that computes in float, and knows nothing of activations' ranges.
        may_repair &= not any(choice.encoding.is_full_integer for choice in plain.built.planned.values())
        own_job = job_for(job, member)
        alone = WithoutData(own_job.original, entry, self.options, self.progress, source)
        own_job, own = alone.check(own_job, plain, Judging(), may_repair)
        if own.built is not plain.built:
            found = replace(found, built=with_member(job, found.built, member, own.built))
        if own_job.recipe.generated:
            recorded = {**job.recipe.generated_members, member: own_job.recipe.generated}
            job = replace(job, recipe=replace(job.recipe, generated_members=recorded))
        warnings, notes = (tuple(f"{member}: {text}" for text in each) for each in (own.warnings, own.notes))
        return job, replace(found, warnings=found.warnings + warnings, notes=found.notes + notes), own.check

    def _replayed(self, job: Job, found: Found, entry: EntryPoint, stored: Generated) -> Found:
        """Calibrate one model as the repair that the recipe was saved from did."""
        member = Bundle.owner(entry.signature or "")
        own = job_for(job, member)
        source, plan = synthetic.source_and_plan(own.model, entry, self.options, job.runtime, stored)
        own = calibrated_on(own, synthetic.calibration_samples(source, plan))
        new = build(own, built_for(found.built, member).planned)
        return replace(found, built=with_member(job, found.built, member, new))


def unmeasured_members(model: Model, samples: Samples) -> list[str]:
    """A note that names the models of a bundle that the samples do not run, if there are any."""
    members = members_of(model)
    fed = _members_fed(samples) if members else set()
    names = ", ".join(f"'{name}'" for name in members if name not in fed)
    return [f"Not measured: {names}. Choose one with --signature, or give it samples with --data NAME=PATH."] * bool(
        names
    )


def _members_fed(samples: Samples | None) -> set[str]:
    if samples and samples.decoder:
        return {Bundle.owner(entry.signature or "") for entry in samples.decoder.entries}
    firsts = samples.by_signature().values() if samples else ()
    return {Bundle.owner(call.signature or "") for each in firsts for call in next(iter(each)).calls}

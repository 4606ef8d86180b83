"""Calibrating on generated samples, for the models that the user gave none for, and recording that in the recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantizer.core.errors import OptionError
from quantizer.data.options import SampleOptions
from quantizer.data.samples import Source, joined
from quantizer.evaluation.subjects import Subject
from quantizer.formats.opening import members_of
from quantizer.pipeline.job import Job, calibrated_on, integer_scheme
from quantizer.recipe.rules import Generated

#: By the name of a bundle's model, or under "" for any other model: the sources of its signatures.
Sources = Mapping[str, Sequence[Source]]


def record_of(sources: Sequence[Source], is_asked: bool, fits_weights: bool) -> Generated:
    """Return how a recipe records one model's samples. It holds a range of pixels only if all signatures share it."""
    first, *others = (source.calibration(is_asked) for source in sources)
    is_shared = all((each.black, each.white) == (first.black, first.white) for each in others)
    return replace(first if is_shared else Generated(first.samples), fits_weights=fits_weights)


def calibrated_as_asked(
    job: Job, subjects: Sequence[Subject], is_synthetic: bool, proves_budget: bool, options: SampleOptions
) -> Job:
    """Return the job with the generated samples that `--synthetic` or the recipe asks for.

    Weights that are fitted to them can do worse on real samples than any figure shows, so a budget that they are to
    prove goes without that. Noise calibrates nothing unless the options cannot do without.
    """
    recipe, sources = job.recipe, dict[str, list[Source]]()
    is_needed = recipe.settings.rounding == "calibrated" or integer_scheme(recipe) or not is_synthetic
    for subject in subjects:
        if subject.source and (is_needed or not subject.is_noise):
            sources.setdefault(subject.member, []).append(subject.source)
    if unknown := recipe.generated_members.keys() - members_of(job.model).keys():
        raise OptionError(f"the recipe generates samples for {min(unknown)!r}, but the bundle has no such model")
    if (is_synthetic or recipe.generated) and subjects and not any(subject.source for subject in subjects):
        raise subjects[0].error or AssertionError
    # A record for a whole bundle is for its language model, if it has one.
    writing = [subject.member for subject in subjects if subject.source and subject.source.is_text]
    fits_weights, records = not proves_budget or recipe.settings.rounding == "calibrated", {}
    for member, own in sources.items():
        stored = recipe.generated_members.get(member) or (recipe.generated if member in (writing or sources) else None)
        if stored and options.scales_pixels:
            records[member] = replace(record_of(own, True, stored.fits_weights), samples=stored.samples)
        elif stored or is_synthetic:
            records[member] = stored or record_of(own, True, fits_weights)
    job = replace(job, recipe=replace(recipe, generated=None, generated_members={}))
    return with_generated(
        job, sources, records, warns=is_synthetic and not (recipe.generated or recipe.generated_members)
    )


def with_generated(job: Job, sources: Sources, records: Mapping[str, Generated], warns: bool = False) -> Job:
    """Return the job with a calibrator for each model that has a record. With `warns`, it names what was guessed."""
    for member, record in records.items():
        parts = [source.to_calibrate(record) for source in sources[member]]
        samples = joined([part for part in parts if part.workload == parts[0].workload])
        if warns:
            prefix = f"{member}: " if len(sources) > 1 else ""
            samples = samples.with_guesses(*(prefix + doubt for source in sources[member] for doubt in source.doubts))
        job = calibrated_on(job, samples, record.fits_weights)
        if member:
            recipe = replace(job.recipe, generated_members={**job.recipe.generated_members, member: record})
        else:
            recipe = replace(job.recipe, generated=record)
        job = replace(job, recipe=recipe)
    return job

"""All that a search varies, and the model and the measurements that follow from it."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from quantizer.core.encoding import Choice, Encoding
from quantizer.evaluation.measure import Baseline, Measurement, measure
from quantizer.formats.opening import entry_point, member_for, members_of
from quantizer.pipeline import sequential
from quantizer.pipeline.equalizing import equalized
from quantizer.pipeline.generated import Sources, with_generated
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.rewriting import Built
from quantizer.pipeline.stages import build
from quantizer.recipe.rules import Generated


@dataclass(frozen=True)
class Candidate:
    encodings: tuple[Encoding, ...]  # for the layers of the job's requests, in order
    reasons: tuple[str, ...] = field(compare=False)
    is_equalized: bool = False
    #: The generated samples that calibrate a model which has no others, by its name in `Sources`.
    generated: tuple[tuple[str, Generated], ...] = ()
    needs_smoothing: bool = field(default=False, compare=False)  # whether those samples were taken for that
    is_sequential: bool = True  # wherever that applies

    @classmethod
    def of(cls, job: Job, choices: Choices) -> "Candidate":
        return cls((), ()).with_choices(job, choices)

    def with_choices(self, job: Job, choices: Choices) -> "Candidate":
        own = [choices[layer] for layer in job.requests]
        return replace(self, encodings=tuple(x.encoding for x in own), reasons=tuple(x.reason for x in own))

    def choices(self, job: Job) -> Choices:
        return dict(zip(job.requests, map(Choice, self.encodings, self.reasons), strict=True))


class Workshop:
    """Builds and measures candidates, each once."""

    def __init__(self, job: Job, sources: Sources) -> None:
        self.job, self._sources = job, sources
        self._jobs: dict[object, Job] = {}
        self._built: dict[tuple[Candidate, bool], Built] = {}
        self._measured: dict[object, Measurement] = {}

    @cached_property
    def equalized(self) -> Job | None:
        return equalized(self.job)

    def job_for(self, candidate: Candidate) -> Job:
        if (key := (candidate.is_equalized, candidate.generated)) not in self._jobs:
            job = (self.equalized if candidate.is_equalized else None) or self.job
            self._jobs[key] = with_generated(job, self._sources, dict(candidate.generated))
        return self._jobs[key]

    def is_fitted(self, candidate: Candidate) -> bool:
        """Tell whether generated samples may have had a say in how its weights are rounded."""
        return any(each.fits_weights and each.samples.is_generated for each in self.job_for(candidate).calibrators)

    def build(self, candidate: Candidate, fits_generated: bool = True) -> Built:
        fits_generated = fits_generated or not self.is_fitted(candidate)
        if (candidate, fits_generated) not in self._built:
            job = self.job_for(candidate)
            job = job if fits_generated else replace(job, fits_generated=False)
            choices = candidate.choices(job)
            is_sequential = candidate.is_sequential and sequential.applies(job, choices)
            self._built[candidate, fits_generated] = (sequential.build_sequentially if is_sequential else build)(
                job, choices
            )
        return self._built[candidate, fits_generated]

    def measure(self, candidate: Candidate, baseline: Baseline) -> Measurement:
        """Weights that were fitted to generated samples flatter on them, so those measure the model without that."""
        if (key := self.key(candidate, baseline)) not in self._measured:
            is_generated = baseline.samples.is_generated
            with self.job.runtime.load(self.build(candidate, not is_generated).model) as quantized:
                task = "Checking on generated samples" if is_generated else "Measuring"
                self._measured[key] = measure(baseline, quantized, self.job.progress, task)
        return self._measured[key]

    def known(self, candidate: Candidate, baseline: Baseline) -> Measurement | None:
        """Return the measurement if it has been made."""
        return self._measured.get(self.key(candidate, baseline))

    def key(self, candidate: Candidate, baseline: Baseline) -> object:
        """Return what is equal for candidates that differ only in models of a bundle that the samples do not run."""
        model = self.job.model
        members = {member_for(model, entry_point(model, each)) for each in baseline.samples.signatures}
        layers = {layer for member in members for layer in member.layers}
        encodings = tuple(x for layer, x in zip(self.job.requests, candidate.encodings, strict=True) if layer in layers)
        generated = tuple(each for each in candidate.generated if members_of(model).get(each[0], model) in members)
        return baseline, replace(candidate, encodings=encodings, generated=generated)

"""What takes the place of calibrating and measuring on the user's samples. Most of it is imported on use."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from quantizer.core.encoding import UNCHANGED
from quantizer.core.model import EntryPoint, Model
from quantizer.core.progress import Progress
from quantizer.data.options import SampleOptions
from quantizer.evaluation.options import Judging
from quantizer.pipeline.job import Job
from quantizer.recipe.rules import Generated, Recipe
from quantizer.runtimes.engines import Runtime
from quantizer.search.budget import Budget
from quantizer.search.found import Found

if TYPE_CHECKING:
    from quantizer.data.generators.source import Source
    from quantizer.data.generators.writing import Writer
    from quantizer.data.samples import Samples

COMPARED = 16  # samples


@dataclass
class WithoutData:
    model: Model
    entry: EntryPoint
    options: SampleOptions
    progress: Progress
    source: Source | None = None  # of the samples that calibrate, once there are any
    obstacle: str = ""  # why a model that looks like a decoder cannot write text

    @cached_property
    def writer(self) -> Writer | None:
        """Takes the place of `source` for a decoder."""
        from quantizer.data.decoders.signatures import Undrivable
        from quantizer.data.generators.writing import open_writer

        try:
            return open_writer(self.model, self.entry, self.options, self.progress)
        except Undrivable as error:
            self.obstacle = str(error)
            return None

    @property
    def caveats(self) -> tuple[str, ...]:
        return (f"{self.obstacle}. Generated inputs say little of its predictions",) * bool(self.obstacle)

    def calibration(self, recipe: Recipe, runtime: Runtime) -> tuple[Recipe, Samples]:
        """Generated samples, and the recipe with a record of them."""
        from quantizer.search import synthetic

        model = self.model
        if self.writer:
            plan = recipe.generated or Generated(self.writer.calibrating_count)
            with runtime.load(model) as executor:
                return replace(recipe, generated=plan), self.writer.calibration(executor, plan.samples)
        self.source, plan = synthetic.source_and_plan(model, self.entry, self.options, runtime, recipe.generated)
        samples = synthetic.calibration_samples(self.source, plan)
        doubts = () if plan == recipe.generated else synthetic.doubts(self.source)
        return replace(recipe, generated=plan), samples.with_guesses(*doubts).with_warnings(*self.caveats)

    def for_budget(self, recipe: Recipe) -> Recipe:
        """Where generated samples are to prove an accuracy. A decoder's own text is real enough to calibrate on."""
        from quantizer.search.synthetic import for_budget

        return recipe if self.writer else for_budget(recipe)

    def search(self, job: Job, budget: Budget, judging: Judging) -> Found:
        from quantizer.search.synthetic import held_out_samples, search_on

        if self.writer:
            return search_on(self.writer.held_out(job.exact), job, budget, judging)
        assert self.source is not None
        return search_on(held_out_samples(self.source), job, budget, judging)

    def compared_on(self, runtime: Runtime) -> Samples:
        """For `compare`."""
        from quantizer.data.generators.source import Unbounded, open_source, plain_source

        if self.writer:
            with runtime.load(self.model) as executor:
                return self.writer.held_out(executor)
        try:
            source = open_source(self.model, self.entry, self.options, runtime)
        except Unbounded:
            source = plain_source(self.entry)
        return source.samples(range(COMPARED)).with_warnings(*self.caveats)

    def for_members(
        self, job: Job, found: Found, measured: Samples | None, checks: bool, may_repair: bool
    ) -> tuple[Job, Found]:
        """The check of each model of a bundle that is not `measured`, which runs with the user's samples too."""
        return job, found

    def check(self, job: Job, found: Found, judging: Judging, may_repair: bool) -> tuple[Job, Found]:
        if found.check or found.miss or all(layer.encoding == UNCHANGED for layer in found.built.plan):
            return job, found
        from quantizer.search.check import FAILURES, checked, unchecked

        try:
            if self.writer:
                from quantizer.search.text_check import checked_text

                return checked_text(job, found, self.writer, may_repair)
        except FAILURES as error:
            return job, unchecked(found, error)
        found = replace(found, notes=(*found.notes, *(f"{caveat}." for caveat in self.caveats)))
        # Logits that were clipped on purpose have no SNR to keep.
        names = [name for _, name in judging.select([self.entry])]
        ports = tuple(port for port in self.entry.outputs if port.name in names and port.label not in found.ranges)
        entry = replace(self.entry, outputs=ports)
        may_repair &= self.source is None
        return checked(job, found, entry, self.options, self.source, may_repair) if ports else (job, found)

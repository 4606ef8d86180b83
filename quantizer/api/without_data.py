"""What `quantize` does in place of calibrating and measuring on the user's samples. Most of it is imported on use."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from quantizer.core.encoding import UNCHANGED
from quantizer.core.model import EntryPoint, Model
from quantizer.data.options import SampleOptions
from quantizer.evaluation.options import Judging
from quantizer.pipeline.job import Job
from quantizer.recipe.rules import Recipe
from quantizer.runtimes.engines import Runtime
from quantizer.search.budget import Budget
from quantizer.search.found import Found

if TYPE_CHECKING:
    from quantizer.data.generators.source import Source
    from quantizer.data.samples import Samples


@dataclass
class WithoutData:
    entry: EntryPoint
    options: SampleOptions
    source: Source | None = None  # of the samples that calibrate, once there are any

    def calibration(self, model: Model, recipe: Recipe, runtime: Runtime) -> tuple[Recipe, Samples]:
        """Generated samples, and the recipe with a record of them."""
        from quantizer.search import synthetic

        self.source, plan = synthetic.source_and_plan(model, self.entry, self.options, runtime, recipe.generated)
        samples = synthetic.calibration_samples(self.source, plan)
        doubts = () if plan == recipe.generated else synthetic.doubts(self.source)
        return replace(recipe, generated=plan), samples.with_warnings(*doubts)

    def search(self, job: Job, budget: Budget, judging: Judging) -> Found:
        from quantizer.search.synthetic import search_on

        assert self.source is not None
        return search_on(self.source, job, budget, judging)

    def check(self, job: Job, found: Found, judging: Judging, may_repair: bool) -> tuple[Job, Found]:
        if found.check or found.miss or all(layer.encoding == UNCHANGED for layer in found.built.plan):
            return job, found
        from quantizer.search.check import checked

        # Logits that were clipped on purpose have no SNR to keep.
        names = [name for _, name in judging.select([self.entry])]
        ports = tuple(port for port in self.entry.outputs if port.name in names and port.label not in found.ranges)
        entry = replace(self.entry, outputs=ports)
        may_repair &= self.source is None
        return checked(job, found, entry, self.options, self.source, may_repair) if ports else (job, found)

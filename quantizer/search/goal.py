"""All that a search is asked for: the user's budget where there is one, and the default's floor everywhere else."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from quantizer.core.encoding import FLOAT16, UNCHANGED, Encoding
from quantizer.data.samples import Samples
from quantizer.evaluation.measure import Baseline, Measurement
from quantizer.evaluation.metrics.kl import Kl
from quantizer.evaluation.outputs import Criterion
from quantizer.evaluation.quality import ESTIMATE_ERROR_DB, deciding_estimate
from quantizer.evaluation.subjects import Subject
from quantizer.numerics import Array
from quantizer.numerics.divergence import GOOD_KL
from quantizer.numerics.snr import decibels
from quantizer.pipeline.generated import Sources
from quantizer.recipe.rules import Settings
from quantizer.search.budget import Budget
from quantizer.search.judge import Reading, read_budget

#: A result is good from 22 dB, and the samples that steer it can read 3 dB high.
FLOOR_DB = 22 + ESTIMATE_ERROR_DB
#: The same for a decoder, whose own text can read twice the divergence that real text gives.
_FLOOR_KL = 2 * GOOD_KL
#: 8-bit weights alone cost a decoder about 0.01 nats, or 10 dB less than that floor. Anything well over that is the
#: noise of its activations, which smoothing and weight-only layers remove for no bytes.
_KL_ENOUGH_DB = 8.0
#: Once a model is being repaired, noise at the floor is worth this share of its size. So a decibel is worth 0.7% of
#: the size at the floor and 0.2% at 30 dB, and bytes that remove less noise are not spent.
NOISE_PRICE = 0.03
#: Photographs bring out outliers that generated pictures do not, so a model that was smoothed for those reads high on
#: them: DINOv2 by 2 to 3 dB. Generated tokens and sound read low on every model that was tried.
_SMOOTHING_FLATTERS_DB = 3.0
_START_DB = 24.0  # the first aim of a budget that is not in decibels: between what int4 and int8 usually give


@dataclass(frozen=True, eq=False)
class Clause:
    """What one workload has to reach, and the samples that show it."""

    subject: Subject | None  # None where nothing can be measured, and the weights' own error has to do
    budget: Budget | None = None  # None for the default's floor
    #: Gives the samples that rank its layers, which never are those that measure it.
    ranking: Callable[[], Samples | None] = lambda: None
    #: Gives samples that calibrated, to show the scatter where few were held out.
    calibrating: Callable[[], Baseline | None] = lambda: None

    @property
    def baseline(self) -> Baseline | None:
        return self.subject.baseline if self.subject else None

    @cached_property
    def criteria(self) -> list[Criterion]:
        """What layers are ranked by: a decoder's divergence, the task's metric if only that counts, or else SNR too."""
        outputs, budget = self.baseline.outputs if self.baseline else (), self.budget
        if divergence := [each for output in outputs for each in output.tasks if isinstance(each.metric, Kl)]:
            return divergence
        tasks = [each for output in outputs for each in output.tasks if budget and each.metric.name == budget.task]
        is_only_task = tasks and budget and budget.min_snr is None and budget.max_drop is None
        is_only_task = is_only_task and not any(each.lists for each in tasks)  # lists change in leaps
        return tasks if is_only_task else [*(each for output in outputs for each in output.snrs), *tasks]

    @property
    def measure(self) -> str:
        """The name of the metric that the better of two models has more of."""
        names = [each.metric.name for each in self.criteria]
        return names[-1] if names else "snr"

    @cached_property
    def floors_db(self) -> Array:
        """For each criterion, the SNR that it needs. A budget's are only where its search starts."""
        if self.budget:
            first = self.budget.floors.get("kl" if self.measure == "kl" else "snr", _START_DB)
            return np.full(max(len(self.criteria), 1), first)
        if self.measure == "kl":
            return np.array([decibels(_FLOOR_KL)])
        assert self.baseline
        outputs = {(each.signature, each.name): each for each in self.baseline.outputs}
        return np.array([FLOOR_DB - outputs[each[:2]].tolerances_db.get(each.part, 0) for each in self.criteria])

    def spares_db(self, measured: Measurement) -> Array:
        """Return how far each criterion lies above the default's floor."""
        outputs = {(each.output.signature, each.name): each for each in measured.outputs}
        scores = [outputs[each.signature, each.output].score(each) for each in self.criteria]
        is_generated = bool(self.baseline and self.baseline.samples.is_generated)
        return np.asarray([deciding_estimate(x) if is_generated else x.value for x in scores] - self.floors_db)

    def read(self, measure: Callable[[Baseline], Measurement], is_smoothed: bool = False) -> Reading:
        """Return how a model stands, given a function that measures it and whether generated samples smoothed it."""
        if self.baseline is None:
            return Reading()
        if self.budget is None:
            spare = float(self.spares_db(measure(self.baseline)).min())
            if is_smoothed and self.subject and self.subject.source and "picture" in self.subject.source.kinds:
                spare -= _SMOOTHING_FLATTERS_DB
            is_improvable = spare < (_KL_ENOUGH_DB if self.measure == "kl" else 0)
            return Reading("less than the default's floor" if spare < 0 else None, spare, is_improvable)

        def calibrating() -> Measurement | None:
            baseline = self.calibrating()
            return measure(baseline) if baseline else None

        return read_budget(self.budget, measure(self.baseline), calibrating, self.baseline.samples.is_generated)

    def noise(self, measure: Callable[[Baseline], Measurement]) -> float:
        """Return a model's noise over that at the floor: the mean of the criteria's, or for a budget the worst."""
        if self.baseline is None:
            return 0.0
        measured = measure(self.baseline)
        if self.budget:
            return float(10 ** ((self.floors_db[0] - measured.value("kl" if self.measure == "kl" else "snr")) / 10))
        return float(np.mean(10 ** (-self.spares_db(measured) / 10)))


@dataclass(frozen=True, eq=False)
class Goal:
    budget: Budget
    clauses: tuple[Clause, ...] = ()
    #: The encodings that the default may promote a layer to. There are none if the user chose one.
    promotions: tuple[Encoding, ...] = ()
    #: By model, what could calibrate those that nothing does yet, should they fall below the floor.
    sources: Sources = field(default_factory=dict)
    #: Whether a layer that has no effect on what is judged keeps its default.
    spares_unjudged: bool = True


def promotions(settings: Settings) -> tuple[Encoding, ...]:
    """Return the encodings above the default that contradict nothing that the user set."""
    base = settings.encoding()
    if settings.scheme or base.bits < 8:  # beside narrower weights, the activations' noise does not count
        return ()
    weight_only = replace(base, scheme="weight-only")
    is_integer_asked = settings.bits or settings.granularity or settings.block_size
    return (weight_only,) if is_integer_asked else (weight_only, FLOAT16, UNCHANGED)

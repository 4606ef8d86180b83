"""Repairing a poor result without data: calibrate on generated samples, then raise the layers that are to blame.

Only what the user left open is changed. Calibrating at the wrong pixel range can ruin a model, so a repair stands
only if it is no worse at every plausible range.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantizer.data.generators.source import Source
from quantizer.data.samples import Samples
from quantizer.evaluation.allowance import allowances, snrs
from quantizer.evaluation.measure import Baseline, Measurement, measure, record_baseline
from quantizer.evaluation.outputs import Output
from quantizer.numerics.snr import POOR_DB, decibels
from quantizer.pipeline.job import Job, calibrated_on
from quantizer.pipeline.rewriting import Built
from quantizer.pipeline.stages import build
from quantizer.search import raising
from quantizer.search.allocation import Allocator, Options, Picks
from quantizer.search.synthetic import calibration_plan, calibration_samples

#: What is wanted on real samples. A model below it is worth bytes: it is repaired to `_HIGH_AIM_DB`, for up to half
#: of those saved. Past that the user should choose, with real samples.
_WANTED_DB, _HIGH_AIM_DB, _MOST_GIVEN_BACK = 22.0, 30.0, 0.5
#: A model above it is only in doubt. It is given the 4 dB by which generated samples may flatter, if that is cheap.
_LOW_AIM_DB, _MOST_GROWTH = 26.0, 0.025
#: A repair that misses its aim must gain this much for each percent that it adds to the size.
_DB_PER_PERCENT = 0.3
_SIZE_ERROR = 1.004  # of the costs that layers are allocated by
_SAME_DB = 0.5  # a smaller difference is chance
_TRIALS, _OVERSHOOT_DB = 4, 2.0
#: Samples are as many as this much work allows: about five seconds' for each model that is run on them.
_WORK, _CALIBRATING, _JUDGING, _FEWEST = 1e11, 48, 32, 8
_RANKING_SEED = 500  # after the seeds that judge


@dataclass(frozen=True)
class Repair:
    job: Job
    built: Built
    after: Measurement
    before_db: float | None = None  # None for the plain result

    @property
    def size(self) -> int:
        return self.built.model.size


def repaired(job: Job, plain: Built, source: Source, outputs: Sequence[Output], work: float) -> Repair | None:
    """None if the options allow no change, and the plain result if none helps. `work` is that of one run."""

    def affordable(most: int) -> int:
        return int(np.clip(_WORK / work, _FEWEST, most))

    # Other kinds of input come in units that can only be guessed. Raising a layer is safe whatever they are.
    may_calibrate = source.kind in ("picture", "tokens") and job.recipe.settings.rounding in (None, "auto")
    may_calibrate &= any(choice.encoding.has_integer_weights for choice in plain.planned.values())
    may_raise = bool(raising.rungs(job.recipe.settings))
    if not may_calibrate and not may_raise:
        return None
    with job.runtime.load(job.model) as reference:
        job = replace(job, reference=reference)
        judge = _Judge(job, plain, source, outputs, affordable(_JUDGING))
        best = judge.first
        if may_calibrate:
            plan = calibration_plan(source, affordable(_CALIBRATING))
            recorded = replace(job, recipe=replace(job.recipe, generated=plan))
            fitted = calibrated_on(recorded, calibration_samples(source, plan))
            best = judge.better(best, judge.measured(fitted, build(fitted, plain.planned)))
        if may_raise and judge.spare_db(best.after) < 0 and best.size < judge.most_bytes:
            samples = source.samples(range(_RANKING_SEED, _RANKING_SEED + _FEWEST))
            best = judge.better(best, _raised(best, judge, samples))
    return best


class _Judge:
    """Sets the aims from the plain result, and measures on samples that neither calibrate nor rank."""

    def __init__(self, job: Job, plain: Built, source: Source, outputs: Sequence[Output], count: int) -> None:
        sets = [source.samples(range(count)), *(source.samples(range(count // 2), x) for x in source.ranges[1:])]
        self._likeliest, *self._others = (record_baseline(job.reference, x, outputs, job.progress) for x in sets)
        first, *others = _measure(job, plain, [self._likeliest, *self._others])
        self.first = Repair(job, plain, first)
        self.criteria = [criterion for output in outputs for criterion in output.snrs]
        allowed = allowances(self._likeliest)
        is_doubt = (snrs(first) + allowed).min() >= _WANTED_DB
        self.aims = np.maximum((_LOW_AIM_DB if is_doubt else _HIGH_AIM_DB) - allowed, POOR_DB)
        size = plain.model.size
        self.most_bytes = size + (_MOST_GROWTH * size if is_doubt else _MOST_GIVEN_BACK * (job.original.size - size))
        self._floors = [each.snr_db - _SAME_DB for each in others]

    def measured(self, job: Job, built: Built) -> Repair:
        return Repair(job, built, _measure(job, built, [self._likeliest])[0], self.first.after.snr_db)

    def spare_db(self, measured: Measurement) -> float:
        return float((snrs(measured) - self.aims).min())

    def merit(self, repair: Repair) -> tuple[bool, float]:
        """Those that reach the aim rank by size, and the others by what they gain for their bytes."""
        spare, percent = self.spare_db(repair.after), 100 * repair.size / self.first.size
        return spare >= 0, -percent if spare >= 0 else spare - _DB_PER_PERCENT * percent

    def better(self, old: Repair, new: Repair) -> Repair:
        gain, percent = new.after.snr_db - old.after.snr_db, 100 * (new.size / old.size - 1)
        is_gain = gain > max(_SAME_DB, _DB_PER_PERCENT * percent) or self.merit(new) > self.merit(old)
        if not is_gain or new.size > self.most_bytes * _SIZE_ERROR:
            return old
        others = _measure(new.job, new.built, self._others)
        return new if all(each.snr_db >= floor for each, floor in zip(others, self._floors, strict=True)) else old


def _measure(job: Job, built: Built, baselines: Sequence[Baseline]) -> list[Measurement]:
    with job.runtime.load(built.model) as executor:
        return [measure(baseline, executor, job.progress, "Checking a repair") for baseline in baselines]


def _raised(start: Repair, judge: _Judge, ranking: Samples) -> Repair:
    """Allocate by each layer's noise, measure the whole, and move the aim by as much as the prediction was off."""
    job, tried = start.job, dict[Picks, Repair]()
    candidates = raising.find_candidates(job, start.built.planned, judge.criteria, ranking)
    # Each output's noise is counted in units of what its aim allows.
    allocator = Allocator([Options(each.costs, each.noises * 10 ** (judge.aims / 10)) for each in candidates.options])
    present = (0,) * len(candidates.options)
    limit = allocator.cost(present) + judge.most_bytes - start.size
    margin = max(decibels(allocator.noise(present)) - judge.spare_db(start.after), 0) + _OVERSHOOT_DB / 2
    for _ in range(_TRIALS):
        picks = allocator.within_noise(10 ** (-margin / 10))
        picks = picks if allocator.cost(picks) <= limit else allocator.within_cost(limit)
        if picks in tried or picks == present:
            break
        chosen = {x: c for each, pick in zip(candidates.choices, picks, strict=True) for x, c in each[pick].items()}
        tried[picks] = judge.measured(job, build(job, {layer: chosen[layer] for layer in job.requests}))
        spare = judge.spare_db(tried[picks].after)
        if 0 <= spare < _OVERSHOOT_DB:
            break
        margin = decibels(allocator.noise(picks)) - float(np.clip(spare, -20, 20)) + _OVERSHOOT_DB / 2
    return max([start, *tried.values()], key=judge.merit)

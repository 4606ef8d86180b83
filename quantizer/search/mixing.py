"""Mixed precision: allocate by each layer's sensitivity, verify the whole model, and aim again."""

import math
from collections.abc import Callable
from dataclasses import replace

from quantizer.core.progress import Stage
from quantizer.numerics.snr import decibels
from quantizer.pipeline import sequential
from quantizer.search.allocation import Picks
from quantizer.search.alternatives import find_alternatives, lowers_any
from quantizer.search.bracket import CLOSE_DB, Bracket
from quantizer.search.candidate import Candidate
from quantizer.search.goal import NOISE_PRICE, Clause
from quantizer.search.prices import Prices
from quantizer.search.trials import Trial, Trials

#: The new models that one bracket may try, under a budget and under the default.
_TRIALS, _DEFAULT_TRIALS = 8, 4
#: If none of those passes, only a uniform plan could be given, so it goes on. It may then overshoot, and these follow.
_TRIALS_AFTER_A_PASS = 2
_MOST_AIMS = 40  # several can give the same model
#: The most that sequential calibration was seen to gain: on a decoder, and on convolutions.
_DECODER_GAIN_DB, _GAIN_DB = 1.5, 6.0
_LEAST_NARROW = 0.25  # the share of weights under 8 bits that makes sequential calibration worth its time
_WORTH_A_TRY = 0.98  # of the best cost so far, for a model that takes that time
_SHARES_GIVEN = (1 / 3, 2 / 3)
_SMALL_ELEMENTS = 1 << 22  # a model with fewer weights is calibrated sequentially once more


class Mixing:
    """Tries mixes of encodings for one candidate's transforms. The trials keep the best."""

    def __init__(self, trials: Trials, base: Candidate) -> None:
        trials.announce(Stage("ranking layers"))
        self._trials, self._base, self._job, self._goal = trials, base, trials.workshop.job_for(base), trials.goal
        self.alternatives = find_alternatives(self._job, self._goal, base.choices(self._job))
        if trials.stopwatch:
            plans = (
                base.with_choices(self._job, plan).choices(trials.workshop.job) for plan in self.alternatives.plans
            )
            trials.costs.use_times(trials.stopwatch.layer_times(list(plans)))
        self.prices = Prices(self._goal, self.alternatives, trials.costs, self._job, trials.workshop.job)
        self._aims = dict.fromkeys(self.alternatives.columns, 0.0)  # in decibels above each clause's floors
        self.picks: dict[Trial, Picks] = {trials[base]: self.alternatives.start}

    def run(self) -> None:
        trials, budget = self._trials, self._goal.budget
        is_bounded = budget.max_latency is None and budget.max_arena is None  # each of those starts it again
        trials.announce(Stage("trying candidates", 0, _TRIALS + len(self.alternatives.uniform) if is_bounded else None))
        if budget.trades_accuracy:
            self._try_uniform()
        trial = self._at_these_prices()
        while trials.excess(trial) and self.prices.tighten(self.picks[trial], trial, self._like(trial)):
            trial = self._at_these_prices()
        if not trials.excess(trial) and self.prices.relax(self.picks[trial], trial, self._like(trial)):
            self._at_these_prices()
        if budget.is_given:
            self._refine()

    def predicted(self, picks: Picks, clause: Clause) -> float:
        """Return the decibels by which the picks are predicted to lie above the clause's floors."""
        noises = self.alternatives.noise(picks, clause)
        return min(decibels(noise) - float(floor) for noise, floor in zip(noises, clause.floors_db, strict=False))

    def _candidate(self, picks: Picks, is_sequential: bool = False) -> Candidate:
        candidate = self._base.with_choices(self._job, self.alternatives.of(picks))
        return replace(candidate, is_sequential=is_sequential or candidate.is_sequential)

    def _evaluate(self, picks: Picks, is_sequential: bool = False) -> Trial:
        trial = self._trials.evaluate(self._candidate(picks, is_sequential))
        self.picks[trial] = picks
        return trial

    def _may_win(self, picks: Picks, share: float = 1.0) -> bool:
        """Tell whether they cost less than that share of the best model so far, or no model meets the budget yet."""
        trials, best = self._trials, self._trials.best
        return not trials.meets_budget(best) or trials.cost(self._candidate(picks)) < share * trials.cost(
            best.candidate
        )

    def _try_uniform(self) -> None:
        """Try those that could win as a plain run would make them, so that the search never loses to one."""
        trials, first = self._trials, self._trials[self._base]
        if not self._goal.budget.judges_accuracy:
            room = trials.max_size - first.size + self.prices.cost(self.alternatives.start).bytes
            for picks in [each for each in self.alternatives.uniform if self.prices.cost(each).bytes <= room][-1:]:
                self._evaluate(picks)
            return
        gain_db = _DECODER_GAIN_DB if any(x.measure == "kl" for x in self._goal.clauses) else _GAIN_DB
        for picks in self.alternatives.uniform:
            is_hopeless = first.shortfall and lowers_any(self.alternatives.of(picks), self._base.choices(self._job))
            if self._candidate(picks) in trials or (self._may_win(picks) and not is_hopeless):
                trial = self._evaluate(picks)
                if trial.shortfall and (trial.spare_db or 0) > -gain_db and self._gains_sequentially(picks):
                    self._evaluate(picks, is_sequential=True)

    def _at_these_prices(self) -> Trial:
        """Return the cheapest trial that is accurate enough or, if that is too large, the most accurate that fits."""
        budget = self._goal.budget
        if budget.judges_accuracy or budget.max_size is None:
            trial = self._cheapest_passing()
            if trial.size <= self._trials.max_size:
                return trial
        return self._quietest_fitting()

    def _cheapest_passing(self) -> Trial:
        trials, budget, own = self._trials, self._goal.budget, list[Trial]()
        brackets = {clause: Bracket(aim) for clause, aim in self._aims_from(False).items()}
        most, first_pass = len(trials) + (_TRIALS if budget.is_given else _DEFAULT_TRIALS), math.inf
        for _ in range(_MOST_AIMS):
            self._aims = {clause: bracket.aim for clause, bracket in brackets.items()}
            allocator = self.prices.allocator(self._aims, of_noise=0 if budget.is_given else NOISE_PRICE)
            picks = allocator.within_noise(1)
            if own and budget.judges_accuracy and not self._may_win(picks) and trials.best.candidate.is_sequential:
                break  # this cheaper calibration will not catch up
            own.append(trial := self._evaluate(picks))
            for clause, bracket in brackets.items():
                bracket.record(self.predicted(picks, clause), trial.readings[clause])
            fails = any(trial.readings[clause].shortfall for clause in brackets)
            if picks == allocator.within_noise(0 if fails else math.inf) or all(
                x.is_settled for x in brackets.values()
            ):
                break
            first_pass = first_pass if fails else min(first_pass, len(trials))
            if len(trials) >= (most if first_pass <= most else first_pass + _TRIALS_AFTER_A_PASS):
                break
        return min(own, key=lambda x: (bool(x.shortfall), len(x.below_floor), allocator.cost(self.picks[x])))

    def _aims_from(self, is_sequential: bool) -> dict[Clause, float]:
        """Return each clause's aim, moved by as much as the prediction was off for the trial nearest its floor."""
        aims = dict(self._aims)
        for clause in aims:
            alike = (x for x in self.picks if x.candidate.is_sequential == (is_sequential or self._base.is_sequential))
            spares = {x: spare for x in alike if (spare := x.readings[clause].spare_db) is not None}
            near = [x for x in spares if abs(spares[x]) < _GAIN_DB]
            if nearest := min(near, key=lambda x: abs(spares[x]), default=None):
                aims[clause] = self.predicted(self.picks[nearest], clause) - spares[nearest] + CLOSE_DB
        return aims

    def _quietest_fitting(self) -> Trial:
        """Costs are estimates, so the limit on them is corrected by what each model really comes to."""
        size, allocator = self._trials.max_size, self.prices.allocator(self._aims)

        def real_size(picks: Picks) -> int:
            return self._trials.workshop.build(self._candidate(picks)).model.size

        picks = fitting = allocator.within_noise(math.inf)
        seen = {picks: real_size(picks)}
        for _ in range(_TRIALS if seen[picks] <= size else 0):
            over = [allocator.cost(each) - 1 for each, real in seen.items() if real > size]
            picks = allocator.within_cost(min([allocator.cost(picks) + size - seen[picks], *over]))
            if picks in seen:
                break
            seen[picks] = real_size(picks)
            if seen[picks] <= size:
                fitting = min(fitting, picks, key=allocator.noise)
        return self._evaluate(fitting)

    def _like(self, trial: Trial) -> Callable[[float], Picks]:
        """Return what gives, for a price of time, the cheapest picks with no more noise than the trial's."""
        noise = self.prices.allocator(self._aims).noise(self.picks[trial])
        limit = noise if self._goal.budget.trades_accuracy else 1
        return lambda price: self.prices.allocator(self._aims, price).within_noise(limit)

    def _refine(self) -> None:
        """Calibrate the winner sequentially, and spend what that gains."""
        trials = self._trials
        if (picks := self.picks.get(trials.best)) is None:
            return
        if not self._gains_sequentially(picks):
            self._raise_near_miss(picks)
            return
        refinements = 2 if self._job.elements < _SMALL_ELEMENTS else 1
        trials.announce(Stage("refining the best", 0, 1 + refinements, is_last=True))
        self._evaluate(picks, is_sequential=True)
        for _ in range(refinements if self._goal.budget.judges_accuracy else 0):
            picks = self.prices.allocator(self._aims_from(True)).within_noise(1)
            if not self._may_win(picks, _WORTH_A_TRY):
                break
            self._evaluate(picks, is_sequential=True)

    def _raise_near_miss(self, best: Picks) -> None:
        """Give a plan that failed in spite of sequential calibration some of the bytes that it saves over the best.

        One large weight, such as a table, can make the ranking leap over all the sizes between the two.
        """
        misses = (trial for trial in self.picks if trial.candidate.is_sequential and trial.shortfall)
        if nearest := max(misses, key=lambda trial: trial.spare_db or -math.inf, default=None):
            allocator, least = self.prices.allocator(self._aims), self.picks[nearest]
            self._trials.announce(Stage("refining the best", 0, len(_SHARES_GIVEN), is_last=True))
            for share in _SHARES_GIVEN:
                limit = (1 - share) * allocator.cost(least) + share * allocator.cost(best)
                picks = tuple(map(max, allocator.within_cost(limit), least))
                if self._may_win(picks, _WORTH_A_TRY):
                    self._evaluate(picks, is_sequential=True)

    def _gains_sequentially(self, picks: Picks) -> bool:
        choices = self.alternatives.of(picks)
        narrow = sum(layer.elements for layer, choice in choices.items() if choice.encoding.bits < 8)
        is_worthwhile = narrow >= _LEAST_NARROW * sum(layer.elements for layer in choices)
        return is_worthwhile and sequential.applies(self._job, choices)

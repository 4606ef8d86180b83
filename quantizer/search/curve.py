"""Size against accuracy, as a budget's search saw it."""

from quantizer.core.curve import Curve, CurvePoint
from quantizer.search.mixing import Mixing
from quantizer.search.trials import Trial, Trials

_POINTS = 40
#: The measures that layers' noises add up to, with their titles.
_PREDICTED = {"snr": "SNR (dB)", "kl": "-10 log10 KL (dB)"}


def curve_of(trials: Trials, mixing: Mixing | None) -> Curve | None:
    """Return the trials and the allocator's predictions, for the first workload that the budget measures."""
    goal, job, best = trials.goal, trials.workshop.job, trials.best
    clause = next((each for each in goal.clauses if each.budget and each.baseline), None)
    if not (clause and clause.budget and (baseline := clause.baseline)):
        return None

    def measured(trial: Trial) -> CurvePoint:
        value = trials.workshop.measure(trial.candidate, baseline).value(clause.measure)
        time = trial.timed_ratio or 1 + trials.costs.of(trial.candidate.choices(job)).time
        return CurvePoint(trial.size, value, True, time, trial.timed_ratio is not None)

    points = list(map(measured, trials.values()))
    if mixing and clause.measure in _PREDICTED:
        offset = best.size - trials.costs.of(best.candidate.choices(job)).bytes
        for picks in mixing.prices.allocator(dict.fromkeys(goal.clauses, 0)).frontier(_POINTS):
            if picks not in mixing.picks.values():
                cost, value = mixing.prices.cost(picks), mixing.predicted(picks, clause) + float(clause.floors_db[0])
                points.append(CurvePoint(round(cost.bytes + offset), value, False, 1 + cost.time))
    points.sort(key=lambda point: point.bytes)
    title = _PREDICTED.get(clause.measure, clause.measure)
    if baseline.samples.is_generated:
        title += " on generated samples"
    least = clause.budget.floors.get(clause.measure)
    return Curve(title, tuple(points), measured(best), least, goal.budget.max_size, goal.budget.max_latency)

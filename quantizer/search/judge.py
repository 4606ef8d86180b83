"""Whether a measurement on so many samples shows that a model meets its budget."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantizer.core.errors import DataError, OptionError
from quantizer.core.model import Model
from quantizer.evaluation.measure import Measurement
from quantizer.search.budget import Budget

#: One-sided 90%. It is looser than a metric's bound since a drop is counted in whole samples: at 97.5%, a single
#: changed prediction would rule out a budget of 1 point on fewer than 300 of them.
_DROP_STANDARD_ERRORS = 1.3


class Verdict(NamedTuple):
    shortfall: str = ""  # what the model has instead of what was asked; empty if it passes
    spare_db: float | None = None  # about how much more noise it could take, if that can be told


@dataclass(frozen=True)
class Evidence:
    """What is known of one candidate model."""

    model: Model
    held_out: Measurement | None
    #: The same measurement on samples that calibrated, where few were held out. It is made only when asked for.
    calibrating: Callable[[], Measurement | None]


class Judge:
    """Holds candidate models to a budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._margins = dict.fromkeys(budget.floors, 0.0)  # as last measured

    def __call__(self, evidence: Evidence) -> Verdict:
        """The first shortfall, and the least to spare. The user's own measure is slow, and is asked last."""
        floors = [self._floor(name, evidence) for name in self._budget.floors]
        shortfall = next(filter(None, (each.shortfall for each in floors)), "") or next(self._others(evidence), "")
        return Verdict(shortfall, min((each.spare_db for each in floors if each.spare_db is not None), default=None))

    def _floor(self, name: str, evidence: Evidence) -> Verdict:
        assert evidence.held_out
        least, value = self._budget.floors[name], evidence.held_out.value(name)
        if value >= least:  # otherwise it fails whatever the margin, which takes time to measure
            self._margins[name] = value - assured(name, evidence.held_out, evidence.calibrating())
        sure = value - self._margins[name]
        figure, bound = _figure(name, value), _figure(name, sure)
        text = {"snr": f"{figure} dB", "kl": f"a KL divergence of {figure}"}.get(name, f"{name} {figure}")
        text += "" if bound in text else f" ({bound} with the margin for so few samples)"
        spare = evidence.held_out.scores(name)[0].criterion.metric.spare_db(sure, least)
        return Verdict(text if sure < least else "", spare)

    def _others(self, evidence: Evidence) -> Iterator[str]:
        if evidence.held_out and self._budget.max_drop is not None:
            drop, margin = top1_drop(evidence.held_out)
            if drop + margin > self._budget.max_drop:
                yield f"a top-1 drop of {drop:.1f} points, give or take {margin:.1f}"
        if self._budget.own:
            measure, least = self._budget.own
            score = measure(evidence.model.to_bytes())
            if not hasattr(score, "__float__"):
                raise OptionError(f"metric= must return a number, not {type(score).__name__}")
            if not float(score) >= least:
                yield f"a metric of {float(score):g}"


def _figure(name: str, value: float) -> str:
    return {"snr": f"{value:.1f}", "kl": f"{10 ** (-value / 10):.3g}"}.get(name, f"{value:.3f}")


def refuse_empty(budget: Budget, exact: Measurement) -> None:
    """A budget that any model would meet proves nothing. `exact` is the float model measured against itself."""
    if budget.max_drop is not None:
        top1_drop(exact)
        if doubt := next((each.picks.doubt for each in exact.outputs if each.picks.doubt), ""):
            raise DataError(f"--max-drop would prove nothing, since {doubt}")
    if budget.task and not any(score.terms.any() for score in exact.scores(budget.task)):
        raise DataError(
            f"--metric {budget.task} would prove nothing, since no score of the float model passes the threshold on "
            "the samples that are measured; give samples that hold what it looks for, or lower --score-threshold"
        )


def assured(name: str, held_out: Measurement, calibrating: Measurement | None = None) -> float:
    """The highest budget in a metric that a model meets: its held-out value, less where samples are few or scattered.

    The error of a softmax or a detector sits in rare samples, which a few dozen can miss. `calibrating` shows those.
    It flatters the model, so it can only lower the result.
    """
    others = {score.criterion: score for score in calibrating.scores(name)} if calibrating else {}
    bounds = []
    for score in held_out.scores(name):
        metric, terms = score.criterion.metric, score.independent_terms
        bounds += [score.value, metric.tolerated(metric.lower_bound(terms))]
        if other := others.get(score.criterion):
            bounds.append(metric.lower_bound(np.concatenate([terms, other.independent_terms])))
    return min(bounds)


def top1_drop(measurement: Measurement) -> tuple[float, float]:
    """The points of top-1 accuracy lost (of agreement, without labels), and the margin for the number of samples."""
    drops = []
    for signature in dict.fromkeys(each.output.signature for each in measurement.outputs):
        outputs = [each for each in measurement.outputs if each.output.signature == signature]
        labelled = [each for each in outputs if each.picks.correct]
        for output in labelled or [each for each in outputs if each.picks.is_classifier] or outputs:
            if (agrees := output.picks.agrees) is not None:
                before, after = output.picks.correct or (np.ones_like(agrees), agrees)
                # Duplicates count once, each group by its mean.
                changes = output.whole._replace(terms=np.column_stack([before & ~after, after & ~before]))
                lost, won = changes.independent_terms.sum(0)
                points = 100 / len(changes.independent_terms)
                drops.append((points * (lost - won), points * _DROP_STANDARD_ERRORS * math.sqrt(lost + won)))
    if not drops:
        raise OptionError("--max-drop needs an output that is one row of class scores; use --min-snr for this model")
    return max(drops, key=sum)

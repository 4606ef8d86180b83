"""What a result has to meet, and whether a measurement on so many samples shows that it does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from quantizer.core.errors import OptionError
from quantizer.core.model import Model
from quantizer.recipe.rules import byte_count, finite_number

if TYPE_CHECKING:
    from quantizer.evaluation.measure import Measurement

#: One-sided 90%. It is looser than SNR's bound since a drop is counted in whole samples: at 97.5%, a single changed
#: prediction would rule out a budget of 1 point on fewer than 300 of them.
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


@dataclass(frozen=True)
class Budget:
    min_snr: float | None = None
    max_drop: float | None = None
    max_size: int | None = None
    metric: Callable[[bytes], float] | None = None
    min_metric: float | None = None

    @classmethod
    def checked(cls, min_snr: Any, max_drop: Any, max_size: Any, metric: Any, min_metric: Any) -> Budget:
        if (metric is None) != (min_metric is None) or not (metric is None or callable(metric)):
            raise OptionError("metric= takes a function of a model's bytes, and goes together with min_metric=")
        budget = cls(
            None if min_snr is None else finite_number(min_snr, "--min-snr"),
            None if max_drop is None else finite_number(max_drop, "--max-drop"),
            None if max_size is None else byte_count(max_size, "--max-size"),
            metric,
            None if min_metric is None else finite_number(min_metric, "min_metric"),
        )
        if not 0 <= (budget.max_drop or 0) <= 100:
            raise OptionError(f"--max-drop is in points of top-1 accuracy, from 0 to 100, not {budget.max_drop:g}")
        return budget

    @property
    def needs_samples(self) -> bool:
        return self.min_snr is not None or self.max_drop is not None

    @property
    def judges_accuracy(self) -> bool:
        return self.needs_samples or self.metric is not None

    @property
    def is_given(self) -> bool:
        return self.judges_accuracy or self.max_size is not None


class Judge:
    """Holds candidate models to a budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._margin = 0.0  # in dB, as last measured

    def __call__(self, evidence: Evidence) -> Verdict:
        verdicts = self._verdicts(evidence)
        first = next(verdicts, Verdict())
        failure = first if first.shortfall else next((each for each in verdicts if each.shortfall), first)
        return Verdict(failure.shortfall, first.spare_db)

    def _verdicts(self, evidence: Evidence) -> Iterator[Verdict]:
        budget, measurement = self._budget, evidence.held_out
        if measurement and budget.min_snr is not None:
            value = measurement.snr_db
            if value >= budget.min_snr:  # otherwise it fails whatever the margin, which takes time to measure
                self._margin = value - assured("snr", measurement, evidence.calibrating())
            spare = value - self._margin - budget.min_snr
            doubt = f" ({value - self._margin:.1f} with the margin for so few samples)" * (self._margin > 0.05)
            yield Verdict(f"{value:.1f} dB{doubt}" * (spare < 0), spare)
        if measurement and budget.max_drop is not None:
            drop, margin = top1_drop(measurement)
            text = f"a top-1 drop of {drop:.1f} points, give or take {margin:.1f}"
            yield Verdict(text * (drop + margin > budget.max_drop))
        if budget.metric and budget.min_metric is not None:
            score = budget.metric(evidence.model.to_bytes())
            if not hasattr(score, "__float__"):
                raise OptionError(f"metric= must return a number, not {type(score).__name__}")
            yield Verdict("" if float(score) >= budget.min_metric else f"a metric of {float(score):g}")


def assured(name: str, held_out: Measurement, calibrating: Measurement | None = None) -> float:
    """The highest budget in a metric that a model meets: its held-out value, less where samples are few or scattered.

    The error of a softmax or a detector sits in rare samples, which a few dozen can miss. `calibrating` shows those.
    It flatters the model, so it can only lower the result.
    """
    bounds = []
    for position, output in enumerate(held_out.outputs):
        metric = output.metrics[name]
        bounds += [metric.value, metric.lower_bound(metric.terms) + metric.tolerance]
        if calibrating:
            others = calibrating.outputs[position].metrics[name].terms
            bounds.append(metric.lower_bound(np.concatenate([metric.terms, others])))
    return min(bounds)


def top1_drop(measurement: Measurement) -> tuple[float, float]:
    """The points of top-1 accuracy lost (of agreement, without labels), and the margin for the number of samples."""
    picks = [output.picks for output in measurement.outputs]
    agreements = [each.agrees for each in [each for each in picks if each.is_classifier] or picks]
    pairs = [each.correct for each in picks if each.correct]
    pairs = pairs or [(np.ones_like(agrees), agrees) for agrees in agreements if agrees is not None]
    if not pairs:
        raise OptionError("--max-drop needs an output that is one row of class scores; use --min-snr for this model")
    drops = []
    for before, after in pairs:
        lost, won, points = int((before & ~after).sum()), int((after & ~before).sum()), 100 / len(after)
        drops.append((points * (lost - won), points * _DROP_STANDARD_ERRORS * math.sqrt(lost + won)))
    return max(drops, key=sum)

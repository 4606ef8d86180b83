"""Whether a measurement on so many samples shows that a model meets a budget."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quantizer.core.errors import DataError, OptionError
from quantizer.core.model import Model
from quantizer.evaluation.measure import Measurement
from quantizer.evaluation.metrics.kl import mean_and_error
from quantizer.evaluation.quality import estimate
from quantizer.search.budget import Budget

#: One-sided 90%. It is looser than a metric's bound since a drop is counted in whole samples: at 97.5%, a single
#: changed prediction would rule out a budget of 1 point on fewer than 300 of them.
_DROP_STANDARD_ERRORS = 1.3


class Reading(NamedTuple):
    """How a model stands against what is asked of it."""

    shortfall: str | None = None  # what it has instead, unless it passes
    spare_db: float | None = None  # about how much more noise it could take, if that can be told
    is_improvable: bool = False  # whether the default should try its cheap moves, even if it passes


def read_budget(
    budget: Budget, measured: Measurement, calibrating: Callable[[], Measurement | None], is_generated: bool
) -> Reading:
    """Return the first shortfall and the least to spare. Each floor is held to a lower bound, not to the value.

    `calibrating` gives the same measurement on samples that calibrated. That takes time, so it is asked for last.
    """
    readings = []
    for name, least in budget.floors.items():
        if not (scores := measured.scores(name)):
            continue
        value, sure = measured.value(name), measured.lower_bound(name)
        if is_generated and name in ("snr", "kl"):
            sure = min(map(estimate, scores))
        elif sure >= least:
            sure = measured.lower_bound(name, calibrating())
        figure, bound = _figure(name, value), _figure(name, sure)
        text = {"snr": f"{figure} dB", "kl": f"a KL divergence of {figure}"}.get(name, f"{name} {figure}")
        if bound != figure:
            text += f" ({bound} with the margin for so few samples)"
        readings.append(Reading(text if sure < least else None, scores[0].criterion.metric.spare_db(sure, least)))
    if budget.max_drop is not None:
        drop, margin = measured_drop(measured)
        if drop + margin > budget.max_drop:
            lost = "a rise in word error rate" if measured.transcripts else "a top-1 drop"
            readings.append(Reading(f"{lost} of {drop:.1f} points, give or take {margin:.1f}"))
        if measured.transcripts:
            readings.append(_expected_word_errors(measured, budget.max_drop))
    spares = (each.spare_db for each in readings if each.spare_db is not None)
    return Reading(next((each.shortfall for each in readings if each.shortfall), None), min(spares, default=None))


def _expected_word_errors(measured: Measurement, most: float) -> Reading:
    """Hold a model to the errors that its probabilities foretell. A few hundred words can all survive by luck.

    A pick changes about as often as probability moves. It then costs the gap between the two tokens' probabilities,
    which comes to half the KL divergence in all. Against the float model's text, every change counts.
    """
    transcripts, predictions = measured.transcripts, measured.predictions
    assert transcripts and predictions
    if transcripts.to_references:
        kl, error = mean_and_error(measured.scores("kl")[0].terms)
        points, db_per_decade = 100 * (kl + _DROP_STANDARD_ERRORS * error) / 2, 10
    else:
        points, db_per_decade = 100 * sum(window.moved for window in predictions.windows) / predictions.count, 20
    spare = db_per_decade * math.log10(most / points) if most and points else None
    return Reading(f"{points:.2g} points of word error rate to expect" if points > most else None, spare)


def own_shortfall(budget: Budget, model: Model) -> str | None:
    """Return what the user's own function makes of the model, if that is too little."""
    if budget.own is None:
        return None
    measure, least = budget.own
    score = measure(model.to_bytes())
    if not hasattr(score, "__float__"):
        raise OptionError(f"metric= must return a number, not {type(score).__name__}")
    return None if float(score) >= least else f"a metric of {float(score):g}"


def _figure(name: str, value: float) -> str:
    return {"snr": f"{value:.1f}", "kl": f"{10 ** (-value / 10):.3g}"}.get(name, f"{value:.3f}")


def refuse_empty(budget: Budget, exact: Measurement) -> None:
    """Raise an error for a budget that any model would meet. `exact` is the float model measured against itself."""
    if budget.max_drop is not None and not exact.transcripts:
        measured_drop(exact)
        if doubt := next((each.picks.doubt for each in exact.outputs if each.picks.doubt), ""):
            raise DataError(f"--max-drop would prove nothing, since {doubt}")
    if budget.task and not any(score.terms.any() for score in exact.scores(budget.task)):
        raise DataError(
            f"--metric {budget.task} would prove nothing, since no score of the float model passes the threshold on "
            "the samples that are measured; give samples that hold what it looks for, or lower --score-threshold"
        )


def measured_drop(measurement: Measurement) -> tuple[float, float]:
    """Return the points of top-1 accuracy lost or of word error rate added, and their margin for chance.

    Without labels or references, they count what differs from the float model's answers.
    """
    if measurement.transcripts:
        added, error = measurement.transcripts.drop
        return 100 * added, 100 * _DROP_STANDARD_ERRORS * error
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

"""What a result has to meet, and whether a measurement on so many samples shows that it does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from quantizer.core.errors import OptionError
from quantizer.numerics import Array
from quantizer.numerics.snr import snr_db
from quantizer.recipe.rules import byte_count, finite_number

if TYPE_CHECKING:
    from quantizer.evaluation.measure import Measurement

#: Fresh samples may measure this much below `--min-snr`.
TOLERANCE_DB = 1.0
_SMALLEST_ROOT = 0.3  # caps the margin at about 16 dB
_STANDARD_ERRORS = 2.0
_DROP_STANDARD_ERRORS = 1.3


@dataclass(frozen=True)
class Budget:
    min_snr: float | None = None
    max_drop: float | None = None
    max_size: int | None = None
    metric: Callable[[bytes], float] | None = None
    min_metric: float | None = None

    @classmethod
    def checked(cls, min_snr: Any, max_drop: Any, max_size: Any, metric: Any, min_metric: Any) -> "Budget":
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


def assured_snr(held_out: "Measurement", calibrating: "Measurement | None" = None) -> float:
    """The highest `--min-snr` that a model meets: its held-out SNR, less where the samples are few or scattered.

    The error of a softmax or a detector sits in rare samples, which a few dozen can miss. `calibrating`, the same
    measurement on samples that calibrated, shows those. It flatters the model, so it can only lower the result.
    """
    bounds = [held_out.snr_db]
    for position, output in enumerate(held_out.outputs):
        bounds.append(_lower_bound(output.signal, output.noise) + TOLERANCE_DB)
        if calibrating:
            other = calibrating.outputs[position]
            signal, noise = np.append(output.signal, other.signal), np.append(output.noise, other.noise)
            bounds.append(_lower_bound(signal, noise))
    return min(bounds)


def _lower_bound(signal: Array, noise: Array) -> float:
    """The SNR of these energies, with the noise at the top of its confidence interval."""
    count, total, total_noise = len(signal), float(signal.sum()), float(noise.sum())
    if not (0 < total < math.inf and 0 < total_noise < math.inf):
        return snr_db(total, total_noise)
    # Taken as independent: where one sample holds most of both, their ratio says nothing of the next such sample.
    scatter = math.hypot(*(np.linalg.norm(share - 1 / count) for share in (noise / total_noise, signal / total)))
    # A handful of samples cannot show their own scatter.
    relative_error = math.hypot(scatter * math.sqrt(1 + 8 / count), 1 / count)
    # The noise is taken as chi-squared (in Wilson and Hilferty's form), since one rare sample is often a lucky one.
    root = 1 - relative_error**2 / 9 - _STANDARD_ERRORS * relative_error / 3
    return snr_db(total, total_noise / max(root, _SMALLEST_ROOT) ** 3)


def top1_drop(measurement: "Measurement") -> tuple[float, float]:
    """The points of top-1 accuracy lost (of agreement, without labels), and the margin for the number of samples."""
    labelled = [(o.float_correct, o.correct) for o in measurement.outputs if o.correct is not None]
    rows = [o for o in measurement.outputs if o.is_classifier] or measurement.outputs
    pairs = labelled or [(np.ones_like(o.agrees), o.agrees) for o in rows if o.agrees is not None]
    if not pairs:
        raise OptionError("--max-drop needs an output that is one row of class scores; use --min-snr for this model")
    drops = []
    for before, after in pairs:
        assert before is not None
        lost, won = int((before & ~after).sum()), int((after & ~before).sum())
        drops.append(
            (100 * (lost - won) / len(after), 100 * _DROP_STANDARD_ERRORS * math.sqrt(lost + won) / len(after))
        )
    return max(drops, key=sum)

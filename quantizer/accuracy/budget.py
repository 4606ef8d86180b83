"""What a result has to meet, and whether a measurement on so many samples shows that it does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from quantizer.errors import OptionError
from quantizer.recipe.rules import byte_count, finite_number

if TYPE_CHECKING:
    from quantizer.accuracy.measure import Measurement, OutputMeasurement

#: Fresh samples may measure this much below `--min-snr`.
TOLERANCE_DB = 1.0
_RESAMPLES = 400
_SNR_DEVIATIONS = 2.5
_DROP_DEVIATIONS = 1.3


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


def assured_snr(measurement: "Measurement") -> float:
    """The highest `--min-snr` that the measurement meets: less than its SNR where the samples are few or scattered."""
    return min(output.snr_db - max(_snr_margin(output) - TOLERANCE_DB, 0) for output in measurement.outputs)


def _snr_margin(output: "OutputMeasurement") -> float:
    count = len(output.signal)
    if not output.noise.any() or not output.signal.any() or output.broken:
        return 0.0
    picks = np.random.default_rng(0).integers(0, count, (_RESAMPLES, min(count, 4096)))
    signal, noise = (np.maximum(x[picks].sum(1), 1e-3 * x.sum()) for x in (output.signal, output.noise))
    deviation = float(np.std(10 * np.log10(signal / noise)))
    # A handful of samples cannot show their own scatter.
    return _SNR_DEVIATIONS * math.hypot(deviation * math.sqrt(1 + 8 / count), 2 / count)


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
        drops.append((100 * (lost - won) / len(after), 100 * _DROP_DEVIATIONS * math.sqrt(lost + won) / len(after)))
    return max(drops, key=sum)

"""What a result has to meet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quantizer.core.errors import OptionError
from quantizer.evaluation.options import least_share
from quantizer.recipe.rules import byte_count, finite_number


@dataclass(frozen=True)
class Budget:
    #: The least value of each metric that has one, by name.
    floors: dict[str, float]
    max_drop: float | None = None
    max_size: int | None = None
    #: The user's own measure of a model's bytes, and its least value.
    own: tuple[Callable[[bytes], float], float] | None = None

    @classmethod
    def checked(cls, min_snr: Any, max_drop: Any, max_size: Any, metric: Any, min_metric: Any) -> "Budget":
        """`metric` is a function, or a name that has been checked."""
        floors = {} if min_snr is None else {"snr": finite_number(min_snr, "--min-snr")}
        if (metric is None and min_metric is not None) or (callable(metric) and min_metric is None):
            raise OptionError("--min-metric and --metric go together: a metric's name or, in Python, a function")
        if isinstance(metric, str) and min_metric is not None:
            floors[metric] = least_share(min_metric)
        max_drop = None if max_drop is None else finite_number(max_drop, "--max-drop")
        if not 0 <= (max_drop or 0) <= 100:
            raise OptionError(f"--max-drop is in points of top-1 accuracy, from 0 to 100, not {max_drop:g}")
        own = (metric, finite_number(min_metric, "min_metric")) if callable(metric) else None
        return cls(floors, max_drop, None if max_size is None else byte_count(max_size, "--max-size"), own)

    @property
    def min_snr(self) -> float | None:
        return self.floors.get("snr")

    @property
    def task(self) -> str | None:
        """The metric that `--min-metric` is for."""
        return next((name for name in self.floors if name != "snr"), None)

    @property
    def needs_samples(self) -> bool:
        return bool(self.floors) or self.max_drop is not None

    @property
    def judges_accuracy(self) -> bool:
        return self.needs_samples or self.own is not None

    @property
    def is_given(self) -> bool:
        return self.judges_accuracy or self.max_size is not None

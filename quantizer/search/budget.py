"""What the user says that a result has to meet."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from quantizer.core.errors import OptionError
from quantizer.core.target import Target
from quantizer.evaluation.options import least_share
from quantizer.numerics.snr import decibels
from quantizer.recipe.rules import byte_count, finite_number


@dataclass(frozen=True)
class Budget:
    #: The least value of each metric that has one, by name.
    floors: dict[str, float]
    max_drop: float | None = None
    max_size: int | None = None
    #: The user's own measure of a model's bytes, and its least value.
    own: tuple[Callable[[bytes], float], float] | None = None
    max_latency: float | None = None
    max_arena: int | None = None
    max_kl: float | None = None  # in nats. It is among the floors too, in decibels
    time_limit: float | None = None  # in seconds

    @classmethod
    def checked(
        cls,
        min_snr: Any,
        max_drop: Any,
        max_size: Any,
        metric: Any,
        min_metric: Any,
        max_latency: Any = None,
        max_arena: Any = None,
        max_kl: Any = None,
        time_limit: Any = None,
    ) -> "Budget":
        """`metric` is a function, or a name that has been checked."""
        floors = {} if min_snr is None else {"snr": finite_number(min_snr, "--min-snr")}
        if (metric is None and min_metric is not None) or (callable(metric) and min_metric is None):
            raise OptionError("--min-metric and --metric go together: a metric's name or, in Python, a function")
        if isinstance(metric, str) and min_metric is not None:
            floors[metric] = least_share(min_metric)
        if max_kl is not None:
            if (max_kl := finite_number(max_kl, "--max-kl")) <= 0:
                raise OptionError(f"--max-kl is in nats a token, above 0, such as 0.1, not {max_kl:g}")
            floors["kl"] = decibels(max_kl)
        max_drop = None if max_drop is None else finite_number(max_drop, "--max-drop")
        if not 0 <= (max_drop or 0) <= 100:
            raise OptionError(
                f"--max-drop is in points of top-1 accuracy or of word error rate, from 0 to 100, not {max_drop:g}"
            )
        own = (metric, finite_number(min_metric, "min_metric")) if callable(metric) else None
        max_latency = None if max_latency is None else finite_number(max_latency, "--max-latency")
        if max_latency is not None and max_latency <= 0:
            raise OptionError(f"--max-latency is a ratio to the float model's time, such as 1.1, not {max_latency:g}")
        if time_limit is not None and (time_limit := finite_number(time_limit, "--time-limit")) <= 0:
            raise OptionError(f"--time-limit is in seconds, above 0, not {time_limit:g}")
        size = None if max_size is None else byte_count(max_size, "--max-size")
        return cls(
            floors,
            max_drop,
            size,
            own,
            max_latency,
            None if max_arena is None else byte_count(max_arena, "--max-arena"),
            max_kl,
            time_limit,
        )

    @property
    def min_snr(self) -> float | None:
        return self.floors.get("snr")

    @property
    def task(self) -> str | None:
        """The metric that `--min-metric` is for."""
        return next((name for name in self.floors if name not in ("snr", "kl")), None)

    @property
    def metrics(self) -> set[str]:
        """The names of those that the user has set a bar for."""
        return {*self.floors, *(() if self.max_drop is None else ("top1", "wer"))}

    @property
    def needs_samples(self) -> bool:
        return bool(self.floors) or self.max_drop is not None

    @property
    def judges_accuracy(self) -> bool:
        return self.needs_samples or self.own is not None

    @property
    def is_given(self) -> bool:
        return self.trades_accuracy or self.max_latency is not None or self.max_arena is not None

    @property
    def trades_accuracy(self) -> bool:
        """Whether it says how far accuracy may be given up for size. A limit on time or memory alone does not."""
        return self.judges_accuracy or self.max_size is not None

    def with_margin(self, margin_db: float) -> "Budget":
        """Return the budget that allows so many decibels less error."""
        share = 10 ** (-margin_db / 20)
        floors = {key: x + margin_db if key in ("snr", "kl") else 1 - (1 - x) * share for key, x in self.floors.items()}
        return replace(self, floors=floors, max_drop=self.max_drop and self.max_drop * share)

    def check_text(self, has_text: bool, writes_text: bool = False) -> None:
        """Raise OptionError unless the budget suits samples that are run along a text, or not, and that get one."""
        if self.max_kl is not None and not has_text:
            raise OptionError(
                "--max-kl is for a model that predicts the next token, and needs text, a flat array of token ids "
                "or --synthetic"
            )
        if self.max_drop is not None and has_text and not writes_text:
            raise OptionError(
                "--max-drop is for classifiers, and for encoder-decoders with --data; "
                "here, use --max-kl or --metric top1 with --min-metric"
            )

    def check(self, target: Target) -> None:
        if self.max_latency is not None and not target.is_timed_here:
            raise OptionError(
                "--max-latency times the model on this machine's CPU, which says nothing of that --target"
            )
        if self.max_arena is not None and target.folds_constants:
            raise OptionError("--max-arena is for --target micro and ethos-u, which run in a fixed arena")

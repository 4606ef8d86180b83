"""What the user says about judging a model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantizer.core.errors import OptionError
from quantizer.core.model import EntryPoint
from quantizer.recipe.rules import finite_number, shown, suggestion


@dataclass(frozen=True)
class Judging:
    output_names: tuple[str, ...] = ()  # all if it names none
    metric: str | None = None
    threshold: float = 0.5

    @classmethod
    def checked(cls, output_name: Any, metric: Any = None, score_threshold: Any = None) -> "Judging":
        names = (output_name,) if isinstance(output_name, str) else tuple(output_name or ())
        threshold = cls.threshold if score_threshold is None else finite_number(score_threshold, "--score-threshold")
        if not 0 < threshold < 1:
            raise OptionError(f"--score-threshold is a probability between 0 and 1, such as 0.5, not {threshold:g}")
        return cls(names, None if metric is None else _metric_name(metric), threshold)

    def select(self, entries: Sequence[EntryPoint]) -> list[tuple[str | None, str]]:
        """The signature and port name of each output to judge, in the model's order."""
        ports = [(entry.signature, port) for entry in entries for port in entry.outputs]
        for name in self.output_names:
            if not any(name in (port.name, port.label) for _, port in ports):
                raise OptionError(f"no output is named {name!r}; there are: {', '.join(p.name for _, p in ports)}")
        wanted = set(self.output_names)
        return [(signature, port.name) for signature, port in ports if not wanted or wanted & {port.name, port.label}]


def least_share(value: Any) -> float:
    least = finite_number(value, "--min-metric")
    if not 0 <= least <= 1:
        raise OptionError(f"--min-metric runs from 0 to 1, such as 0.95, not {least:g}")
    return least


def _metric_name(value: Any) -> str:
    from quantizer.evaluation.metrics.registry import TASK_METRICS

    word = value.strip().lower().replace("-", "").replace("_", "") if isinstance(value, str) else ""
    if word == "kl":
        raise OptionError("--metric cannot be kl: a language model always gets it, and its budget is --max-kl")
    if word not in TASK_METRICS:
        raise OptionError(f"--metric cannot be {shown(value)}; {suggestion(word, TASK_METRICS)}")
    return word

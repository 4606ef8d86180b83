"""Judging a model by the scores behind its decisions, in place of the decisions themselves.

Generated samples show no class and no object, so the best few scores are near ties. The least error reorders them,
and an argmax or a list of detections would then measure as ruined when it is not.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from quantizer.core.layers import Layer
from quantizer.core.model import EntryPoint, Model
from quantizer.core.runner import Runner, Tap
from quantizer.numerics import Array
from quantizer.runtimes.engines import Executor, Runtime

_DECIDES = re.compile(r"arg_?m|top_?k|non_?max|.*detection_?postprocess|greater|less|round|nonzero", re.IGNORECASE)
_READS_NO_VALUES = re.compile(r"shape$|size$|rank$", re.IGNORECASE)


def scores_and_outputs(layers: Sequence[Layer], entry: EntryPoint) -> tuple[list[str], list[str]]:
    """The labels of the tensors that final decisions are made from, and the names of the outputs that hold none."""
    before_weights: set[str] = set()
    for layer in reversed(layers):
        if layer.operand or not before_weights.isdisjoint(layer.outputs):
            before_weights.update(layer.inputs)
    weighed, decided, scores = set[str](), set[str](), dict[str, None]()
    for layer in layers:
        read = [label for label in layer.inputs if label in weighed and not _READS_NO_VALUES.match(layer.operator)]
        is_final = bool(read and _DECIDES.match(layer.operator)) and before_weights.isdisjoint(layer.outputs)
        if is_final or not decided.isdisjoint(layer.inputs):
            decided.update(layer.outputs)
            scores |= dict.fromkeys(read)
        elif layer.weights or read:
            weighed.update(layer.outputs)
    outputs = [port.name for port in entry.outputs if port.label not in decided]
    return (list(scores) if len(outputs) < len(entry.outputs) else []), outputs


@dataclass(frozen=True)
class ScoresRuntime(Runtime):
    """Its runners give the tensors `scores` beside the outputs."""

    scores: Collection[str] = ()

    def load(self, model: Model) -> Executor:
        executor = super().load(model)
        return Executor(lambda signature: _ScoresRunner(executor[signature], self.scores), model)


class _ScoresRunner:
    def __init__(self, runner: Runner, scores: Collection[str]) -> None:
        self._runner, self._scores = runner, frozenset(scores)

    def run(
        self, feeds: Mapping[str, Array], taps: Collection[str] = (), on_tap: Tap | None = None
    ) -> dict[str, Array]:
        found: dict[str, Array] = {}

        def keep(label: str, value: Array) -> None:
            if label in self._scores:
                found[label] = value.copy()
            if on_tap and label in taps:
                on_tap(label, value)

        return self._runner.run(feeds, self._scores.union(taps), keep) | found

    def compute(self, label: str, given: Mapping[str, Array]) -> Array | None:
        return self._runner.compute(label, given)

    def resume(self, known: Mapping[str, Array], label: str, value: Array) -> None:
        """A resumed run gives only outputs, so layers are ranked by their own noise."""

    def reset(self) -> None:
        self._runner.reset()

    def close(self) -> None:
        self._runner.close()

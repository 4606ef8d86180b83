"""Running an ONNX model, or any part of one, on ONNX Runtime."""

import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.core.runner import Tap
from quantizer.formats.onnx.excerpt import find_excerpt
from quantizer.formats.onnx.graph import ADDED, Graph, ModelGraph, Node, Value
from quantizer.formats.onnx.operators import WEIGHTS
from quantizer.numerics import Array
from quantizer.runtimes.onnxruntime.noise import with_fixed_noise
from quantizer.runtimes.onnxruntime.session import OnnxSession, runtime
from quantizer.runtimes.onnxruntime.taps import tapped, turns

_MOST_TIMED_RUNS = 20  # in one turn
_KEPT_SESSIONS = 2  # of the whole model, each with its own taps


class OnnxRunner:
    def __init__(self, model: ModelGraph, name: str, threads: int | None) -> None:
        runtime()
        self._model, self._name, self._threads = with_fixed_noise(model), name, threads
        self._whole: dict[frozenset[str], tuple[OnnxSession, dict[str, list[str]]]] = {}
        self._stacks = True
        self._pieces: dict[object, OnnxSession] = {}
        self._stages: dict[Graph, list[list[Value]]] = {}

    def run(
        self, feeds: Mapping[str, Array], taps: Collection[str] = (), on_tap: Tap | None = None
    ) -> dict[str, Array]:
        main = self._model.main
        given = {value.name: _fed(feeds[value.port]) for value in main.inputs if value.port in feeds}
        session, exposed = self._session(frozenset(taps if on_tap else ()))
        names = list(dict.fromkeys([*(value.name for value in main.outputs), *chain(*exposed.values())]))
        try:
            results = dict(zip(names, session.run(names, given), strict=True))
        except ModelError:
            if not self._stacks or all(len(each) == 1 for each in exposed.values()):
                raise
            self._stacks, self._whole = False, {}  # a loop's tensors may change their sizes
            return self.run(feeds, taps, on_tap)
        for label, outputs in exposed.items():
            for value in turns([results[name] for name in outputs]):
                if on_tap and isinstance(value, np.ndarray):
                    on_tap(label, value)
        return {value.port: _flattened(results[value.name]) for value in main.outputs}

    def latency(self, feeds: Mapping[str, Array], duration: float) -> float:
        return _median_seconds(lambda: self.run(feeds), duration)

    def piece_latency(self, label: str, given: Mapping[str, Array], duration: float) -> float | None:
        if self.compute(label, given) is None:
            return None
        seconds = _median_seconds(lambda: self.compute(label, given), duration)
        self._pieces.clear()  # each holds a copy of its weights
        return seconds

    def _session(self, taps: frozenset[str]) -> tuple[OnnxSession, dict[str, list[str]]]:
        if taps not in self._whole:
            if len(self._whole) >= _KEPT_SESSIONS:
                del self._whole[next(key for key in self._whole if key)]
            stored, exposed = tapped(self._model, taps, self._stacks)
            self._whole[taps] = OnnxSession(stored, self._name, self._threads), exposed
        return self._whole[taps]

    def compute(self, label: str, given: Mapping[str, Array]) -> Array | None:
        values = self._model.values
        if label not in values:
            return None
        state = {_before_qdq(values[key]): array for key, array in given.items() if key in values}
        result = (self._evaluate([values[label]], state) or [None])[0]
        return result if isinstance(result, np.ndarray) else None

    def resume(
        self, known: Mapping[str, Array], label: str, value: Array, taps: Collection[str] = ()
    ) -> dict[str, Array] | None:
        values, main = self._model.values, self._model.main
        if label not in values:
            return None
        state = {values[key]: array for key, array in known.items() if key in values}
        graph, replaced = values[label].graph, {values[label]: value}
        tapped = [values[each] for each in taps if each in values and values[each].graph is main]
        while (results := self._resume_in(graph, state, replaced, tapped)) is not None and (owner := graph.owner):
            if owner.operator != "If" or len(owner.outputs) != len(results):  # a loop would have to go on from there
                return None
            graph, replaced = owner.graph, dict(zip(owner.outputs, results, strict=True))
        names = [*(each.port for each in main.outputs), *(each.label for each in tapped)]
        return None if results is None else dict(zip(names, results, strict=True))

    def _resume_in(
        self, graph: Graph, known: Mapping[Value, Array], replaced: Mapping[Value, Array], tapped: Sequence[Value]
    ) -> list[Array] | None:
        """Return a graph's outputs, and after the main graph's its taps, had some of its tensors other values."""
        if graph.owner and graph.owner.operator != "If":
            return None
        changed = set(replaced)
        for node in graph.nodes:
            if not changed.isdisjoint(node.reads):
                changed.update(node.outputs)
        state = {each: array for each, array in known.items() if each not in changed} | dict(replaced)
        if graph not in self._stages:
            self._stages[graph] = _stages(graph)
        for exports in self._stages[graph]:
            wanted = [each for each in exports if each in changed and each not in replaced]
            results = self._evaluate(wanted, state) if wanted else []
            if results is None:
                return None
            # A sequence cannot be fed, so the stage that reads it computes it again.
            state.update((each, x) for each, x in zip(wanted, results, strict=True) if isinstance(x, np.ndarray))
        ends = [*graph.outputs, *(() if graph.owner else tapped)]
        missing = [each for each in dict.fromkeys(ends) if each not in state]
        results = self._evaluate(missing, state) if missing else []
        if results is None:
            return None
        state.update(zip(missing, map(_flattened, results), strict=True))
        return [state[each] for each in ends]

    def _evaluate(self, wanted: Sequence[Value], state: Mapping[Value, Array]) -> list[Any] | None:
        """Run just the nodes between what is known and what is wanted."""
        if all(value in state for value in wanted):
            return [state[value] for value in wanted]
        if (excerpt := find_excerpt(state, wanted)) is None:
            return None
        feeds = {value: _fed(state[value]) for value in excerpt.fed}
        key = (tuple(wanted), tuple(feeds), tuple(array.dtype for array in feeds.values()))
        if key not in self._pieces:
            self._pieces[key] = OnnxSession(excerpt.stored(self._model, feeds), self._name, 1, is_piece=True)
        return self._pieces[key].run([value.name for value in wanted], {x.name: array for x, array in feeds.items()})

    def reset(self) -> None:
        """An ONNX model keeps no state between runs."""

    def close(self) -> None:
        self._whole.clear()
        self._pieces.clear()


def _stages(graph: Graph) -> list[list[Value]]:
    """Return a graph cut around each layer with weights, as what each part hands on.

    Resuming from any layer runs the same parts, so their sessions together hold each weight once.
    """
    stage_of: dict[Node | None, int] = {}
    stage = 0
    for node in graph.nodes:
        is_heavy = bool(node.graphs) or (node.operator in WEIGHTS and node.operator != "Gather")
        stage_of[node] = stage + is_heavy
        stage += 2 * is_heavy
    crossing = {x for node in graph.nodes for x in node.reads if stage_of.get(x.producer) != stage_of[node]}
    exports: list[list[Value]] = [[] for _ in range(stage + 1)]
    for node in graph.nodes:
        exports[stage_of[node]] += [value for value in node.outputs if value.is_output or value in crossing]
    return exports


def _median_seconds(run: Callable[[], object], duration: float) -> float:
    """The first run, which loads the model or refills the caches, is left out."""
    seconds: list[float] = []
    while len(seconds) <= _MOST_TIMED_RUNS and sum(seconds[1:]) < duration:
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def _before_qdq(value: Value) -> Value:
    """Real values given for a quantized tensor go in ahead of its QuantizeLinear, so that they are rounded too."""
    if value.producer and value.comes_from("DequantizeLinear"):
        quantize = value.producer.reads[0].producer
        if quantize and quantize.operator == "QuantizeLinear" and quantize.reads[0].name.startswith(ADDED):
            return quantize.reads[0]
    return value


def _fed(array: Array) -> Array:
    return array.astype(str).astype(object) if array.dtype.kind in "SU" else np.asarray(array, order="C")


def _flattened(result: Any) -> Array:
    """A sequence or a map as one vector, so that it can be measured and saved."""
    if isinstance(result, np.ndarray):
        return result
    if isinstance(result, dict):
        return np.array(list(result.values()))
    parts = [_flattened(part).reshape(-1) for part in result or ()]
    return np.concatenate(parts) if parts else np.zeros(0, np.float32)

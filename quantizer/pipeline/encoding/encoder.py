"""Encoding many weights: without data on threads, and with data from their layers' input statistics."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from quantizer.core.layers import Weight
from quantizer.core.progress import Progress
from quantizer.numerics import scaling
from quantizer.numerics.encoded import Encoded
from quantizer.pipeline.encoding import streaming
from quantizer.pipeline.encoding.store import Store
from quantizer.pipeline.encoding.streaming import Emit, Form
from tflite_schema.pages import DeferredRelease, release

if TYPE_CHECKING:
    from quantizer.core.statistics import InputStatistics
    from quantizer.pipeline.encoding.calibrated import SharedInput

Task = tuple[Weight, Form]
#: Gives the statistics of each of these weights' inputs.
Statistics = Callable[[Sequence[Weight]], Iterator["InputStatistics"]]
#: Smaller weights take more time in Python than in NumPy, so threads would only wait for each other.
_THREADED_ELEMENTS = 1 << 16
_NOT_YET = np.zeros(0, np.uint8)  # an Encoded's data, until the store has all of it


class WeightEncoder:
    """Encodes each weight in each form once. A result depends on nothing but its own task."""

    def __init__(self, threads: int, statistics: Statistics | None, progress: Progress) -> None:
        self._threads = threads
        self._statistics = statistics
        self._progress = progress
        self.encoded: dict[Task, Encoded] = {}
        self.refused: dict[Task, str] = {}

    def encode(self, tasks: Iterable[Task]) -> None:
        fresh = [task for task in dict.fromkeys(tasks) if task not in self.encoded and task not in self.refused]
        store = Store([form.length(weight) for weight, form in fresh], spill=bool(self.encoded))
        indices = {task: index for index, task in enumerate(fresh)}
        outcomes: dict[Task, Encoded | str] = {}
        done, total = 0, sum(weight.size for weight, _ in fresh)
        for task, outcome in self._outcomes(fresh, lambda task: store.writer(indices[task])):
            outcomes[task] = outcome
            done += task[0].size
            self._progress("Encoding weights", done, total)
        for task, data in zip(fresh, store.finish(), strict=True):
            if isinstance(outcome := outcomes[task], str):
                self.refused[task] = outcome
            else:
                self.encoded[task] = replace(outcome, data=data)

    def _outcomes(self, tasks: list[Task], writer: Callable[[Task], Emit]) -> Iterator[tuple[Task, Encoded | str]]:
        deferred = DeferredRelease()

        def attempt(task: Task, shared: SharedInput | None = None) -> tuple[Task, Encoded | str]:
            (weight, form), emit = task, writer(task)
            values = weight.load().reshape(weight.shape)
            try:
                if shared is None:
                    basis = streaming.basis_without_data(values, weight, form)
                    scales = streaming.encode(values, weight, form, basis, emit)
                    return task, streaming.described(weight, form, _NOT_YET, scales, form.method, basis)
                encoded = shared.encode(weight, form)
                emit(encoded.data)
                return task, replace(encoded, data=_NOT_YET)
            except scaling.Unencodable as refusal:
                return task, str(refusal)
            finally:
                (release if weight.size >= _THREADED_ELEMENTS else deferred.add)(values)

        forms: dict[Weight, list[Form]] = {}
        small: list[Task] = []
        large: list[Task] = []
        for weight, form in tasks:
            if form.method == "calibrated":
                forms.setdefault(weight, []).append(form)
            else:
                (large if weight.size >= _THREADED_ELEMENTS else small).append((weight, form))
        yield from map(attempt, small)
        pool = ThreadPoolExecutor(self._threads)
        try:
            yield from pool.map(attempt, sorted(large, key=lambda task: -task[0].size))
        finally:
            pool.shutdown(cancel_futures=True)
        if forms and self._statistics:
            from quantizer.pipeline.encoding import calibrated  # a run without samples has no use for it

            for statistics in self._statistics(list(forms)):
                shared = calibrated.SharedInput(statistics)
                yield from (attempt((w, form), shared) for w in statistics.corrects_bias for form in forms.pop(w, ()))
                del shared, statistics  # the Hessian and its factors must not wait beside the next

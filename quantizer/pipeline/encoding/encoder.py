"""Encoding many weights: without data on threads, and with data from their layers' input statistics."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from quantizer.core.layers import Weight
from quantizer.core.progress import Progress
from quantizer.core.statistics import Need
from quantizer.numerics import scaling
from quantizer.numerics.encoded import Encoded
from quantizer.pipeline.encoding import store, streaming
from quantizer.pipeline.encoding.streaming import Emit, Form
from tflite_schema.pages import DeferredRelease, release

if TYPE_CHECKING:
    from quantizer.core.statistics import InputStatistics
    from quantizer.pipeline.encoding.calibrated import SharedInput

T = TypeVar("T")
Task = tuple[Weight, Form]
#: Gives the statistics of each of these weights' inputs.
Statistics = Callable[[Mapping[Weight, Need]], Iterator["InputStatistics"]]
#: Smaller weights take more time in Python than in NumPy, so threads would only wait for each other.
_THREADED_ELEMENTS = 1 << 16
_NOT_YET = np.zeros(0, np.uint8)  # an Encoded's data, until the store has all of it


class WeightEncoder:
    """Encodes each weight in each form once. A result depends on nothing but its own task."""

    def __init__(self, threads: int, progress: Progress) -> None:
        self._threads = threads
        self._progress = progress
        self.encoded: dict[Task, Encoded] = {}
        self.refused: dict[Task, str] = {}

    def encode(self, tasks: Iterable[Task], statistics: Statistics) -> None:
        fresh = [task for task in dict.fromkeys(tasks) if task not in self.encoded and task not in self.refused]
        outcomes: dict[Task, Encoded | str] = {}
        done, total = 0, sum(weight.size for weight, _ in fresh)

        def collect(found: Iterable[tuple[Task, Encoded | str]]) -> None:
            nonlocal done
            for task, outcome in found:
                outcomes[task] = outcome
                done += task[0].size
                self._progress("Encoding weights", done, total)

        if sum(form.length(weight) for weight, form in fresh) > store.MEMORY_BYTES:
            collect(filter(None, self._side_by_side(self._without_storing, filter(_may_wait, fresh))))
        indices = {task: index for index, task in enumerate(task for task in fresh if task not in outcomes)}
        stored = store.Store([form.length(weight) for weight, form in indices], spill=bool(self.encoded))
        collect(self._outcomes(list(indices), lambda task: stored.writer(indices[task]), statistics))
        data = stored.finish()
        for task, outcome in outcomes.items():
            if isinstance(outcome, str):
                self.refused[task] = outcome
            else:
                self.encoded[task] = replace(outcome, data=data[indices[task]]) if task in indices else outcome

    def _side_by_side(self, function: Callable[[Task], T], tasks: Iterable[Task]) -> Iterator[T]:
        pool = ThreadPoolExecutor(self._threads)
        try:
            yield from pool.map(function, sorted(tasks, key=lambda task: -task[0].size))
        finally:
            pool.shutdown(cancel_futures=True)

    def _without_storing(self, task: Task) -> tuple[Task, Encoded | str] | None:
        """Reading float32 from the file twice is quicker than writing its codes twice. None for any other weight."""
        weight, form = task
        values = weight.load().reshape(weight.shape)
        if values.flags.writeable or not values.flags.c_contiguous or values.dtype != np.float32:
            return None
        try:
            return task, streaming.with_codes_to_come(values, weight, form, self._threads)
        except scaling.Unencodable as refusal:
            return task, str(refusal)
        finally:
            release(values)

    def _outcomes(
        self, tasks: list[Task], writer: Callable[[Task], Emit], gather: Statistics
    ) -> Iterator[tuple[Task, Encoded | str]]:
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
                emit(encoded.data[:])
                return task, replace(encoded, data=_NOT_YET)
            except scaling.Unencodable as refusal:
                return task, str(refusal)
            finally:
                (release if weight.size >= _THREADED_ELEMENTS else deferred.add)(values)

        forms: dict[Weight, list[Form]] = {}
        small: list[Task] = []
        large: list[Task] = []
        for weight, form in tasks:
            if form.needs:
                forms.setdefault(weight, []).append(form)
            else:
                (large if weight.size >= _THREADED_ELEMENTS else small).append((weight, form))
        yield from map(attempt, small)
        yield from self._side_by_side(attempt, large)
        if forms:
            from quantizer.pipeline.encoding import calibrated  # a run without samples has no use for it

            needs: dict[Weight, Need] = {
                w: "covariance" if any(x.needs == "covariance" for x in own) else "variance" for w, own in forms.items()
            }
            for statistics in gather(needs):
                shared = calibrated.SharedInput(statistics)
                yield from (attempt((w, form), shared) for w in statistics.corrects_bias for form in forms.pop(w, ()))
                del shared, statistics  # the Hessian and its factors must not wait beside the next


def _may_wait(task: Task) -> bool:
    """Whether its codes can be left until they are read."""
    weight, form = task
    return (
        weight.size >= _THREADED_ELEMENTS
        and not (form.group or form.needs)
        and streaming.takes_two_passes(weight, form)
    )

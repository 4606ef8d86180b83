"""Encoding many weights: without data on threads, and with data from their layers' input statistics."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from quantizer.core.layers import Weight
from quantizer.core.progress import Progress
from quantizer.numerics import Array, headroom, scaling
from quantizer.numerics.encoded import Encoded, Method
from quantizer.numerics.gptq import Cholesky, bias_shift, factorize, gptq
from quantizer.numerics.hessian import Hessian
from quantizer.numerics.refit import refit
from quantizer.numerics.smoothing import input_factors
from quantizer.pipeline.encoding import streaming
from quantizer.pipeline.encoding.store import Store
from quantizer.pipeline.encoding.streaming import Emit, Form
from tflite_schema.pages import DeferredRelease, release

Task = tuple[Weight, Form]
#: Gives each weight its Hessian, or None if the samples did not reach it, and whether its layer's bias can be shifted.
Statistics = Callable[[Sequence[Weight]], Iterator[tuple[Weight, Hessian | None, bool]]]
#: Smaller weights take more time in Python than in NumPy, so threads would only wait for each other.
_THREADED_ELEMENTS = 1 << 16
#: With fewer rows of samples, the Hessian is more noise than signal.
_FEWEST_ROWS = 8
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

        def attempt(task: Task, *statistics: Any) -> tuple[Task, Encoded | str]:
            (weight, form), emit = task, writer(task)
            values = weight.load().reshape(weight.shape)
            try:
                if not statistics:
                    scales = streaming.encode(values, weight, form, emit)
                    return task, _encoded(weight, form, _NOT_YET, scales, form.method)
                encoded = _with_data(values, weight, form, *statistics)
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
            for weight, hessian, corrects_bias in self._statistics(list(forms)):
                usable = hessian if hessian and hessian.rows >= _FEWEST_ROWS else None
                cholesky = factorize(usable, corrects_bias) if usable else None
                # An input too wide for a covariance still has a mean, which corrects the bias.
                usable = usable if usable and (cholesky or usable.covariance.ndim == 2) else None
                yield from (attempt((weight, form), usable, cholesky, corrects_bias) for form in forms[weight])


def _encoded(weight: Weight, form: Form, data: Array, scales: Array | None, method: Method) -> Encoded:
    if scales is not None and form.granularity == "block":
        scaling.check_block_scales(scales)
    rounding = None if scales is None else method
    return Encoded(
        weight.shape, weight.channel_axis, form.bits, data, scales, rounding=rounding, paired_axes=form.paired_axes
    )


def _with_data(
    values: Array, weight: Weight, form: Form, hessian: Hessian | None, cholesky: Cholesky | None, corrects_bias: bool
) -> Encoded:
    """Balanced rounding stands in where there is no Cholesky factor."""
    matrix, factors = streaming.matrix_view(values, weight), None
    if cholesky is None or hessian is None:
        codes, scales = streaming.round_rows(matrix, weight, form)
    else:
        factors = input_factors(matrix, hessian) if form.may_smooth else None
        wanted, cholesky = (matrix, cholesky) if factors is None else (matrix / factors, cholesky.rescaled(factors))
        partners = headroom.partners(weight.shape, form.paired_axes) if form.paired_axes else None
        run = form.block_size or matrix.shape[1]
        codes, scales = gptq(wanted, cholesky, form.codec, run, form.granularity, partners)
        scales = scales if form.granularity == "block" else scales[: 1 if form.granularity == "tensor" else None, 0]
    data = form.codec.pack(streaming.from_matrix_view(codes, weight))
    encoded, shift = _encoded(weight, form, data, scales, "calibrated" if cholesky else "balanced"), None
    if hessian and corrects_bias:
        rounded = np.ascontiguousarray(streaming.matrix_view(encoded.decode(), weight))
        shift = bias_shift(matrix - rounded * (1 if factors is None else factors), hessian)
    return replace(encoded, bias_shift=shift, input_factors=factors)


def encode_refitted(
    weight: Weight, form: Form, inputs: Iterable[tuple[Array, Array]], corrects_bias: bool
) -> Encoded | None:
    """From a layer's unfolded inputs in the float model and in the quantized one. None if those cannot calibrate it."""
    matrix = streaming.matrix_view(weight.load().reshape(weight.shape), weight)
    found = refit(matrix, inputs, corrects_bias)
    cholesky = factorize(found.hessian, corrects_bias) if found and found.hessian.rows >= _FEWEST_ROWS else None
    if found is None or cholesky is None:
        return None
    values = streaming.from_matrix_view(found.matrix, weight)
    try:
        encoded = _with_data(values, weight, form, found.hessian, cholesky, corrects_bias)
    except scaling.Unencodable:
        return None
    return encoded if encoded.bias_shift is None else replace(encoded, bias_shift=encoded.bias_shift + found.offset)

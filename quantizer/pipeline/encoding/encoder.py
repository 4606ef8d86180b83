"""Encoding many weights: without data on threads, and with data from their layers' input statistics."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from quantizer.core.layers import Weight
from quantizer.core.progress import Progress
from quantizer.numerics import Array, scaling
from quantizer.numerics.encoded import Encoded, Method
from quantizer.numerics.gptq import Cholesky, bias_shift, factorize, gptq
from quantizer.numerics.hessian import Hessian
from quantizer.numerics.refit import refit
from quantizer.numerics.smoothing import input_factors
from quantizer.pipeline.encoding import streaming
from quantizer.pipeline.encoding.store import Store
from quantizer.pipeline.encoding.streaming import Form
from tflite_schema.pages import DeferredRelease, release

Task = tuple[Weight, Form]
#: Gives each weight its inputs' statistics, a few at a time; None where the samples did not reach it.
Statistics = Callable[[Sequence[Weight]], Iterator[tuple[Weight, Hessian | None, bool]]]


class _Rounded(NamedTuple):
    scales: Array | None
    bias_shift: Array | None = None
    input_factors: Array | None = None
    rounding: Method | None = None


#: Smaller weights are all interpreter overhead, which threads only fight over.
_THREADED_ELEMENTS = 1 << 16
_FEWEST_ROWS = 8


class WeightEncoder:
    """Encodes each weight in each form once. A result depends on nothing but its own job."""

    def __init__(self, threads: int, statistics: Statistics | None, progress: Progress) -> None:
        self._threads = threads
        self._statistics = statistics
        self._progress = progress
        self.encoded: dict[Task, Encoded] = {}
        self.refused: dict[Task, str] = {}

    def encode(self, tasks: Iterable[Task]) -> None:
        fresh = [task for task in dict.fromkeys(tasks) if task not in self.encoded and task not in self.refused]
        store = Store()
        starts = {(weight, form): store.reserve(form.length(weight)) for weight, form in fresh}
        store.open(spill=bool(self.encoded))
        rounded: dict[Task, _Rounded] = {}
        done, total = 0, sum(weight.size for weight, _ in fresh)
        for task, outcome in self._outcomes(fresh, lambda task: store.writer(starts[task])):
            if isinstance(outcome, str):
                self.refused[task] = outcome
            else:
                rounded[task] = outcome
            done += task[0].size
            self._progress("Encoding weights", done, total)
        data = store.finish()
        for (weight, form), found in rounded.items():
            stored = data[starts[weight, form] :][: form.length(weight)]
            self.encoded[weight, form] = Encoded(weight.shape, weight.channel_axis, form.bits, stored, *found)

    def _outcomes(
        self, tasks: list[Task], writer: Callable[[Task], streaming.Emit]
    ) -> Iterator[tuple[Task, _Rounded | str]]:
        deferred = DeferredRelease()

        def attempt(task: Task, rounding: Callable[..., _Rounded] = _without_data) -> tuple[Task, _Rounded | str]:
            weight = task[0]
            values = weight.load().reshape(weight.shape)
            try:
                return task, rounding(values, *task, writer(task))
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
                is_usable = hessian is not None and hessian.rows >= _FEWEST_ROWS
                cholesky = factorize(hessian, corrects_bias) if hessian and is_usable else None
                is_wide = is_usable and hessian is not None and hessian.covariance.ndim == 2
                rounding = partial(_with_data, cholesky, hessian if cholesky or is_wide else None, corrects_bias)
                yield from (attempt((weight, form), rounding) for form in forms[weight])


def _without_data(values: Array, weight: Weight, form: Form, emit: streaming.Emit) -> _Rounded:
    scales = streaming.encode(values, weight, form, emit)
    if scales is not None and form.granularity == "block":
        scaling.check_block_scales(scales)
    return _Rounded(scales, rounding=None if form.codec.is_float else form.method)


def _with_data(
    cholesky: Cholesky | None,
    hessian: Hessian | None,
    corrects_bias: bool,
    values: Array,
    weight: Weight,
    form: Form,
    emit: streaming.Emit,
) -> _Rounded:
    """Balanced rounding stands in where there is no Cholesky factor."""
    matrix, factors = streaming.matrix_view(values, weight), None
    method: Method = "calibrated" if cholesky and hessian else "balanced"
    if cholesky is None or hessian is None:
        codes, scales = streaming.round_rows(matrix, weight, form)
    else:
        factors = input_factors(matrix, hessian) if form.may_smooth else None
        wanted, cholesky = (matrix, cholesky) if factors is None else (matrix / factors, cholesky.rescaled(factors))
        codes, scales = gptq(wanted, cholesky, form.codec, form.block_size or matrix.shape[1], form.granularity)
        scales = scales if form.granularity == "block" else scales[: 1 if form.granularity == "tensor" else None, 0]
    if form.granularity == "block":
        scaling.check_block_scales(scales)
    emit(form.codec.pack(streaming.from_matrix_view(codes, weight)))
    if hessian is None or not corrects_bias:
        return _Rounded(scales, None, factors, method)
    steps = scales.reshape(len(scales), -1, 1)
    rounded = (codes.reshape(len(codes), steps.shape[1], -1) * steps).reshape(matrix.shape)
    shift = bias_shift(matrix - rounded * (1 if factors is None else factors), hessian)
    return _Rounded(scales, shift, factors, method)


def encode_refitted(
    weight: Weight, form: Form, inputs: Iterable[tuple[Array, Array]], corrects_bias: bool
) -> Encoded | None:
    """From a layer's unfolded inputs in the float model and in the quantized one. None where they say too little."""
    matrix = streaming.matrix_view(weight.load().reshape(weight.shape), weight)
    found = refit(matrix, inputs, corrects_bias)
    cholesky = factorize(found.hessian, corrects_bias) if found and found.hessian.rows >= _FEWEST_ROWS else None
    if found is None or cholesky is None:
        return None
    data: list[Array] = []
    values = streaming.from_matrix_view(found.matrix, weight)
    try:
        rounded = _with_data(cholesky, found.hessian, corrects_bias, values, weight, form, data.append)
    except scaling.Unencodable:
        return None
    shift = None if rounded.bias_shift is None else rounded.bias_shift + found.offset
    return Encoded(weight.shape, weight.channel_axis, form.bits, data[0], *rounded._replace(bias_shift=shift))

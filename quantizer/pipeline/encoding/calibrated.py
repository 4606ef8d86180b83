"""Encoding weights from the statistics of their input: choose a basis, refit, and round by GPTQ."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from quantizer.algorithms.awq import awq_factors
from quantizer.algorithms.gptq import Cholesky, bias_shift, block_gptq, factorize, gptq
from quantizer.algorithms.smoothquant import input_factors
from quantizer.core.layers import Weight
from quantizer.core.statistics import InputStatistics
from quantizer.numerics import Array, headroom, noise
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.hessian import Hessian, in_spans
from quantizer.numerics.refit import refit
from quantizer.numerics.rotation import PLAIN, Basis, rotation
from quantizer.pipeline.encoding import streaming
from quantizer.pipeline.encoding.streaming import Form

#: With fewer rows of samples, the Hessian is more noise than signal.
_FEWEST_ROWS = 8
_TRIAL_ELEMENTS = 1 << 19  # of the weights, to choose a basis by
_NO_OFFSET: Array = np.zeros((), np.float32)


class SharedInput:
    """A basis is chosen for all the weights of an input together, so that their layers share its operators."""

    def __init__(self, statistics: InputStatistics) -> None:
        self._statistics, self._weights = statistics, list(statistics.corrects_bias)
        self._elements = sum(weight.size for weight in self._weights)
        hessian = statistics.hessian
        self._hessians = {PLAIN: hessian} if hessian and hessian.rows >= _FEWEST_ROWS else {}
        self._factors: dict[tuple[Basis, bool, int], Cholesky | None] = {}
        self._chosen: dict[tuple[Form, bool], Basis] = {}
        self._candidates: dict[tuple[bool, int], Basis] = {}

    def encode(self, weight: Weight, form: Form) -> Encoded:
        """Balanced rounding stands in where there is no Cholesky factor. Raises Unencodable."""
        values, corrects_bias = weight.load().reshape(weight.shape), self._statistics.corrects_bias[weight]
        if form.method != "calibrated":
            return _without_fitting(values, weight, form, self._smoothing_for(values, weight))
        if not self._hessians or not self._is_usable(form, corrects_bias):
            return self._balanced(values, weight, form, corrects_bias)
        if (form, corrects_bias) not in self._chosen:
            self._chosen[form, corrects_bias] = self._choose(form, corrects_bias)
        basis = self._chosen[form, corrects_bias]
        if basis is PLAIN and form.may_scale and not form.codec.is_coarse and self._smoothing is PLAIN:
            own = self._smoothing_for(values, weight)
            basis = own if self._cholesky(own, form, corrects_bias) else PLAIN
        hessian, cholesky = self._hessian(basis), self._cholesky(basis, form, corrects_bias)
        assert cholesky is not None
        matrix, offset = basis.of_weights(weight.matrix(values)), _NO_OFFSET
        if gap := self._statistics.gaps.get(weight):
            matrix, offset = refit(matrix, hessian, gap.in_basis(basis), corrects_bias)
        codes, scales = _rounded(matrix, weight, form, cholesky, hessian.spans)
        data = form.codec.pack(streaming.from_matrix_view(codes, weight))
        encoded = streaming.described(weight, form, data, scales, "calibrated", basis)
        return _corrected(encoded, matrix, weight, hessian, offset) if corrects_bias else encoded

    def _is_usable(self, form: Form, about_mean: bool) -> bool:
        hessian = self._hessians[PLAIN]
        splits = hessian.spans > 1 and (form.paired_axes or hessian.mean.shape[1] % (form.block_size or 1))
        return not splits and self._cholesky(PLAIN, form, about_mean) is not None

    def _balanced(self, values: Array, weight: Weight, form: Form, corrects_bias: bool) -> Encoded:
        may_rotate = form.must_rotate or form.codec.is_coarse
        basis = streaming.basis_without_data(values, weight, form) if may_rotate else PLAIN
        encoded = _without_fitting(values, weight, replace(form, method="balanced"), basis)
        hessian = self._hessians.get(PLAIN)
        # An input too wide to factorize still has a mean, which corrects the bias.
        is_wide = hessian and (hessian.covariance.ndim == 2 or hessian.spans > 1)
        if hessian and is_wide and corrects_bias and basis is PLAIN:
            return _corrected(encoded, weight.matrix(values), weight, hessian, _NO_OFFSET)
        return encoded

    def _choose(self, form: Form, about_mean: bool) -> Basis:
        usual = self._smoothing if form.may_scale and not form.codec.is_coarse else PLAIN
        usual = usual if self._cholesky(usual, form, about_mean) else PLAIN
        if not form.group and not (form.may_scale and form.codec.is_coarse):
            return usual
        basis = self._candidate(form)
        if basis is PLAIN or self._cholesky(basis, form, about_mean) is None:
            return usual
        if form.must_rotate:
            return basis
        after, before = (self._noise(each, form, about_mean) for each in (basis, usual))
        return basis if noise.pays(basis, after, before, self._elements, form.codec) else usual

    @cached_property
    def _trial_rows(self) -> Array:
        step = max(self._elements // _TRIAL_ELEMENTS, 1)
        return np.concatenate([streaming.some_rows(w.load().reshape(w.shape), w, step) for w in self._weights])

    @cached_property
    def _smoothing(self) -> Basis:
        factors = input_factors(self._trial_rows, self._elements, self._hessians[PLAIN])
        return PLAIN if factors is None else Basis(factors)

    def _smoothing_for(self, values: Array, weight: Weight) -> Basis:
        """Together, the largest weights decide. A head with small ones may need smoothing all the same."""
        if not self._hessians:
            return PLAIN
        if self._smoothing is not PLAIN or len(self._weights) == 1:
            return self._smoothing
        rows = streaming.some_rows(values, weight, max(weight.size // _TRIAL_ELEMENTS, 1))
        factors = input_factors(rows, weight.size, self._hessians[PLAIN])
        return PLAIN if factors is None else Basis(factors)

    def _candidate(self, form: Form) -> Basis:
        if (key := (form.may_scale, form.group)) not in self._candidates:
            power = np.square(self._trial_rows, dtype=np.float64).mean(0)
            factors = awq_factors(power, self._hessians[PLAIN].power) if form.may_scale else None
            self._candidates[key] = rotation(form.group) if factors is None else Basis(factors, form.group)
        return self._candidates[key]

    def _noise(self, basis: Basis, form: Form, about_mean: bool) -> float:
        """GPTQ leaves each column's own rounding error, times its pivot."""
        hessian, cholesky = self._hessian(basis), self._cholesky(basis, form, about_mean)
        assert cholesky is not None
        rows = basis.of_weights(self._trial_rows)
        errors = noise.column_errors(rows, form.codec, form.block_size).reshape(cholesky.order.shape)
        left = (np.take_along_axis(errors, cholesky.order, 1) * cholesky.pivots * cholesky.level).sum()
        return float(left) + noise.activation_noise(rows, hessian.whole_rows(hessian.examples)[0])

    def _hessian(self, basis: Basis) -> Hessian:
        if basis not in self._hessians:
            self._hessians[basis] = self._hessians[PLAIN].in_basis(basis)
        return self._hessians[basis]

    def _cholesky(self, basis: Basis, form: Form, about_mean: bool) -> Cholesky | None:
        if (key := (basis, about_mean, form.block_size)) not in self._factors:
            self._factors[key] = factorize(self._hessian(basis), about_mean, form.block_size)
        return self._factors[key]


def _without_fitting(values: Array, weight: Weight, form: Form, basis: Basis) -> Encoded:
    codes, scales = streaming.round_rows(basis.of_weights(weight.matrix(values)), weight, form)
    data = form.codec.pack(streaming.from_matrix_view(codes, weight))
    return streaming.described(weight, form, data, scales, form.method, basis)


def _rounded(matrix: Array, weight: Weight, form: Form, cholesky: Cholesky, spans: int) -> tuple[Array, Array]:
    parts = in_spans(matrix[None], spans).reshape(-1, cholesky.order.shape[1])
    if form.block_size:
        codes, scales = block_gptq(parts, cholesky, form.codec, form.block_size)
        scales = np.hstack(np.split(scales, spans))
    else:
        partners = headroom.partners(weight.shape, form.paired_axes) if form.paired_axes else None
        codes, scales = gptq(parts, cholesky, form.codec, form.granularity, partners, spans)
        scales = scales[: 1 if form.granularity == "tensor" else weight.channels]
    return np.hstack(np.split(codes, spans)), scales


def _corrected(encoded: Encoded, matrix: Array, weight: Weight, hessian: Hessian, offset: Array) -> Encoded:
    rounded = np.ascontiguousarray(weight.matrix(encoded.decode()))
    return replace(encoded, bias_shift=bias_shift(matrix - rounded, hessian) + offset)

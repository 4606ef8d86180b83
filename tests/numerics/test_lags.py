"""A convolution's Hessian by lags is that of its unfolded input."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from quantizer.numerics.hessian import HessianAccumulator
from quantizer.numerics.lags import LagAccumulator
from quantizer.numerics.patches import Window

SEEDED = settings(max_examples=80, deadline=None, derandomize=True)


@st.composite
def convolutions(draw, is_plain):
    """A window, and batches of inputs whose sizes differ."""
    rank = draw(st.integers(1, 3))

    def each(values):
        return tuple(draw(values) for _ in range(rank))

    kernel, dilations = each(st.integers(1, 3)), each(st.integers(1, 2))
    pads = each(st.tuples(st.integers(0, 3), st.integers(0, 3))) if draw(st.booleans()) else None
    transposed, groups = (False, 1) if is_plain else (draw(st.booleans()), draw(st.integers(1, 2)))
    strides = each(st.integers(1, 1 if is_plain else 3))
    window = Window(kernel, strides, dilations, pads, groups, transposed, draw(st.booleans()))
    least = 1 if pads is None and not transposed else 5
    rng, batches = np.random.default_rng(draw(st.integers(0, 99))), []
    for _ in range(draw(st.integers(1, 3))):
        x = rng.normal(2, 1, (draw(st.integers(1, 2)), *each(st.integers(least, 6)), 4)).astype(np.float32)
        batches.append(np.moveaxis(x, -1, 1) if window.channels_first else x)
    return window, batches


@SEEDED
@given(convolutions(is_plain=True))
def test_lags_give_the_mean_and_covariance_of_the_unfolded_rows(case):
    window, batches = case
    accumulator = LagAccumulator(window)
    for x in batches:
        accumulator.add(x)
    found, rows = accumulator.finish(), np.concatenate([window(x)[0] for x in batches], dtype=np.float64)
    assert found.rows == len(rows)
    np.testing.assert_allclose(found.mean[0], rows.mean(0), atol=1e-5)
    np.testing.assert_allclose(found.covariance[0], np.cov(rows.T, bias=True), atol=3e-5)


@SEEDED
@given(convolutions(is_plain=False))
def test_some_positions_unfold_as_they_do_among_all(case):
    window, (x, *_) = case
    rows = window(x)
    assert window.rows_and_columns(x.shape) == rows.shape[1:]
    np.testing.assert_array_equal(window(x, np.arange(0, rows.shape[1], 3)), rows[:, ::3])


def test_a_small_variance_on_a_large_mean_is_kept():
    x = np.random.default_rng(0).normal(1e4, 1, (8, 9, 9, 4)).astype(np.float32)
    window = Window((3, 3), (1, 1), (1, 1), ((0, 0), (0, 0)))
    by_lags, by_rows = LagAccumulator(window), HessianAccumulator()
    by_lags.add(x)
    by_rows.add(window(x))
    np.testing.assert_allclose(by_lags.finish().covariance, by_rows.finish().covariance, atol=1e-4)


def test_values_that_are_not_finite_give_no_hessian():
    accumulator = LagAccumulator(Window((3,), (1,), (1,), None))
    with np.errstate(all="ignore"):
        accumulator.add(np.full((1, 5, 4), np.inf, np.float32))
        assert accumulator.finish() is None

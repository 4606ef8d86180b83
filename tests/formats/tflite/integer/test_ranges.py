"""Histograms, and the grids chosen from them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from quantizer.calibration.ranges import collect_distributions, without_outliers
from quantizer.formats.opening import open_model
from quantizer.numerics.ranges import Distribution, HistogramObserver, QParams
from quantizer.runtimes.engines import Runtime
from support.builder import Builder
from support.samples import samples_for
from tflite_schema.enums import Op


def squared_error(values, qparams):
    return float(np.sum(((qparams.encode(values).astype(float) - qparams.zero_point) * qparams.scale - values) ** 2))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(arrays(np.float32, st.integers(0, 40), elements=st.floats(width=32)), st.sampled_from([8, 16]), st.booleans())
def test_any_values_get_a_grid_that_a_runtime_takes(values, bits, symmetric):
    qparams = Distribution.of(values).qparams(bits, symmetric)
    assert np.finfo(np.float32).tiny < np.float32(qparams.scale) < np.inf
    assert -(2 ** (bits - 1)) <= qparams.zero_point < 2 ** (bits - 1)
    assert not (symmetric and qparams.zero_point)
    assert qparams.encode(np.zeros(1))[0] == qparams.zero_point


@pytest.mark.parametrize("kind", ["normal", "laplace", "exponential", "uniform", "lognormal"])
def test_the_grid_is_about_the_best_of_an_exhaustive_search(kind):
    values = getattr(np.random.default_rng(0), kind)(size=100_000).astype(np.float32)
    shares = np.linspace(0.4, 1, 13)
    rivals = [QParams.spanning(values.min() * low, values.max() * high) for low in shares for high in shares]
    seen = Distribution.of(values)
    assert squared_error(values, seen.qparams()) < 1.15 * min(squared_error(values, rival) for rival in set(rivals))
    assert seen.error(seen.qparams()) == pytest.approx(squared_error(values, seen.qparams()), rel=0.25)


def test_pixels_stay_exact():
    pixels = np.arange(3, 251, dtype=np.float32)
    assert squared_error(pixels, Distribution.of(pixels).qparams()) == 0


def test_counting_in_pieces_and_merging_agree_with_counting_at_once():
    pieces = np.random.default_rng(0).standard_normal((40, 300)) * np.arange(1, 41)[:, None]
    histogram = HistogramObserver()
    for piece in pieces:
        histogram.add(piece)
    whole = Distribution.of(pieces)
    np.testing.assert_array_equal(histogram.distribution().counts, whole.counts)
    assert Distribution.merge(map(Distribution.of, pieces)).qparams().scale == pytest.approx(
        whole.qparams().scale, rel=0.06
    )


def test_a_mask_is_told_from_large_values():
    assert Distribution.of(np.array([-1e9, -2, 3])).is_masked
    assert Distribution.of(np.array([-np.inf, 3])).is_masked
    assert not Distribution.of(np.linspace(-20_000, 0, 100)).is_masked


def test_outliers_are_told_from_samples_that_simply_vary():
    b = Builder()
    inputs = open_model(b.build(b.op(Op.ABS, [b.input((1,))], (1,))), ()).entry_points[0].inputs
    steady, varied = np.linspace(1, 2, 40), np.geomspace(1e-3, 1, 40)
    for values, kept in (([*steady, 9], 40), ([*varied, 9], 41), ([*varied, 900], 40), ([1, 900], 2), ([0] * 9, 9)):
        assert len(without_outliers(samples_for(np.float32(values)[:, None], inputs))) == kept


def test_a_rare_event_in_one_tensor_is_not_an_outlier():
    b = Builder()
    hidden = b.op(Op.ABS, [b.op(Op.NEG, [b.input((1,))], (1,))], (1,))
    document = open_model(b.build(b.op(Op.EXP, [hidden], (1,), name="score")), ())
    entry = document.entry_points[0]
    samples = samples_for(np.float32([*np.linspace(1, 3, 40), 7])[:, None], entry.inputs)
    seen = collect_distributions(Runtime().load(document), samples, document.activations())["score"]
    assert seen.high == pytest.approx(np.exp(7)) and not seen.ignored

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from quantizer.algorithms.gptq import bias_shift, block_gptq, factorize, gptq
from quantizer.algorithms.squant import squant
from quantizer.core.layers import Weight
from quantizer.core.progress import silent
from quantizer.core.statistics import InputStatistics
from quantizer.numerics import hessian, scaling
from quantizer.numerics.codecs import CODECS, INT4, Codec
from quantizer.numerics.refit import GapAccumulator, refit
from quantizer.pipeline.encoding.calibrated import SharedInput
from quantizer.pipeline.encoding.encoder import WeightEncoder
from quantizer.pipeline.encoding.streaming import Form

seeds, widths = st.integers(0, 1 << 30), st.sampled_from([4, 8])


def encode(values, form, axis=0, kernel_axes=(), threads=1):
    weight = Weight("w", values.shape, axis, values.nbytes, lambda: values, kernel_axes)
    encoder = WeightEncoder(threads, silent)
    encoder.encode([(weight, form)], None)
    return encoder.encoded[weight, form]


def gathered(rows):
    accumulator = hessian.HessianAccumulator()
    for piece in np.array_split(rows, 7, axis=1):
        accumulator.add(piece)
    return accumulator.finish()


def test_int4_is_packed_low_nibble_first():
    assert INT4.pack(np.int8([1, -2, 7])).tolist() == [0xE1, 0x07]


@given(st.data(), st.sampled_from([*CODECS.values(), Codec(2)]), st.integers(1, 33))
def test_packing_round_trips_in_the_stated_size(data, codec, count):
    limit = min(codec.limit, 127)
    codes = data.draw(arrays.arrays(np.int8, count, elements=st.integers(-limit - 1, limit)))
    packed = codec.pack(codes)
    assert len(packed) == codec.size(count)
    assert np.array_equal(codec.unpack(packed, count), codes)


def test_a_new_width_needs_only_its_codec(monkeypatch):
    monkeypatch.setitem(CODECS, 2, Codec(2, clippings=(1.0, 0.5), is_coarse=True))
    values = np.random.default_rng(0).integers(-1, 2, (1031, 517)).astype(np.float32) / 4
    for method in ("nearest", "balanced"):
        encoded = encode(values, Form(2, method=method))
        assert len(encoded.data) == -(-values.size // 4)
        assert np.array_equal(encoded.decode(), values)


@given(
    arrays.arrays(
        np.float32,
        arrays.array_shapes(min_dims=1, max_dims=4),
        elements=st.floats(-(2.0**120), 2.0**120, width=32),
    ),
    widths,
    st.sampled_from(["channel", "tensor"]),
    st.integers(0, 3),
)
def test_nearest_rounding_is_within_half_a_step_on_normal_scales(values, bits, granularity, axis):
    axis %= values.ndim
    encoded = encode(values, Form(bits, granularity), axis)
    assert (encoded.scales >= np.finfo(np.float32).tiny).all()
    assert np.abs(encoded.codes()).max() <= CODECS[bits].limit
    error = np.moveaxis(np.abs(encoded.decode() - values), axis, -1)
    assert (error <= 0.5001 * encoded.scales).all()


@given(arrays.arrays(np.float32, 50, elements=st.floats(0, 2.0**18, width=32)))
def test_block_scales_survive_float16_and_bfloat16_and_hold_the_peak(peak):
    scales = scaling.scales_for(peak, INT4, is_block=True)
    assert np.array_equal(scales.astype(np.float16).astype(np.float32), scales)
    assert not (scales.view(np.uint32) & 0xFFFF).any()
    assert (scales > 0).all()
    assert (7.0001 * scales >= peak).all()


@given(seeds, widths, st.integers(1, 40), st.sampled_from([1, 2, 9, 25]))
def test_balanced_errors_cancel_in_each_kernel_and_channel(seed, bits, kernels, positions):
    limit = CODECS[bits].limit
    scaled = np.random.default_rng(seed).uniform(-limit, limit, (5, kernels, positions)).astype(np.float32)
    codes = squant(scaled, CODECS[bits])
    error = codes - scaled
    assert np.abs(codes).max() <= limit
    assert np.abs(error).max() < 1
    assert np.abs(error.sum(2)).max() < 1.001
    assert np.abs(error.sum((1, 2))).max() < 0.501


@pytest.mark.parametrize(("axis", "kernel_axes"), [(0, (1, 2)), (0, (2, 3)), (3, (1, 2)), (3, (0, 1))])
def test_balancing_follows_the_weights_layout(axis, kernel_axes):
    shape = tuple(3 if each in kernel_axes else 16 for each in range(4))
    values = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    encoded = encode(values, Form(8, method="balanced"), axis, kernel_axes)
    sums = np.moveaxis((encoded.decode() - values).sum(kernel_axes, keepdims=True), axis, -1) / encoded.scales
    assert np.abs(sums).max() < 1
    assert np.abs(sums.sum((0, 1, 2))).max() < 0.51


@pytest.mark.parametrize("form", [Form(8), Form(4, method="balanced"), Form(4, "tensor"), Form(16)], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_pieces_threads_and_spilling_do_not_change_the_codes(form, axis):
    """The large weight takes several pieces, and an encoder that already holds a result spills the next to a file."""
    few = np.random.default_rng(0).standard_normal((257, 257)).astype(np.float32)
    many = np.concatenate([few] * 11, axis)
    weight, encoder = Weight("w", many.shape, axis, many.nbytes, lambda: many), WeightEncoder(3, silent)
    for each in (Form(8, "tensor"), form):
        encoder.encode([(weight, each)], None)
    pieced = encoder.encoded[weight, form].decode()
    assert np.array_equal(pieced, np.concatenate([encode(few, form, axis).decode()] * 11, axis))


def test_the_hessian_keeps_a_small_variance_on_a_large_mean():
    rows = (1000 + np.random.default_rng(0).standard_normal((2, 3000, 5))).astype(np.float32)
    found = gathered(rows)
    np.testing.assert_allclose(found.mean, rows.mean(1, dtype=np.float64), rtol=1e-6)
    np.testing.assert_allclose(found.covariance[1], np.cov(rows[1].T, bias=True), atol=1e-4)


def correlated(rng, count, groups=1, columns=96):
    mixing = np.random.default_rng(1).standard_normal((groups, columns, columns)) / (1 + np.arange(columns))[:, None]
    return (rng.standard_normal((groups, count, columns)) @ mixing + 1).astype(np.float32)


def output_error(error, rows):
    return float(np.mean((rows @ error.reshape(len(rows), -1, rows.shape[2]).mT) ** 2))


@pytest.mark.parametrize(("granularity", "run"), [("channel", 96), ("tensor", 96), ("block", 32)])
@pytest.mark.parametrize("groups", [1, 3])
def test_calibrated_rounding_leaves_far_less_error_on_fresh_inputs(granularity, run, groups):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((24, 96)).astype(np.float32)
    is_block = granularity == "block"
    factor = factorize(gathered(correlated(rng, 2000, groups)), about_mean=False, block=run * is_block)
    codes, scales = (
        block_gptq(matrix, factor, INT4.in_blocks, run) if is_block else gptq(matrix, factor, INT4, granularity)
    )
    rounded = (codes.reshape(24, -1, run) * scales.reshape(24, -1, 1)).reshape(matrix.shape)
    plain = encode(matrix, Form(4, granularity, run * (granularity == "block"))).decode()
    fresh = correlated(rng, 2000, groups)
    assert (codes.min(), codes.max()) == (-7 - is_block, 7)
    assert output_error(matrix - rounded, fresh) < output_error(matrix - plain, fresh) / 5


@pytest.mark.parametrize(
    ("count", "spread", "rounding"), [(200, 1, "calibrated"), (7, 1, "balanced"), (200, 0, "balanced")]
)
def test_the_rounding_is_the_one_that_made_the_codes(count, spread, rounding):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((8, 96)).astype(np.float32)
    weight, form = Weight("w", values.shape, 0, values.nbytes, lambda: values), Form(4, method="calibrated")
    found = gathered(1 + spread * correlated(rng, count))
    encoder = WeightEncoder(1, silent)
    encoder.encode([(weight, form)], lambda _: iter([InputStatistics({weight: False}, found)]))
    encoded, balanced = encoder.encoded[weight, form], encode(values, Form(4, method="balanced"))
    assert encoded.rounding == rounding
    assert np.array_equal(encoded.data, balanced.data) == (rounding == "balanced")


@pytest.mark.parametrize("form", [Form(4, "block", 32), Form(4), Form(8, "tensor")], ids=str)
@pytest.mark.parametrize("group", [0, 64])
def test_an_input_too_wide_for_one_covariance_is_calibrated_in_spans(form, group, monkeypatch):
    monkeypatch.setattr(hessian, "MAX_COLUMNS", 128)
    rng = np.random.default_rng(0)
    values, fresh = rng.standard_normal((24, 192)).astype(np.float32), correlated(rng, 1000, columns=192)
    weight, found = Weight("w", values.shape, 0, 0, lambda: values), gathered(correlated(rng, 2000, columns=192))
    assert found.covariance.shape == (3, 64, 64)
    wanted = replace(form, method="calibrated", may_scale=True, group=group, must_rotate=bool(group))
    encoded = SharedInput(InputStatistics({weight: True}, found)).encode(weight, wanted)
    outputs = encoded.basis.of_inputs(fresh[0]) @ encoded.decode().T + encoded.bias_shift
    assert (
        np.mean((outputs - fresh[0] @ values.T) ** 2) < output_error(values - encode(values, form).decode(), fresh) / 4
    )


@pytest.mark.parametrize("channels", [8, 200], ids=["weights first", "weights last"])
def test_refitting_undoes_a_linear_error_in_the_input_and_in_the_residual(channels):
    rng = np.random.default_rng(0)
    matrix, exact = rng.standard_normal((channels, 32)).astype(np.float32), rng.standard_normal((1, 6000, 32))
    noisy = (exact @ (np.eye(32) + 0.03 * rng.standard_normal((32, 32)))).astype(np.float32)
    shortfall = (noisy @ rng.standard_normal((32, channels)) * 0.1).astype(np.float32)
    gaps = GapAccumulator([matrix], 1)
    for part in np.split(np.arange(6000), 3):
        gaps.add(exact[:, part].astype(np.float32), noisy[:, part], [shortfall[:, part]])
    refitted, _ = refit(matrix, gathered(noisy), gaps.finish()[0], about_mean=False)
    wanted = exact @ matrix.T + shortfall
    assert np.mean((noisy @ refitted.T - wanted) ** 2) < np.mean((noisy @ matrix.T - wanted) ** 2) / 1000


def test_the_bias_shift_is_the_mean_error():
    rng = np.random.default_rng(0)
    rows, error = correlated(rng, 4000), rng.standard_normal((6, 96)).astype(np.float32)
    np.testing.assert_allclose(bias_shift(error, gathered(rows)), (rows[0] @ error.T).mean(0), rtol=2e-3)

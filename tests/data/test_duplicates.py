import io
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter

from quantizer.core.model import Port
from quantizer.data.splitting import calibration_and_evaluation
from support.networks import FASHION_SAMPLES
from support.samples import samples_for, stacked


def of(arrays, **options):
    arrays = np.asarray(arrays)
    shape, dtype = (1, *arrays.shape[1:]), np.dtype("f4") if arrays.dtype.kind == "f" else arrays.dtype
    return samples_for(arrays, [Port("x", "x", shape, (False,) * len(shape), dtype)], **options)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def scenes(count, side=40, seed=0):
    smooth = gaussian_filter(normal(count, side, side, 3, seed=seed), (0, side / 20, side / 20, 0))
    return (128 + 50 * smooth / smooth.std()).clip(0, 255)


def jpeg(picture, n):
    Image.fromarray(picture.astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=95 - 8 * int(n))
    return np.asarray(Image.open(file), np.float32)


def noisy(size):
    return lambda x, n: x + size * normal(*x.shape, seed=100 + n)


def padded_tokens(count):
    tokens, lengths = np.random.default_rng(0).integers(1000, 9000, (count, 128)), 4 + np.arange(count) % 9
    tokens[:, :3] = 101, 7, 8
    return np.where(np.arange(128) < lengths[:, None], tokens, 0)


COPIES = {
    "exact": (normal(4, 2), lambda x, n: x),
    "text": (np.array([["a"], ["b"], ["c"], ["d"]]), lambda x, n: x),
    "noisy pictures": (scenes(4), noisy(6)),
    "re-encoded": (scenes(4), jpeg),
    "frames": (scenes(4, 120), lambda x, n: x[2 * n : 2 * n + 90, 5 * n : 5 * n + 90]),
    "channels first": (scenes(4).transpose(0, 3, 1, 2), lambda x, n: np.roll(x, n, -1)),
    "grey": (scenes(4)[..., 0], lambda x, n: noisy(2)(np.roll(x, n, 0), n)),
    "features": (normal(4, 64), noisy(0.05)),
    "few features": (normal(4, 4), noisy(0.002)),
    "sound": (normal(4, 4000), lambda x, n: noisy(0.03)(np.roll(x, 37 * n), n)),
    "windows of text": (np.random.default_rng(0).integers(0, 999, (4, 80)), lambda x, n: x[n : n + 64]),
}


@pytest.mark.parametrize("kind", COPIES)
def test_copies_stay_on_one_side_in_any_order(kind):
    originals, copy = COPIES[kind]
    order = np.random.default_rng(0).permutation(24)
    samples = of([copy(originals[at % 4], at // 4) for at in order])
    assert len(set(zip(samples.groups(), order % 4, strict=True))) == len(set(samples.groups())) == 4
    calibration, held = calibration_and_evaluation(samples, None)
    assert (len(calibration), len(held), set(held.groups())) == (18, 6, {0})
    assert len(set(order[held.indices] % 4)) == 1
    assert "only 4 of the 24 samples in data are distinct" in calibration.warnings[0]


def on_background():
    pictures = scenes(1).repeat(48, axis=0)
    for picture, patch, at in zip(pictures, scenes(48, 12, seed=1), range(48), strict=True):
        picture[at // 2 : at // 2 + 12, 5:17] = patch
    return pictures


DISTINCT = {
    "scenes": lambda: scenes(48),
    "dark scenes among bright ones": lambda: scenes(48) * np.repeat([1, 0.01], 24)[:, None, None, None],
    "one background": on_background,
    "clothes": lambda: np.load(FASHION_SAMPLES)["image"][:128].reshape(-1, 28, 28).astype(np.float32),
    "spectrograms": lambda: normal(48, 49, 40, 1) + np.linspace(-90, 0, 40)[:, None],
    "a large mean": lambda: normal(48, 640) + 1000 * normal(640, seed=1),
    "one feature in large units": lambda: normal(200, 6) * [1e5, 1, 1, 1, 1, 1],
    "a sorted scalar": lambda: np.linspace(0, 1, 200)[:, None],
    "one-hot rows": lambda: np.eye(48),
    "classes": lambda: normal(4, 32, seed=1).repeat(12, axis=0) + 0.3 * normal(48, 32),
    "quiet sounds among loud ones": lambda: normal(24, 4000) * np.repeat([1, 1e-3], 12)[:, None],
    "padded tokens": lambda: padded_tokens(48),
    "masks": lambda: np.where(normal(48, 64) > 0, 0, -np.inf),
}


@pytest.mark.parametrize("kind", DISTINCT)
def test_distinct_samples_are_not_grouped(kind):
    samples = of(DISTINCT[kind]())
    assert samples.groups().tolist() == list(range(len(samples)))


def test_distinct_samples_split_as_they_always_have():
    calibration, held = calibration_and_evaluation(of(normal(16, 8)), None)
    assert (held.indices, calibration.warnings) == ([2, 4, 11, 13], ())


@given(st.lists(st.integers(0, 11), min_size=1, max_size=30))
def test_a_split_parts_no_group_and_loses_no_sample(numbers):
    calibration, held = of(normal(12, 8)[numbers]).split()
    assert sorted([*calibration.indices, *held.indices]) == list(range(len(numbers)))
    assert not {numbers[at] for at in calibration.indices} & {numbers[at] for at in held.indices}
    assert bool(held) == (len(set(numbers)) > 1)


def test_copies_are_found_far_apart_in_a_large_set():
    values = normal(2600, 16)
    values[-10:] = values[:10] + 0.01 * normal(10, 16, seed=1)
    assert of(values).groups().tolist() == [*range(2590), *range(10)]


def test_copies_of_one_sample_leave_nothing_to_hold_out():
    calibration, held = calibration_and_evaluation(of([noisy(1)(scenes(1)[0], n) for n in range(8)]), None)
    assert (len(calibration), held) == (8, None)
    assert "all copies or near-copies of one, so none could be held out" in calibration.warnings[-1]


def test_what_repeats_the_calibration_samples_is_not_measured_on():
    values = normal(20, 32).astype(np.float32)
    calibration, held = calibration_and_evaluation(of(values[:12]), of(values[9:] + np.float32(0.001)))
    np.testing.assert_allclose(stacked(held)[:, 0], values[12:], atol=0.002)
    assert len(calibration) == 12
    assert "3 of the 11 samples of --eval-data repeat" in held.warnings[0]
    calibration, held = calibration_and_evaluation(of(values), of(values))
    assert (len(calibration), len(held)) == (15, 5)
    assert "held out of --data instead" in calibration.warnings[0]


def test_streams_keep_every_step_in_order():
    calibration, held = calibration_and_evaluation(*(of(np.ones((8, 4)), stateful=True) for _ in range(2)))
    assert list(calibration.indices) == list(held.indices) == held.groups().tolist() == list(range(8))
    assert "8 of the 8 steps of --eval-data repeat --data" in held.warnings[0]


def test_grouping_takes_no_more_memory_for_more_samples():
    peaks = []
    for count in (36, 100):
        samples = of(normal(count, 8192).astype(np.float32))
        tracemalloc.start()
        samples.groups()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 64 * 8192 * 4 / 5

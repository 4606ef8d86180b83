"""Fixed transforms are told from trained weights by their values, and stay precise."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import fft, linalg, signal

import quantizer
from quantizer.formats.opening import open_model
from quantizer.numerics import transforms
from support import corpus, litert, onnx_graphs
from support.builder import Builder
from tflite_schema.enums import Op


def dft(width, window="hann", used=None):
    taper = np.zeros(width)
    used = used or width
    taper[(width - used) // 2 :][:used] = signal.get_window(window, used)
    return np.exp(-2j * np.pi * np.outer(np.arange(width // 2 + 1), np.arange(width)) / width) * taper


def stacked(basis):
    return np.concatenate([basis.real, basis.imag])


def mel(bands, bins, has_equal_areas=False):
    edges = 700 * (np.geomspace(1, 1 + 8000 / 700, bands + 2) - 1) * (bins - 1) / 8000
    bank = np.array([np.interp(np.arange(bins), edges[i : i + 3], [0, 1, 0]) for i in range(bands)])
    return bank / (edges[2:] - edges[:-2])[:, None] if has_equal_areas else bank


def mdct(bins):
    time = np.arange(2 * bins) + 0.5
    return np.sin(np.pi * time / 2 / bins) * np.cos(np.pi / bins * np.outer(np.arange(bins) + 0.5, time + bins / 2))


def sincs(count, taps):
    edges = np.geomspace(0.005, 0.95, count + 1)
    return np.array([signal.firwin(taps, edges[i : i + 2], pass_zero=False) for i in range(count)])


def morlets(count, taps):
    phase = np.outer(np.geomspace(0.1, 2.5, count), np.arange(taps) - taps // 2)
    return np.cos(phase) * np.exp(-((phase / 12) ** 2))


def haar(size):
    if size == 1:
        return np.ones((1, 1))
    return np.concatenate([np.kron(haar(size // 2), [1, 1]), np.kron(np.eye(size // 2), [1, -1])]) / np.sqrt(2)


def daubechies(size):
    low = np.array([1 + 3**0.5, 3 + 3**0.5, 3 - 3**0.5, 1 - 3**0.5]) / 32**0.5
    filters = np.pad([low, low[::-1] * [1, -1, 1, -1]], ((0, 0), (0, size - 4)))
    return np.array([np.roll(taps, shift) for taps in filters for shift in range(0, size, 2)])


def resampling(kernel, size_out=96, size_in=40):
    return kernel(np.subtract.outer(np.linspace(0, size_in - 1, size_out), np.arange(size_in)))


def cosines(size, family=2):
    return fft.dct(np.eye(size), family, norm="ortho", axis=0)


FIXED = {
    "cosines of a DFT": dft(256).real,
    "sines of a DFT": dft(400).imag,
    "a stacked DFT": stacked(dft(512)),
    "a short stacked DFT": stacked(dft(64, "hamming")),
    "an interleaved DFT": np.stack([dft(128).real, dft(128).imag], 1).reshape(-1, 128),
    "a DFT without a window": dft(128, "boxcar").real,
    "a DFT with a padded window": stacked(dft(512, "hamming", 400)),
    "a DFT with a much padded window": stacked(dft(1024, "hann", 200)),
    "an inverse DFT": np.linalg.pinv(stacked(dft(128, "boxcar"))) * np.sqrt(np.hanning(128))[:, None],
    "mel": mel(40, 257),
    "mel with empty bands": mel(128, 201, has_equal_areas=True),
    "ERB weights": (1 + (np.subtract.outer(np.geomspace(4, 240, 32), np.arange(257)) / 5) ** 2) ** -2.0,
    "a DCT": cosines(64),
    "a cut DCT": cosines(80)[:13],
    "a DCT-IV": cosines(48, 4),
    "a DST": fft.dst(np.eye(40), axis=0),
    "a two-dimensional DCT": np.kron(cosines(8), cosines(8)),
    "an MDCT": mdct(64),
    "sincs": sincs(40, 251),
    "Morlet wavelets": morlets(24, 256),
    "Haar wavelets": haar(64),
    "Daubechies wavelets": daubechies(64),
    "Hadamard": linalg.hadamard(64) / 8,
    "Hadamard with random signs": linalg.hadamard(128) * np.random.default_rng(0).choice([-1, 1], 128),
    "identity": np.eye(48),
    "a permutation": np.random.default_rng(0).permutation(np.eye(64)),
    "linear resampling": resampling(lambda d: np.maximum(1 - np.abs(d), 0)),
    "Lanczos resampling": resampling(lambda d: np.sinc(d) * np.sinc(d / 3) * (np.abs(d) < 3)),
}
LAYOUTS = {
    "dense": lambda m: m,
    "transposed": lambda m: np.ascontiguousarray(m.T),
    "convolution": lambda m: m[:, None, :, None],
    "transposed convolution": lambda m: np.ascontiguousarray(m.T)[None, None],
    "float16": lambda m: m.astype(np.float16),
}


@pytest.mark.parametrize("name", FIXED)
def test_a_fixed_transform_is_recognized_in_every_layout(name):
    assert [
        layout for layout, lay in LAYOUTS.items() if not transforms.find_kind(lay(FIXED[name].astype(np.float32)))
    ] == []


def _rounded(w, rng):
    return np.round(w * 3) / 3


def _smooth(w, rng):
    return signal.lfilter([1], [1, -0.9], w) + 0.1 * rng.standard_normal(w.shape)


def _block_diagonal(w, rng):
    return w * np.equal.outer(np.arange(len(w)) * 8 // len(w), np.arange(w.shape[1]) * 8 // w.shape[1])


TRAINED = [
    lambda w, rng: w,
    lambda w, rng: np.abs(w),
    lambda w, rng: np.sign(w),
    lambda w, rng: np.sign(w) * (np.abs(w) > 1),
    lambda w, rng: w * (np.abs(w) > 1.65),
    lambda w, rng: w * (rng.random((len(w), 1)) > 0.6),
    lambda w, rng: w * (rng.random(w.shape[1]) > 0.6),
    lambda w, rng: w * np.exp(4 * rng.standard_normal(w.shape[1])),
    lambda w, rng: np.outer(w[:, 0], w[0]),
    lambda w, rng: np.linalg.svd(w, full_matrices=False)[2],
    lambda w, rng: np.eye(*w.shape) + 0.01 * w,
    lambda w, rng: np.ones_like(w),
    lambda w, rng: np.zeros_like(w),
    lambda w, rng: np.arange(w.size).reshape(w.shape),
    _rounded,
    _smooth,
    _block_diagonal,
]


@given(st.integers(0, 1 << 30), st.integers(16, 200), st.integers(64, 200))
def test_trained_pruned_rounded_and_placeholder_weights_are_not(seed, rows, columns):
    rng = np.random.default_rng(seed)
    weights = [make(rng.standard_normal((rows, columns)), rng).astype(np.float32) for make in TRAINED]
    assert [transforms.recognize(each) for each in weights] == [None] * len(TRAINED)


@given(st.lists(st.integers(1, 9), max_size=4), st.sampled_from([0, 1, np.nan, np.inf, 3e38]))
def test_odd_shapes_and_values_are_passed_over(shape, value):
    assert transforms.find_kind(np.full(shape, value, np.float32)) is None


def front_end():
    """Frames of sound to their log-mel spectrum and a trained layer."""
    b = Builder()
    x, basis = b.input((4, 128)), dft(128)
    parts = [
        b.dense(x, b.constant(np.float32(m)), name, False) for name, m in (("cos", basis.real), ("sin", basis.imag))
    ]
    power = b.op(Op.ADD, [b.op(Op.SQUARE, [part], part.shape) for part in parts], parts[0].shape, "Add")
    bands = b.dense(power, b.constant(np.float32(mel(24, 65))), "mel", b.constant(np.full(24, 1e-5, np.float32)))
    return b.build(b.dense(b.op(Op.LOG, [bands], bands.shape), 64, "trained"))


def test_a_front_end_stays_precise_without_the_check_unless_a_rule_names_it():
    model, tone = front_end(), [np.float32(np.sin(0.3 * np.arange(512)).reshape(4, 128))]
    result = quantizer.quantize(model, check=False)
    assert ["fixed transform" in layer.reason for layer in result.plan] == [True, True, True, False]
    assert litert.agreement(model, result.to_bytes(), tone) > 35
    forced = quantizer.quantize(model, check=False, recipe=[{"match": ["cos", "sin"], "scheme": "hybrid"}])
    assert litert.agreement(model, forced.to_bytes(), tone) < 15


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("name", ["Hadamard", "a permutation"])
def test_a_matrix_of_one_magnitude_is_stored_small_and_exactly(name, bits):
    b = Builder()
    model = b.build(b.dense(b.input((1, 64)), b.constant(np.float32(FIXED[name]))))
    result = quantizer.quantize(model, bits=bits, check=False)
    assert result.bytes_after < 0.4 * len(model) and litert.agreement(model, result.to_bytes()) > 100


def test_an_onnx_convolution_by_a_dft_stays_float():
    basis, feeds = np.float32(stacked(dft(128)))[:, None], {"x": onnx_graphs.normal(1, 1, 512)}
    model = onnx_graphs.model([onnx_graphs.node("Conv", ["x", "w"], ["y"], strides=[64])], feeds, w=basis)
    assert "fixed transform" in quantizer.quantize(model, check=False).plan[0].reason


@pytest.mark.parametrize("path", corpus.models("real"))
def test_no_trained_weight_of_the_corpus_is_taken_for_one(path):
    weights = [weight for layer in open_model(path).layers for weight in layer.weights]
    assert [weight.name for weight in weights if transforms.recognize(weight.load())] == []

import wave

import numpy as np
import pytest
from scipy.io import wavfile

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from support.metadata import audio, classifier, metadata_bytes
from support.samples import load, samples_for, stacked

TONE = 0.5 * np.sin(np.arange(1600) / 7)
MODEL = classifier((1, 1600))


def record(path, values=TONE, rate=16000):
    path.parent.mkdir(exist_ok=True)
    wavfile.write(path, rate, values.astype(np.float32))


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_pcm_of_any_width_runs_from_minus_one_to_one(width, channels, tmp_path):
    codes = np.rint(TONE * 2 ** (8 * width - 1)).astype("<i8").repeat(channels) + 128 * (width == 1)
    with wave.open(str(tmp_path / "a.WAV"), "wb") as file:
        file.setparams((channels, width, 16000, 0, "NONE", ""))
        file.writeframes(codes.view(np.uint8).reshape(-1, 8)[:, :width].tobytes())
    samples = load(tmp_path, MODEL)
    np.testing.assert_allclose(stacked(samples)[0, 0], TONE, atol=max(2.0 ** (-8 * width), 1e-7))
    assert not samples.warnings


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((None, None), "f4", TONE[None]),
        ((None, 1600, 1), "f4", TONE[None, :, None]),
        ((1, 2, 1600), "f4", [[TONE * 1.5, TONE / 2]]),
        ((1600,), "i2", np.rint(TONE * 32768)),
    ],
)
def test_the_layout_follows_the_input(shape, dtype, expected, tmp_path):
    wavfile.write(tmp_path / "a.wav", 16000, np.stack([TONE * 1.5, TONE / 2], axis=1))
    port = Port("x", "x", tuple(n or 1 for n in shape), tuple(n is None for n in shape), np.dtype(dtype))
    np.testing.assert_array_equal(stacked(samples_for(tmp_path, [port]))[0], np.array(expected, dtype), strict=True)


def test_a_wrong_length_is_fitted_and_named(tmp_path):
    record(tmp_path / "no/a.wav", TONE[:1000])
    record(tmp_path / "yes/a.wav", np.tile(TONE, 2))
    record(tmp_path / "yes/b.wav")
    samples = load(tmp_path, MODEL)
    np.testing.assert_allclose(stacked(samples)[:, 0], [np.pad(TONE[:1000], (0, 600)), TONE, TONE], atol=1e-7)
    assert [sample.label for sample in samples] == [0, 1, 1]
    assert "takes 1,600 samples, unlike 2 of 3 file(s)" in samples.warnings[0]


@pytest.mark.parametrize(
    ("clips", "model", "message"),
    [
        ([(1600, 8000)], classifier((1, 1600), metadata=metadata_bytes(audio(16000))), "metadata says 16,000 Hz"),
        ([(1600, 16000), (1600, 16000), (1600, 8000)], MODEL, r"2\.wav.*8,000 Hz.*the others have 16,000 Hz"),
        ([(4410, 44100)], MODEL, "At 16,000 Hz that would fit"),
        ([(1600, 16000)], classifier((1, 49, 10, 1)), "not one waveform.*--preprocess"),
        ([(0, 16000)], MODEL, "holds no sound"),
    ],
    ids=["metadata", "mixed", "by length", "features", "empty"],
)
def test_what_does_not_fit_is_refused(clips, model, message, tmp_path):
    for number, (length, rate) in enumerate(clips):
        record(tmp_path / f"{number}.wav", np.zeros(length), rate)
    with pytest.raises(DataError, match=message):
        load(tmp_path, model)


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"RIFF\0\0")
    with pytest.raises(DataError, match=r"cannot read .*a\.wav"):
        load(tmp_path, MODEL)


def test_a_stream_is_cut_into_steps(tmp_path):
    record(tmp_path / "a.wav")
    samples = load(tmp_path / "a.wav", classifier((1, 500)), stateful=True)
    np.testing.assert_allclose(stacked(samples).ravel(), TONE[:1500], atol=1e-7)

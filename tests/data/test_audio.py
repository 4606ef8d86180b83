import os
import sys
import wave

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import wavfile

import quantizer
from quantize_model.main import cli
from quantizer import DataError, OptionError
from quantizer.core.model import Port
from support import onnx_graphs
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
        ([(1600, 16000), (1600, 16000), (1600, 8000)], MODEL, r"16,000 Hz.*2\.wav.*8,000 Hz.*give --sample-rate"),
        ([(4410, 44100)], MODEL, "give --sample-rate 16000 if it takes that rate, or else --sample-rate 44100"),
        ([(1600, 16000)], classifier((1, 49, 10, 1)), "not one waveform.*--preprocess"),
        ([(0, 16000)], MODEL, "holds no sound"),
    ],
    ids=["mixed", "by length", "features", "empty"],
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


def tone(rate, seconds=0.1, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def snr(expected, actual):
    """The first and last hundred samples are left out, where a filter or a codec starts and stops."""
    return onnx_graphs.snr(*(np.float32(each).ravel()[100:-100] for each in (expected, actual)))


def passing_on(format, rate=None):
    """A model whose output is its input of 1,600 samples."""
    if format == "tflite":
        return classifier((1, 1600), 1600, metadata=rate and metadata_bytes(audio(rate)))
    model = onnx_graphs.model(
        [onnx_graphs.node("Identity", ["x"], ["scores"])], {"x": np.zeros((1, 1600), "f4")}, ["scores"]
    )
    if rate:
        model.metadata_props.add(key="sample_rate", value=str(rate))
    return model.SerializeToString()


@pytest.mark.parametrize(("suffix", "least_db"), [("wav", 50), ("flac", 50), ("mp3", 20), ("ogg", 20)])
def test_every_format_is_read_at_the_models_rate(suffix, least_db, tmp_path):
    soundfile.write(tmp_path / f"a.{suffix}", tone(48000), 48000)
    samples = load(tmp_path, MODEL, sample_rate=16000)
    assert snr(tone(16000), stacked(samples)) > least_db
    assert not samples.warnings and not samples.notes


RATES = st.sampled_from([8000, 11025, 16000, 22050, 44100, 48000, 96000])


@given(stored=RATES, wanted=RATES, hertz=st.integers(100, 2000), stateful=st.booleans())
def test_a_tone_keeps_its_pitch_between_any_rates(tmp_path_factory, stored, wanted, hertz, stateful):
    record(path := tmp_path_factory.mktemp("tone") / "a.wav", tone(stored, 0.5, hertz), stored)
    fed = stacked(load(path, MODEL, sample_rate=wanted, stateful=stateful))
    assert len(fed) == (wanted // 2 // 1600 if stateful else 1)
    assert snr(tone(wanted, 0.5, hertz)[: fed.size], fed) > 50


def test_what_the_models_rate_cannot_hold_is_filtered_out(tmp_path):
    record(tmp_path / "a.wav", tone(48000) + tone(48000, hertz=15000), 48000)
    assert snr(tone(16000), stacked(load(tmp_path, MODEL, sample_rate=16000))) > 50


@pytest.mark.parametrize("format", ["tflite", "onnx"])
@pytest.mark.parametrize(("recorded", "option"), [(16000, ""), (None, "--sample-rate 16000")])
def test_mixed_rates_all_become_the_models(format, recorded, option, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").write_bytes(passing_on(format, recorded))
    for rate in (8000, 16000, 44100):
        record(tmp_path / f"sounds/{rate}.wav", tone(rate), rate)
    result = CliRunner().invoke(cli, f"run ./model --data sounds -o out.npz {option}")
    assert (result.exit_code, result.stderr) == (0, "") and "Hz" not in result.stdout
    assert [snr(tone(16000), row) > 50 for row in np.load("out.npz")["scores"]] == [True] * 3


@pytest.mark.parametrize("length", [800, 3200, 1600 * 16000 // 11025])
def test_clips_at_16_khz_of_another_length_are_fitted(length, tmp_path):
    record(tmp_path / "a.wav", values := np.resize(TONE, length))
    np.testing.assert_allclose(stacked(load(tmp_path, MODEL)).ravel(), np.pad(values, (0, 1600))[:1600], atol=1e-7)


@pytest.mark.parametrize("command", ["./model -o out", "diff ./model ./model", "run ./model -o out.npz"])
def test_every_command_names_the_rate_that_it_assumed(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").write_bytes(MODEL)
    record(tmp_path / "a.wav", tone(48000, 0.5), 48000)
    line = f"{command} --data a.wav --stateful"
    assert "own 48,000 Hz" in CliRunner().invoke(cli, line).stdout
    told = CliRunner().invoke(cli, f"{line} --sample-rate 16000")
    assert told.exit_code == 0 and "Hz" not in told.output


def test_rates_are_not_mixed_across_paths_either(tmp_path):
    record(first := tmp_path / "a.wav")
    record(second := tmp_path / "b.wav", -TONE, 8000)
    for data in ({"data": [first, second]}, {"data": first, "eval_data": second}):
        with pytest.raises(DataError, match=r"b\.wav has sound at 8,000 Hz.*16,000 Hz; give --sample-rate"):
            quantizer.quantize(MODEL, **data)
        assert quantizer.quantize(MODEL, sample_rate=16000, **data).bytes_after


@pytest.mark.parametrize(("rate", "cause"), [(48000, "metadata says that it takes 16,000 Hz"), (16, "100 or more")])
def test_a_rate_that_cannot_be_the_models_is_refused(rate, cause, tmp_path):
    record(tmp_path / "a.wav")
    with pytest.raises(OptionError, match=cause):
        load(tmp_path, passing_on("onnx", 16000), sample_rate=rate)


def test_an_absurd_rate_in_a_header_is_refused(tmp_path):
    record(tmp_path / "a.wav", rate=999_999_937)
    with pytest.raises(DataError, match="over the limit"):
        stacked(load(tmp_path, MODEL, sample_rate=16000))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_need_not_be_unicode(tmp_path):
    record(tmp_path / os.fsdecode(b"caf\xe9.wav"))
    np.testing.assert_allclose(stacked(load(tmp_path, MODEL)).ravel(), TONE, atol=1e-7)

"""A folder of sound files as samples for a model that takes a waveform."""

import math
import os
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from quantizer.data.feeds import shape_text
from quantizer.data.layouts import USUAL_RATE, fixed_sizes
from quantizer.data.options import model_rate
from quantizer.data.processors import sound_processor
from quantizer.data.readers.metadata_files import with_annotations
from quantizer.data.readers.request import MAX_SAMPLES, ReadRequest, too_many
from quantizer.data.samples import Sample, Samples
from quantizer.numerics import Array

SUFFIXES = (".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus")
_USUAL_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)
#: The resampler's memory grows with both rates and with its result, and a damaged header can give any rate.
_HIGHEST_RATE, _MOST_FRAMES = 1_000_000, 1 << 28
_FILTER_FRAMES = 16  # at the lower rate; the resampler's filter looks 10 ahead


@dataclass(frozen=True, slots=True)
class _Clip:
    path: Path
    rate: int
    length: int

    def length_at(self, rate: int) -> int:
        return -(-self.length * rate // self.rate)

    def __str__(self) -> str:
        return f"{str(self.path)!r} ({self.length:,} samples at {self.rate:,} Hz)"


@dataclass(frozen=True, slots=True)
class _Layout:
    length: int | None  # None where the input takes any
    channels: int
    is_channels_first: bool
    shape: tuple[int, ...]  # with -1 for time


def read_folder(folder: Path, files: Sequence[Path], request: ReadRequest) -> Samples:
    """A sample for each file. For a stream, each file is cut into as many steps as it fills."""
    clips = [_Clip(path, rate, len(sound)) for path in files for sound, rate in [_read(path, "int16")]]
    return _by_processor(folder, clips, request) or _as_waveforms(folder, clips, request)


def _by_processor(folder: Path, clips: Sequence[_Clip], request: ReadRequest) -> Samples | None:
    """Return the features that the model's own settings give, unless it has none that fit its inputs.

    A file that is longer than the model's window is cut into several samples, as an application would cut it.
    """
    options, inputs = request.options, request.inputs_among()
    if options.stateful or not (processor := sound_processor(options.export)):
        return None
    request.used.add("sample_rate")
    rate, length = model_rate(processor.rate, options.sample_rate) or 0, processor.length
    starts = {clip: range(0, max(clip.length_at(rate) - rate, 1), length or _MOST_FRAMES) for clip in clips}
    pieces = [(clip, start) for clip in clips for start in starts[clip]]
    if processor.feeds(_resampled(clips[0], rate, length)[:length].mean(axis=1), inputs) is None:
        return None

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        opened = None
        for clip, start in (pieces[index] for index in indices):
            if clip is not opened:
                opened, waveform = clip, _resampled(clip, rate, None).mean(axis=1)
            if (fed := processor.feeds(waveform[start:][:length], inputs)) is None:
                raise DataError(f"the model's preprocessor gives {clip} a shape that the model does not take")
            name = clip.path.relative_to(folder).as_posix() + (f"#{start // rate}s" if starts[clip][1:] else "")
            yield request.sample(fed, None, name, repr(str(clip.path)))

    samples = request.samples(str(folder), len(pieces), read)
    samples = replace(samples, notes=(f"Sound was prepared by the settings in {options.export.folder}.",))
    samples = with_annotations(samples, folder, [clip.path for clip, _ in pieces], request)
    cut = {index for index, (clip, _) in enumerate(pieces) if starts[clip][1:]}
    return _without_references(samples, cut) if cut and request.takes_references else samples


def _without_references(samples: Samples, cut: Container[int]) -> Samples:
    """A file's transcription is not that of any one piece of it."""

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for index, sample in zip(indices, samples.read(indices), strict=True):
            yield replace(sample, reference=None) if index in cut else sample

    return replace(samples, read=read)


def _as_waveforms(folder: Path, clips: Sequence[_Clip], request: ReadRequest) -> Samples:
    port = request.only_input(f"{folder} holds audio")
    layout = _layout(port, folder)
    step = layout.length if request.options.stateful else None
    request.used.add("sample_rate")
    known = model_rate(request.metadata.of(port).sample_rate, request.options.sample_rate)
    rate = known or _rate_of_files(clips, None if step else layout.length)
    counts = [max(clip.length_at(rate) // step, 1) if step else 1 for clip in clips]
    if sum(counts) > MAX_SAMPLES:
        raise too_many(str(folder))
    pieces = [(clip, n * (step or 0)) for clip, count in zip(clips, counts, strict=True) for n in range(count)]

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        opened = None
        for clip, start in (pieces[index] for index in indices):
            if clip is not opened:
                opened, waveform = clip, _resampled(clip, rate, None if step else layout.length)
            values = _fitted(waveform[start:], layout, port)
            name = clip.path.relative_to(folder).as_posix() + (f"#{start // step}" if step else "")
            yield request.sample({port: values}, None, name, repr(str(clip.path)))

    warnings = []
    if layout.length and not step and (wrong := [clip for clip in clips if clip.length_at(rate) != layout.length]):
        warnings.append(
            f"input {port.name!r} takes {layout.length:,} samples, unlike {len(wrong)} of {len(clips)} file(s), "
            f"such as {wrong[0]}. They were cut or padded with silence to {layout.length / rate:.3g} s"
        )
    samples = request.samples(str(folder), len(pieces), read, warnings)
    if not known:
        note = f"Sound was fed at the files' own {rate:,} Hz. If the model takes another rate, give --sample-rate."
        samples = replace(samples, notes=(note,), assumed_rates={request.entry.signature: rate})
    return with_annotations(samples, folder, [clip.path for clip, _ in pieces], request)


def _layout(port: Port, folder: Path) -> _Layout:
    sizes = fixed_sizes(port)
    if len(sizes) > 1 and sizes[0] is None and any(size not in (1, 2) for size in sizes[1:]):
        sizes[0] = 1  # the batch
    axes = [size for size in sizes if size != 1]
    times = [size for size in axes if size != 2]
    if len(times) != 1 or len(axes) > 2:
        raise DataError(
            f"{folder} holds audio, but input {port.name!r} of shape {shape_text(port)} is not one waveform; "
            "if it takes features such as a spectrogram, put its preprocessor_config.json beside it, "
            "or compute them with --preprocess"
        )
    return _Layout(times[0], len(axes), axes[0] == 2, tuple(size if size in (1, 2) else -1 for size in sizes))


def _read(path: Path, dtype: str, frames: int = -1) -> tuple[Array, int]:
    """Return a file's sound as (time, channels), and its rate."""
    import soundfile

    try:
        name = path if os.name == "nt" else os.fsencode(path)  # soundfile refuses a name that is not valid Unicode
        sound, rate = soundfile.read(name, frames, dtype=dtype, always_2d=True)
    except (soundfile.SoundFileError, ValueError, MemoryError) as error:  # a damaged header can give any length
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise DataError(f"cannot read {str(path)!r}: {cause}; remove or replace it") from error
    if not sound.size:
        raise DataError(f"{str(path)!r} holds no sound; remove or replace it")
    return sound, rate


def _rate_of_files(clips: Sequence[_Clip], length: int | None) -> int:
    """Return the rate to feed a model whose own is unknown, unless the files themselves put it in doubt."""
    first = clips[0]
    if other := next((clip for clip in clips if clip.rate != first.rate), None):
        raise DataError(f"{first} and {other} differ in rate; give --sample-rate with the one that the model takes")
    # A clip at the usual rate that is twice too long is far likelier than a model that takes half that rate.
    if length and first.rate != USUAL_RATE and all(clip.length != length for clip in clips):
        for rate in set(_USUAL_RATES) - {first.rate}:
            if math.isclose(first.length_at(rate), length, rel_tol=1e-3):
                raise DataError(
                    f"the model takes {length:,} samples, which {first} would be at {rate:,} Hz; "
                    f"give --sample-rate {rate} if it takes that rate, or else --sample-rate {first.rate}"
                )
    return first.rate


def _resampled(clip: _Clip, rate: int, length: int | None) -> Array:
    """Return the sound at `rate`, from -1 to 1. With a `length`, little more than that is decoded."""
    frames = clip.length if length is None else (length + _FILTER_FRAMES) * clip.rate // rate + _FILTER_FRAMES
    sound = _read(clip.path, "float64", frames)[0]
    if clip.rate == rate:
        return sound
    if max(clip.rate, rate) > _HIGHEST_RATE or sound.size * rate > _MOST_FRAMES * clip.rate:
        limit = f"{_HIGHEST_RATE:,} Hz or {_MOST_FRAMES:,} samples"
        raise DataError(f"resampling {clip} to {rate:,} Hz is over the limit of {limit}")
    from scipy.signal import resample_poly

    return np.asarray(resample_poly(sound, rate, clip.rate))


def _fitted(sound: Array, layout: _Layout, port: Port) -> Array:
    """Return the sound in the input's shape, and over its whole range if it takes 8- or 16-bit PCM."""
    values = sound[: layout.length]
    if values.shape[1] != layout.channels:
        values = values.mean(axis=1, keepdims=True).repeat(layout.channels, axis=1)
    values = np.pad(values, ((0, (layout.length or len(values)) - len(values)), (0, 0)))
    if port.dtype.kind in "iu" and not port.quantization:
        half = 128 if port.dtype.itemsize == 1 else 32768
        values = np.rint(values * half).clip(-half, half - 1) + half * (port.dtype.kind == "u")
    return (values.T if layout.is_channels_first else values).reshape(layout.shape)

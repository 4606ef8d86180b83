"""A folder of WAV files as samples for a model that takes a waveform."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from quantizer.data.feeds import shape_text
from quantizer.data.layouts import fixed_sizes
from quantizer.data.readers.class_folders import labelled_by_folder
from quantizer.data.readers.request import MAX_SAMPLES, Request, too_many
from quantizer.data.samples import Sample, Samples
from quantizer.numerics import Array

SUFFIXES = (".wav", ".wave")
_USUAL_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)


@dataclass(frozen=True, slots=True)
class _Clip:
    path: Path
    rate: int
    length: int

    def __str__(self) -> str:
        return f"{str(self.path)!r} ({self.length:,} samples at {self.rate:,} Hz)"


@dataclass(frozen=True, slots=True)
class _Layout:
    length: int | None  # None where the input takes any
    channels: int
    is_channels_first: bool
    shape: tuple[int, ...]  # with -1 for time


def read_folder(folder: Path, files: Sequence[Path], request: Request) -> Samples:
    """A sample for each file. For a stream, each file is cut into as many steps as it fills."""
    port = request.only_input(f"{folder} holds audio")
    layout = _layout(port, folder)
    clips = [_Clip(path, rate, len(waveform)) for path in files for rate, waveform in [_read(path)]]
    _check_rates(clips, request.metadata.of(port).sample_rate)
    step = layout.length if request.options.stateful else None
    counts = [max(clip.length // step, 1) if step else 1 for clip in clips]
    if sum(counts) > MAX_SAMPLES:
        raise too_many(str(folder))
    pieces = [(clip.path, n * (step or 0)) for clip, count in zip(clips, counts, strict=True) for n in range(count)]

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        opened = None
        for path, start in (pieces[index] for index in indices):
            if path != opened:
                opened, waveform = path, _read(path)[1]
            values = _fitted(waveform[start:], layout, port)
            name = path.relative_to(folder).as_posix() + (f"#{start // step}" if step else "")
            yield request.sample({port: values}, None, name, repr(str(path)))

    misfits = [] if step else _length_warnings(clips, layout.length, port, request.metadata.of(port).sample_rate)
    samples = request.samples(str(folder), len(pieces), read, misfits)
    return labelled_by_folder(samples, folder, [path for path, _ in pieces], request)


def _layout(port: Port, folder: Path) -> _Layout:
    sizes = fixed_sizes(port)
    if len(sizes) > 1 and sizes[0] is None and any(size not in (1, 2) for size in sizes[1:]):
        sizes[0] = 1  # the batch
    axes = [size for size in sizes if size != 1]
    times = [size for size in axes if size != 2]
    if len(times) != 1 or len(axes) > 2:
        raise DataError(
            f"{folder} holds audio, but input {port.name!r} of shape {shape_text(port)} is not one waveform; "
            "if it takes features such as a spectrogram, compute them with --preprocess"
        )
    return _Layout(times[0], len(axes), axes[0] == 2, tuple(size if size in (1, 2) else -1 for size in sizes))


def _read(path: Path) -> tuple[int, Array]:
    """The rate, and (time, channels) as they are stored."""
    from scipy.io import wavfile

    try:
        with warnings.catch_warnings(action="ignore"):  # of chunks that hold no sound, such as an editor's tags
            rate, waveform = wavfile.read(path)
    except Exception as error:  # SciPy has no one error for damage
        raise DataError(f"cannot read {str(path)!r}: {error}; save it as PCM or float WAV, or remove it") from error
    if not waveform.size or not rate:
        raise DataError(f"{str(path)!r} holds no sound; remove or replace it")
    return rate, waveform.reshape(len(waveform), -1)


def _check_rates(clips: Sequence[_Clip], recorded: int | None) -> None:
    wanted = recorded or Counter(clip.rate for clip in clips).most_common(1)[0][0]
    if wrong := [clip for clip in clips if clip.rate != wanted]:
        reason = "the model's metadata says" if recorded else "the others have"
        raise DataError(
            f"{len(wrong)} file(s) have the wrong rate, such as {wrong[0]}: {reason} {wanted:,} Hz; resample them"
        )


def _length_warnings(clips: Sequence[_Clip], length: int | None, port: Port, recorded: int | None) -> list[str]:
    wrong = [clip for clip in clips if clip.length != length]
    if length is None or not wrong:
        return []
    found = (
        f"input {port.name!r} takes {length:,} samples, unlike {len(wrong)} of {len(clips)} file(s), such as {wrong[0]}"
    )
    if recorded is None and len(wrong) == len(clips):
        rate = length * wrong[0].rate / wrong[0].length
        if usual := next((each for each in _USUAL_RATES if math.isclose(rate, each, rel_tol=1e-3)), None):
            raise DataError(f"{found}. At {usual:,} Hz that would fit: resample the files, or else cut or pad them")
        return [f"{found}. They were cut or padded with silence; check that the model takes {wrong[0].rate:,} Hz"]
    return [f"{found}. They were cut or padded with silence"]


def _fitted(stored: Array, layout: _Layout, port: Port) -> Array:
    """From -1 to 1, or over the whole range of an input that takes 8- or 16-bit PCM."""
    values = stored[: layout.length].astype(np.float64)
    if stored.dtype.kind in "iu":  # SciPy aligns 24 bits to the top of 32, and only 8 bits are unsigned
        half = 2.0 ** (8 * stored.dtype.itemsize - 1)
        values = values / half - (stored.dtype.kind == "u")
    if values.shape[1] != layout.channels:
        values = values.mean(axis=1, keepdims=True).repeat(layout.channels, axis=1)
    values = np.pad(values, ((0, (layout.length or len(values)) - len(values)), (0, 0)))
    if port.dtype.kind in "iu" and not port.quantization:
        half = 128 if port.dtype.itemsize == 1 else 32768
        values = np.rint(values * half).clip(-half, half - 1) + half * (port.dtype.kind == "u")
    return (values.T if layout.is_channels_first else values).reshape(layout.shape)

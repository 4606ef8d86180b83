"""Log-mel spectrograms of generated sound."""

import numpy as np
from numpy.random import Generator

from quantizer.data.generators.waveforms import waveform
from quantizer.numerics import Array

_WINDOW, _HOP = 512, 160
_MOST_FRAMES = 1000  # ten seconds at 16 kHz. A longer window ends in silence, as a padded clip does
_RANGE = 18.4  # 80 dB in nats, below which front ends clamp the levels
_MEL_BEND = 700 / 8000  # the share of the spectrum below which the mel scale is about linear


def spectrogram(rng: Generator, frames: int, bands: int) -> Array:
    """Return (frames, bands), with a mean of 0 and a deviation of up to 1, since the model's units are unknown."""
    sound = waveform(rng, _WINDOW + _HOP * (min(frames, _MOST_FRAMES) - 1))
    pieces = np.lib.stride_tricks.sliding_window_view(sound, _WINDOW)[::_HOP]
    power = np.abs(np.fft.rfft(pieces * np.hanning(_WINDOW))) ** 2
    edges = _MEL_BEND * (np.geomspace(1, 1 + 1 / _MEL_BEND, bands + 1) - 1) * (_WINDOW // 2)
    levels = np.log(np.add.reduceat(power, edges[:-1].astype(int), axis=1) + 1e-10)
    floor = max(levels.min(), levels.max() - _RANGE)
    levels = np.pad(np.maximum(levels, floor), ((0, frames - len(levels)), (0, 0)), constant_values=floor)
    return np.asarray(rng.uniform(0.3, 1) * (levels - levels.mean()) / (levels.std() or 1), np.float32)

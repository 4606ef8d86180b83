"""Sound with a wide dynamic range. White noise would hide the error that a loud tone leaks into quiet bands."""

import numpy as np
from numpy.random import Generator

from quantizer.data.layouts import USUAL_RATE, stretch
from quantizer.numerics import Array

_VOICES, _HARMONICS = 3, 8
#: Pitches in radians a sample: 80 Hz to 2 kHz at 16 kHz.
_LOWEST, _HIGHEST = 0.03, 0.8
_SYLLABLE = 2500  # samples at 16 kHz between changes of pitch and loudness
#: One sound in eight has a hiss about as loud as its tones, like rain or an "s". Otherwise, weights that are calibrated
#: on these sounds push their error into the high bands, which tones leave empty.
_RARE_HISS, _LOUD_HISS = -2 - 1.5 / 8, 0.3


def waveform(rng: Generator, length: int, rate: int = USUAL_RATE) -> Array:
    """Gliding harmonic tones that swell and fade over 40 dB, above a hiss. From -1 to 1."""
    knots = np.linspace(0, length, length // round(_SYLLABLE * stretch(rate)) + 2)

    def wandering(values: Array) -> Array:
        return np.interp(np.arange(length), knots, values)

    hiss = rng.uniform(-3.5, -2)
    sound = (_LOUD_HISS if hiss > _RARE_HISS else 10**hiss) * rng.standard_normal(length)
    for _ in range(_VOICES):
        pitch = _LOWEST * (_HIGHEST / _LOWEST) ** rng.random() * wandering(rng.uniform(0.9, 1.1, len(knots)))
        pitch /= stretch(rate)
        phase, loudness = np.cumsum(pitch), 10 ** wandering(rng.uniform(-2, 0, len(knots)))
        orders = np.arange(1, min(_HARMONICS, np.pi / pitch.max(initial=1e-9)))  # below half the sampling rate
        for order, level in zip(orders, orders ** -rng.uniform(1, 3), strict=True):
            sound += level * loudness * np.sin(order * phase + rng.uniform(0, 2 * np.pi))
    scaled: Array = sound * (10 ** rng.uniform(-1, 0) / np.abs(sound).max(initial=1e-9))
    return scaled.astype(np.float32)

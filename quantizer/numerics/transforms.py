"""Telling fixed transforms, such as a DFT or a mel matrix, from trained weights by their values.

Training leaves noise in every weight, so a trained layer loses little to the noise of rounding. A fixed transform is
exact, and what follows it relies on that: the error of a rounded DFT leaks each loud tone into every quiet bin.

A model may have thousands of weights, so `probe` and `may_be_fixed` first reject most from 64 values each.
"""

from collections.abc import Iterator

import numpy as np

from quantizer.numerics import Array

FOURIER = "a Fourier-like basis"
PROBE_LENGTH = 32
#: How many of a matrix's lines are examined, and how many must be other than zero.
_LINES, _FEWEST_LINES = 24, 4
#: The share of lines that must show a trait. The first and last filters of a bank are often special.
_MOST = 0.8
#: A line has a stop band if a quarter of its spectrum lies this far below its mean power, which is about where the
#: noise of int8 rounding lies.
_STOP_BAND = 1e-5
#: The same for a probe, which only has to tell smooth values from noise. Noise gives about 0.3.
_SMOOTH = 2e-3
#: Values this close, relative to the line's largest, are equal. It allows for storage as float16.
_TOLERANCE = 2e-3
#: A longer line is not read: it is an embedding table's column, not a filter.
_LONGEST_LINE = 1 << 16


def probe(values: Array) -> Array:
    """A short stretch of one row and one of a column, as (2, PROBE_LENGTH)."""
    width = next((length for length in reversed(values.shape) if length > 1), 1)
    height = values.size // width
    # A third of the way in is away from a window's ends, and from the seam between stacked cosines and sines.
    row, column = (length // 3 // PROBE_LENGTH * PROBE_LENGTH for length in (height, width))
    start = height // 3 * width + column
    along = values.flat[start : start + PROBE_LENGTH]
    down = values.flat[row * width + width // 3 : (row + PROBE_LENGTH) * width : width]
    whole = [stretch for stretch in (along, down) if len(stretch) == PROBE_LENGTH] or [np.zeros(PROBE_LENGTH)]
    return np.array([whole[0], whole[-1]], np.float32)


def may_be_fixed(probes: Array) -> Array:
    """For each of several probes, whether it is unlike noise: it is smooth, or repeats values (zeros among them)."""
    with np.errstate(all="ignore"):
        repeats = (np.diff(np.sort(np.abs(probes))) == 0).mean(-1) >= 0.25
        found: Array = (repeats | (_floor(_spectrum(probes)) < _SMOOTH)).any(-1)
    return found


def find_kind(values: Array) -> str | None:
    """Both steps, for a single weight."""
    return recognize(values) if values.size and may_be_fixed(probe(values)) else None


def recognize(values: Array) -> str | None:
    """What kind of fixed transform the values are, whichever of their axes runs along its filters."""
    for lines in _line_sets(values):
        peaks = np.abs(lines).max(1, keepdims=True)
        if not np.isfinite(peaks).all():
            return None
        lines = lines[peaks[:, 0] > 0] / peaks[peaks[:, 0] > 0]
        # Lines that are all alike are a placeholder's constant or ramp.
        if len(lines) >= _FEWEST_LINES and _mostly(np.abs(np.diff(lines, axis=0)).max(1) > 0.1, 0.5):
            for kind, is_kind in _KINDS:
                if is_kind(lines):
                    return kind
    return None


def has_one_magnitude(values: Array) -> bool:
    """Whether all values but the zeros are equally large, so that integer codes hold them exactly."""
    magnitudes = np.abs(values[values != 0])
    return bool(magnitudes.size and magnitudes.min() == magnitudes.max())


def _line_sets(values: Array) -> Iterator[Array]:
    """Some lines in each direction that filters are stored in, as (lines, length)."""
    shape = [length for length in values.shape if length > 1]
    if len(shape) < 2:
        return
    for width in dict.fromkeys([values.size // shape[0], shape[-1]]):
        height = values.size // width
        if 8 <= width <= _LONGEST_LINE:
            yield np.array([values.flat[row * width : (row + 1) * width] for row in _spread(height)], np.float64)
        if 8 <= height <= _LONGEST_LINE:
            yield np.array([values.flat[column::width] for column in _spread(width)], np.float64)


def _spread(count: int) -> list[int]:
    """Positions in neighbouring pairs, since only its neighbours overlap a short filter."""
    firsts = np.linspace(0, count - 2, _LINES // 2).astype(int)
    return sorted({*firsts.tolist(), *(firsts + 1).tolist()})


def _mostly(holds: Array, share: float = _MOST) -> bool:
    return bool(holds.mean() >= share)


def _spectrum(lines: Array) -> Array:
    """Power by frequency, under a taper whose own leakage is 92 dB down (Blackman and Harris's)."""
    angle = 2 * np.pi * (np.arange(lines.shape[-1]) + 0.5) / lines.shape[-1]
    taper = 0.35875 - 0.48829 * np.cos(angle) + 0.14128 * np.cos(2 * angle) - 0.01168 * np.cos(3 * angle)
    power: Array = np.abs(np.fft.rfft(lines * taper)) ** 2
    return power


def _floor(power: Array) -> Array:
    """The lower quartile of each spectrum, over its mean."""
    floor: Array = np.sort(power)[..., power.shape[-1] // 4] / power.mean(-1)
    return floor


def _is_band_pass(lines: Array) -> bool:
    """Windowed sinusoids (DFT, DCT, DST, MDCT, constant Q and their inverses), sincs and wavelets."""
    used = np.flatnonzero(lines.any(0))
    lines = lines[:, used[0] : used[-1] + 1]  # a short window is padded with zeros
    if lines.shape[1] < PROBE_LENGTH:
        return False
    power = _spectrum(lines)
    return _mostly(_floor(power) < _STOP_BAND) and len(set(power.argmax(1).tolist())) >= _FEWEST_LINES - 1


def _is_selection(lines: Array) -> bool:
    """Identity, permutation and nearest-neighbour resampling."""
    return bool((np.count_nonzero(lines, axis=1) == 1).all()) and _mostly(np.diff(np.abs(lines).argmax(1)) != 0, 0.5)


def _is_bank_of_bumps(lines: Array) -> bool:
    """Mel, Bark and ERB weights, and linear resampling: each line rises from about zero to one peak, and falls."""
    peaks = lines.argmax(1)
    slopes = np.diff(lines) * np.where(np.arange(lines.shape[1] - 1) < peaks[:, None], 1, -1)
    is_bump = (slopes >= -_TOLERANCE).all(1) & (np.abs(lines.min(1)) < 0.1)
    return _mostly(is_bump) and len(set(peaks.tolist())) >= _FEWEST_LINES


def _is_banded_resampling(lines: Array) -> bool:
    """Cubic and Lanczos resampling: short runs that move along the diagonal, each a peak with small side lobes."""
    used = lines != 0
    spans = lines.shape[1] - used[:, ::-1].argmax(1) - used.argmax(1)
    is_short_peak = (spans <= lines.shape[1] // 4) & (lines.sum(1) > 0.5 * np.abs(lines).sum(1)) & (lines.min(1) > -0.4)
    return _mostly(is_short_peak, 1) and _mostly(np.diff(lines.argmax(1)) >= 0, 1)


def _is_mirrored(lines: Array) -> bool:
    """Linear-phase filters, and short or two-dimensional cosine bases: each line mirrors itself, up to sign."""
    if lines.shape[1] < 16:  # or binary weights would be mirrored by chance
        return False
    errors = [np.abs(lines + sign * lines[:, ::-1]).max(1) for sign in (1, -1)]
    return _mostly(np.minimum(*errors) < _TOLERANCE)


def _is_structured_basis(lines: Array) -> bool:
    """Hadamard and wavelet bases: orthogonal, from few distinct values. A random rotation is how weights start out."""
    products = np.abs(lines @ lines.T)
    overlaps = np.abs(lines) @ np.abs(lines).T
    pairs = np.triu(overlaps > 0, 1)
    repeats = (np.diff(np.sort(np.abs(lines))) < 1e-6).mean(1) >= 0.4
    is_orthogonal = (products[pairs] < 2 * _TOLERANCE * overlaps[pairs]).all()
    return bool(pairs.sum() >= _FEWEST_LINES and is_orthogonal and _mostly(repeats))


_KINDS = (
    ("a selection matrix", _is_selection),
    ("a mel-like filter bank", _is_bank_of_bumps),
    (FOURIER, _is_band_pass),
    ("an orthogonal basis", _is_structured_basis),
    ("a bank of symmetric filters", _is_mirrored),
    ("a resampling matrix", _is_banded_resampling),
)

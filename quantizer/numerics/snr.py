"""Signal, noise and the ratio between them."""

import math

import numpy as np

from quantizer.numerics import Array

SNR_LIMIT_DB = 200.0  # stands for infinity, which JSON cannot hold
POOR_DB = 20.0  # an error of a tenth of the signal; a result below it is called poor
_PIECE = 1 << 16  # values that stay in the processor's cache


def relative_noise(signal: float, noise: float) -> float:
    """Noise over signal. No noise is 0 whatever the signal; any noise on no signal is infinite."""
    if noise == 0:
        return 0.0
    return noise / signal if signal > 0 and noise < math.inf else math.inf


def decibels(relative: float) -> float:
    """The SNR of a relative noise, within the limit. NaN is the worst."""
    if relative == 0:
        return SNR_LIMIT_DB
    if not relative < math.inf:
        return -SNR_LIMIT_DB
    return max(-SNR_LIMIT_DB, min(SNR_LIMIT_DB, -10 * math.log10(relative))) + 0.0  # the sum turns -0.0 into 0.0


def snr_db(signal: float, noise: float) -> float:
    return decibels(relative_noise(signal, noise))


def comparable(expected: Array, actual: Array) -> tuple[Array, Array | None]:
    """Both flat and finite, in float64. The second is None if it has another size, a NaN, or an infinity that the
    first does not share: that is the worst result, whatever its other values are."""
    if expected.dtype.kind in "SUO":
        same = np.array_equal(expected, actual)
        return np.ones(1), np.ones(1) if same else None
    first, second = _real(expected), _real(actual)
    finite = np.isfinite(first)
    usable = first.size == second.size
    if not finite.all():
        usable = usable and bool((first[~finite] == second[~finite]).all())
        first, second = first[finite], second[finite] if usable else second
    return first, second if usable and np.isfinite(second).all() else None


def _real(array: Array) -> Array:
    flat = np.asarray(array).reshape(-1)
    return flat.astype(np.complex128).view(np.float64) if flat.dtype.kind == "c" else flat.astype(np.float64)


def energy(values: Array) -> float:
    # einsum, because BLAS may start threads for this and its sums would depend on how many.
    return float(np.einsum("i,i", values, values))


def energies(expected: Array, actual: Array) -> tuple[float, float]:
    """The sums of squares of the signal and of the error, which is infinite if the two are not `comparable`."""
    if expected.size > _PIECE and expected.size == actual.size:
        a, b = expected.reshape(-1), actual.reshape(-1)
        pieces = [energies(a[at : at + _PIECE], b[at : at + _PIECE]) for at in range(0, a.size, _PIECE)]
        return sum(piece[0] for piece in pieces), sum(piece[1] for piece in pieces)
    first, second = comparable(expected, actual)
    return energy(first), math.inf if second is None else energy(first - second)

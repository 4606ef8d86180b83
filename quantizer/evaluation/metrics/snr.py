"""Signal-to-noise ratio, which applies to any output."""

import math

import numpy as np

from quantizer.evaluation.metrics.base import STANDARD_ERRORS, Metric
from quantizer.numerics import Array
from quantizer.numerics.snr import energies, snr_db

#: The bound divides the noise by a root cubed, which reaches zero when one sample holds all the noise. So that root has
#: a floor, which caps the margin at 16 dB for 8 samples and at 7 dB from 32. On 24 quantized models, fresh samples then
#: cleared the bound from 91 to 94 times in 100.
_SMALLEST_ROOTS = {8: 0.3, 32: 0.6}
_FEWEST_CENTRED = 16  # values, of which the mean is then only a small part


class Snr(Metric):
    """Its terms are the energies of the signal and of the error."""

    name = "snr"

    def compare(self, expected: Array, actual: Array) -> tuple[float, float]:
        return energies(*self.aligned(expected, actual))

    def estimate(self, terms: Array) -> float:
        return snr_db(float(terms[:, 0].sum()), float(terms[:, 1].sum()))

    def lower_bound(self, terms: Array) -> float:
        count, (signal, noise) = len(terms), terms.sum(0)
        if not (0 < signal < math.inf and 0 < noise < math.inf):
            return self.estimate(terms)
        # Signal and noise scatter independently: where one sample holds most of both, the next may hold only one.
        scatter = float(np.linalg.norm(terms / (signal, noise) - 1 / count))
        # A handful of samples understates its own scatter.
        relative_error = math.hypot(scatter * math.sqrt(1 + 8 / count), 1 / count)
        # The noise is taken as chi-squared, in Wilson and Hilferty's approximation, since its upper tail is long.
        root = 1 - relative_error**2 / 9 - STANDARD_ERRORS * relative_error / 3
        smallest = float(np.interp(count, list(_SMALLEST_ROOTS), list(_SMALLEST_ROOTS.values())))
        return snr_db(float(signal), float(noise) / max(root, smallest) ** 3)

    def spare_db(self, value: float, least: float) -> float | None:
        return value - least


class CentredSnr(Snr):
    """The SNR without the output's mean, which an input whose size was only guessed could make as large as it likes."""

    def compare(self, expected: Array, actual: Array) -> tuple[float, float]:
        signal, noise = energies(expected, actual)
        finite = expected[np.isfinite(expected)] if expected.dtype.kind == "f" else np.zeros(0)
        return float(finite.var(dtype=np.float64)) * finite.size if finite.size >= _FEWEST_CENTRED else signal, noise

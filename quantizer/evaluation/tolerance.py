"""How much higher an output may be expected to measure on real samples than on generated ones.

Generated samples hold nothing to detect, so a mask or a score stays near zero and any error looks large beside it.
Such an output is allowed the signal that it would have were it half ones.
"""

from dataclasses import replace

import numpy as np

from quantizer.evaluation.measure import Baseline
from quantizer.evaluation.outputs import Criterion
from quantizer.evaluation.profile import Profile
from quantizer.numerics.snr import decibels

#: The error grows with the signal too. On six MediaPipe models, quiet outputs gained from 2 to 17 dB on photographs.
_MOST_DB = 10.0


def with_tolerances(baseline: Baseline) -> Baseline:
    """Return a baseline of generated samples whose outputs know their tolerances."""
    outputs = (
        replace(
            output,
            tolerances_db={each.part: _tolerance_db(baseline, each) for each in output.snrs if not output.holds_ids},
        )
        for output in baseline.outputs
    )
    return replace(baseline, outputs=tuple(outputs))


def _tolerance_db(baseline: Baseline, criterion: Criterion) -> float:
    powers = []
    for index in range(len(baseline.values)):
        profile = Profile(criterion.output, [np.atleast_1d(criterion.view(baseline.values[index]))])
        if not (profile.is_real and profile.is_probability) or profile.class_axis:  # a softmax is never quiet
            return 0
        powers.append(np.square(profile.values, dtype=np.float64).mean())
    return float(np.clip(decibels(float(np.mean(powers)) / 0.5), 0, _MOST_DB))

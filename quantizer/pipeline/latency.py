"""A built model's time against the float one's."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from quantizer.core.model import Model
from quantizer.core.target import Target
from quantizer.core.timing import Latency, Phase
from quantizer.numerics import Array


def latency_of(
    original: Model, quantized: Model, target: Target, phases: Sequence[Phase], timed_ratio: float | None
) -> Latency:
    """A language model's ratio is that of decoding, which takes most of its time."""
    times, slowed = defaultdict[str, Array](lambda: np.zeros(2)), dict[str, None]()
    for phase in phases:
        before, after = original.pace(target, phase), quantized.pace(target, phase)
        times[phase.name] += phase.repeats * before.nanoseconds, phase.repeats * after.nanoseconds
        # On a CPU, a layer that was off the fast path already is not quantizing's doing. An accelerator names all.
        known = set(before.off_fast_path if target.is_timed_here else ())
        slowed |= dict.fromkeys(name for name in after.off_fast_path if name not in known)
    ratios = {name: round(float(after / before), 3) if before else 1.0 for name, (before, after) in times.items()}
    ratio = round(timed_ratio, 3) if timed_ratio else ratios.get("decode", ratios.get("", 1.0))
    named = {name: each for name, each in ratios.items() if name}
    return Latency(ratio, timed_ratio is not None, tuple(slowed), target.fast_path, named, target.timed_on)

"""A built model's time against the float one's."""

from quantizer.core.model import Model
from quantizer.core.target import Target
from quantizer.core.timing import Latency


def latency_of(original: Model, quantized: Model, target: Target, timed_ratio: float | None) -> Latency:
    before, after = original.pace(target), quantized.pace(target)
    # On a CPU, a layer that was off the fast path already is not quantizing's doing. An accelerator's are all named.
    known = set(before.off_fast_path if target.is_timed_here else ())
    left = tuple(name for name in after.off_fast_path if name not in known)
    estimate = after.nanoseconds / before.nanoseconds if before.nanoseconds else 1.0
    return Latency(round(timed_ratio or estimate, 3), timed_ratio is not None, left, target.fast_path)

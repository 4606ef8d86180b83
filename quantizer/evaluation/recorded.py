"""Recognizing samples that were recorded from a stream: each step's state input is the step before's output."""

from dataclasses import replace

import numpy as np

from quantizer.core.model import Model
from quantizer.core.quoting import state_options
from quantizer.data.samples import Samples
from quantizer.evaluation.state import state_pairs
from quantizer.formats.opening import entry_point
from quantizer.numerics import Array
from quantizer.numerics.snr import energies, snr_db
from quantizer.runtimes.engines import Runtime

_STEPS = 8  # from all over the samples
#: Another framework's float32 differs by 100 dB or more, and float16 by about 60. Unrelated states differ by 0.
_SAME_DB = 50


def as_recorded(samples: Samples, model: Model, runtime: Runtime) -> Samples:
    """With the pairs that `--state` would name, if it named none and the samples prove them."""
    signatures = samples.signature_positions() if len(samples) > 2 and not (samples.state or samples.decoder) else {}
    pairs = dict(state_pairs(entry_point(model, *signatures))) if len(signatures) == 1 else {}
    if not pairs:
        return samples
    moving = set()
    with runtime.load(model) as executor:
        for at in np.unique(np.linspace(0, len(samples) - 2, _STEPS, dtype=int)).tolist():
            step, following = samples.select([at, at + 1])
            executor.reset()
            outputs = executor[step.calls[-1].signature].run(step.feeds)
            pairs = {given: made for given, made in pairs.items() if _is_same(following.feeds[given], outputs[made])}
            moving |= {given for given in pairs if not np.array_equal(step.feeds[given], following.feeds[given])}
    if moving.isdisjoint(pairs):  # a state that never changes, such as zeros, shows nothing
        return samples
    options = state_options(pairs.items())
    note = f"The samples follow on from each other, so they were run as one stream, as with {options}."
    return replace(samples, stateful=True, state=pairs, notes=(*samples.notes, note))


def _is_same(recorded: Array, computed: Array) -> bool:
    return recorded.size == computed.size and snr_db(*energies(recorded, computed.reshape(recorded.shape))) > _SAME_DB

"""Recognizing samples that were recorded from a stream: each step's state input is the step before's output."""

from dataclasses import replace

import numpy as np

from quantizer.core.model import Model
from quantizer.core.quoting import state_options
from quantizer.data.samples import Samples
from quantizer.evaluation.state import is_named_like_state, state_pairs, steps_through_variables
from quantizer.formats.opening import entry_point
from quantizer.numerics import Array
from quantizer.numerics.snr import energies, snr_db
from quantizer.runtimes.engines import Runtime

_STEPS = 8  # from all over the samples
#: Another framework's float32 differs by 100 dB or more, and float16 by about 60. Unrelated states differ by 0.
_SAME_DB = 50


def as_recorded(samples: Samples, model: Model, runtime: Runtime) -> Samples:
    """Return the samples as a stream where no option asks for one, but single steps would mislead.

    That is so if the model keeps its state inside, if the samples prove the pairs that `--state` would name, or if an
    input that is named like state is always zero. Ranges and errors would then be those of a stream's first step alone.
    """
    signatures = samples.signature_positions() if len(samples) > 2 and not (samples.state or samples.decoder) else {}
    if len(signatures) != 1:
        return samples
    pairs = dict(state_pairs(entry_point(model, *signatures)))
    with runtime.load(model) as executor:
        if not pairs and not samples.stateful and steps_through_variables(model, executor, samples):
            return _as_stream(samples, {}, "The model keeps state between runs")
    if not pairs:
        return samples
    some, moving = samples.spread(_STEPS), set()
    if blank := {x: y for x, y in pairs.items() if is_named_like_state(x) and all(_is_blank(z.feeds[x]) for z in some)}:
        return _as_stream(samples, blank, "The state is always given as zeros")
    with runtime.load(model) as executor:
        for at in np.unique(np.linspace(0, len(samples) - 2, _STEPS, dtype=int)).tolist():
            step, following = samples.select([at, at + 1])
            executor.reset()
            outputs = executor[step.calls[-1].signature].run(step.feeds)
            pairs = {given: made for given, made in pairs.items() if _is_same(following.feeds[given], outputs[made])}
            moving |= {given for given in pairs if not np.array_equal(step.feeds[given], following.feeds[given])}
    if moving.isdisjoint(pairs):  # a state that never changes, such as zeros, shows nothing
        return samples
    return _as_stream(samples, pairs, "Each state follows on from the one before")


def _as_stream(samples: Samples, pairs: dict[str, str], cause: str) -> Samples:
    options = state_options(pairs.items()) or "--stateful"
    note = f"{cause}, so the samples were run as one stream, as with {options}."
    return replace(samples, stateful=True, state=pairs, notes=(*samples.notes, note))


def _is_blank(state: Array) -> bool:
    """An empty cache does not count, since it would grow with every step."""
    return bool(state.size) and not state.any()


def _is_same(recorded: Array, computed: Array) -> bool:
    return recorded.size == computed.size and snr_db(*energies(recorded, computed.reshape(recorded.shape))) > _SAME_DB

"""Noticing that a model has state. Its error can grow over a stream, where single steps would never show it."""

from dataclasses import replace

import numpy as np

from quantizer.core.model import EntryPoint, Model
from quantizer.core.quoting import state_options
from quantizer.core.runner import Executor
from quantizer.data.names import named_kind
from quantizer.data.samples import Samples
from quantizer.data.state import state_pairs
from quantizer.formats.opening import entry_point, member_for
from quantizer.numerics import Array
from quantizer.numerics.snr import energies, snr_db
from quantizer.runtimes.engines import Runtime
from quantizer.workloads.stream import Stream

_KEEPS_STATE = ("RNN", "LSTM", "SVDF", "ASSIGN_VARIABLE")
_COMPARED_STEPS = 8  # from all over the samples
#: Another framework's float32 differs by 100 dB or more, and float16 by about 60. Unrelated states differ by 0.
_SAME_DB = 50
_STEPS = 3  # a delay line may take a few to show in the outputs
_SHOWN = 4


def stream_for(model: Model, entry: EntryPoint) -> Stream | None:
    """Return the workload for generated samples, if the entry point has state that its names or operators show."""
    # A cache with a free axis grows with each step, and its mask would have to follow.
    growing = {port.name for port in entry.inputs if len(port.shape) >= 4 and any(port.dynamic[1:])}
    state = {given: made for given, made in _named_state(entry).items() if given not in growing}
    has_variables = any(layer.operator in _KEEPS_STATE for layer in member_for(model, entry).layers)
    return Stream(state) if state or has_variables else None


def as_recorded(samples: Samples, model: Model, runtime: Runtime) -> Samples:
    """Return the samples as a stream where no option asks for one, but single steps would mislead.

    That is so if the model keeps its state inside, if the samples prove the pairs that `--state` would name, or if an
    input that is named like state is always zero. Ranges and errors would then be those of a stream's first step alone.
    """
    workload = samples.workload
    signatures = samples.signature_positions() if len(samples) > 2 and not (workload.state or workload.logits) else {}
    if len(signatures) != 1:
        return samples
    entry = entry_point(model, *signatures)
    pairs = dict(state_pairs(entry))
    with runtime.load(model) as executor:
        if not pairs and not workload.is_serial and _steps_through_variables(model, executor, samples):
            return _as_stream(samples, {}, "The model keeps state between runs")
    if not pairs:
        return samples
    some, moving = samples.spread(_COMPARED_STEPS), set()
    if blank := {x: y for x, y in _named_state(entry).items() if all(_is_blank(each.feeds[x]) for each in some)}:
        return _as_stream(samples, blank, "The state is always given as zeros")
    with runtime.load(model) as executor:
        for at in np.unique(np.linspace(0, len(samples) - 2, _COMPARED_STEPS, dtype=int)).tolist():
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
    return replace(samples, workload=Stream(pairs), notes=(*samples.notes, note))


def _is_blank(state: Array) -> bool:
    """An empty cache does not count, since it would grow with every step."""
    return bool(state.size) and not state.any()


def _is_same(recorded: Array, computed: Array) -> bool:
    return recorded.size == computed.size and snr_db(*energies(recorded, computed.reshape(recorded.shape))) > _SAME_DB


def with_unmeasured_state(samples: Samples, model: Model, executor: Executor) -> Samples:
    """Add a warning or a note wherever the model has state that the samples do not carry."""
    workload = samples.workload
    for signature, own in () if workload.logits else samples.by_signature().items():
        pairs = [(a, b) for a, b in state_pairs(entry_point(model, signature)) if a not in workload.state]
        if pairs:
            options = state_options(pairs[:_SHOWN]) + (" ..." if pairs[_SHOWN:] else "")
            samples = samples.with_warnings(
                f"output '{pairs[0][1]}' seems to be state that goes back into input '{pairs[0][0]}', but single steps "
                f"were measured, and error can grow over a stream. Give the samples in order, with {options}"
            )
        if not workload.is_serial and any(x.may_keep_state for x in model.layers) and _remembers(executor, own):
            note = "Each sample was run from a fresh state. If you keep the state, measure with --stateful."
            samples = replace(samples, notes=(*samples.notes, note))
    return samples


def _named_state(entry: EntryPoint) -> dict[str, str]:
    named = {port.name for port in entry.inputs if named_kind(port) == "state"}
    return {given: made for given, made in state_pairs(entry) if given in named}


def _steps_through_variables(model: Model, executor: Executor, samples: Samples) -> bool:
    """Return whether the model takes a stream a step at a time, and keeps its state inside between the steps."""
    is_stepwise = any(layer.operator in _KEEPS_STATE or "SEQUENCE" in layer.operator for layer in model.layers)
    return is_stepwise and _remembers(executor, samples) and not _reads_whole_sequences(model, executor, samples)


def _remembers(executor: Executor, samples: Samples) -> bool:
    """Whether a sample's outputs depend on the samples before it."""
    signature, feeds = (first := next(iter(samples))).calls[-1]
    executor.reset()
    fresh = executor[signature].run(feeds)
    for sample in (first, *samples.spread(_STEPS)):
        executor[signature].run(sample.feeds)
    later = executor[signature].run(feeds)
    executor.reset()
    return any(_differs(value, later[name]) for name, value in fresh.items())


def _differs(first: Array, second: Array) -> bool:
    return not np.array_equal(first, second, equal_nan=first.dtype.kind == "f")


def _reads_whole_sequences(model: Model, executor: Executor, samples: Samples) -> bool:
    """A recurrent layer that takes many steps in one run is usually given a whole sequence, and then reset."""
    steps: list[int] = []
    signature, feeds = next(iter(samples)).calls[-1]
    taps = {layer.inputs[0] for layer in model.layers if "SEQUENCE" in layer.operator and layer.inputs}
    executor.reset()
    executor[signature].run(feeds, taps, lambda _, value: steps.append(value.size // max(value.shape[-1], 1)))
    executor.reset()
    return min(steps, default=1) > 1 and not any(layer.operator in _KEEPS_STATE for layer in model.layers)

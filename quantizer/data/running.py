"""Taking samples through a model."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace

from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Call, Tap
from quantizer.data.decoders.decoder import Decoder
from quantizer.data.decoders.driving import Session
from quantizer.data.samples import Sample, Samples
from quantizer.numerics import Array
from quantizer.runtimes.engines import Executor


def run_samples(
    executor: Executor,
    samples: Samples,
    progress: Progress = silent,
    task: str = "Running",
    taps: Collection[str] = (),
    on_tap: Tap | None = None,
    lead_in: Samples | None = None,
) -> Iterator[tuple[Sample, dict[str, Array]]]:
    """Each sample, as it was really fed, with its last call's outputs.

    Each starts from a fresh state, unless the samples are a stream. Then the model keeps its variables, its outputs are
    fed back as `samples.state` says, and `lead_in` is the part of the stream that comes before them.
    A window of text gives only its logits, with a row for each token that was decoded.
    """
    before, carried = len(lead_in or ()), dict[str, Array]()
    progress(task, 0, before + len(samples))
    for done, sample in enumerate(itertools.chain(lead_in or (), samples)):
        if not (done and samples.stateful):
            executor.reset()
        if samples.decoder and sample.tokens is not None:
            calls, outputs = _run_window(Session(samples.decoder, executor, taps, on_tap), sample.tokens)
        else:
            calls = []
            for signature, feeds in sample.calls:
                calls.append(Call(signature, {name: carried.get(name, value) for name, value in feeds.items()}))
                outputs = executor[signature].run(calls[-1].feeds, taps, on_tap)
                carried |= {
                    name: _like(outputs[source], feeds[name])
                    for name, source in samples.state.items()
                    if name in feeds and source in outputs
                }
        if done >= before:
            yield replace(sample, calls=tuple(calls)), outputs
        progress(task, done + 1, before + len(samples))


def _run_window(session: Session, tokens: Array, steps: int | None = None) -> tuple[list[Call], dict[str, Array]]:
    """Only the last call is kept, since each holds a whole cache."""
    prompt = session.decoder.prompt_of(len(tokens))
    session.prefill(tokens[:prompt])
    logits = session.decode(tokens[prompt:-1][:steps])
    return [session.call], {session.decoder.logits.name: logits}


def _like(state: Array, given: Array) -> Array:
    """An output may have an axis of length 1 that its input lacks. A cache that grows keeps its own shape."""
    return (state if state.ndim == given.ndim else state.reshape(given.shape)).astype(given.dtype, copy=False)


def single_steps(executor: Executor, samples: Samples, count: int) -> Samples:
    """At most `count` samples that can each run alone. Those from a stream are given the state that it had by then."""
    if not (samples.state or samples.decoder):
        return samples.spread(count)
    alone = replace(samples, stateful=False, state={}, decoder=None).spread(count)
    wanted = set(alone.indices)
    if samples.decoder:
        kept = {index: _first_step(samples.decoder, executor, x) for index, x in zip(alone.indices, alone, strict=True)}
    else:
        steps = zip(samples.indices, run_samples(executor, samples), strict=True)
        kept = {index: sample for index, (sample, _) in steps if index in wanted}
    return replace(alone, read=lambda indices: (kept[index] for index in indices))


def _first_step(decoder: Decoder, executor: Executor, window: Sample) -> Sample:
    """The call that follows a window's prompt, with the cache that the prompt left."""
    assert window.tokens is not None
    executor.reset()
    session = Session(decoder, executor, on_tap=lambda *_: None)  # a tapped session holds the cache itself
    calls, _ = _run_window(session, window.tokens, steps=1)
    return replace(window, calls=tuple(calls), tokens=None)

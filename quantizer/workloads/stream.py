"""The workload of a model that keeps state: each sample is a step that follows on from the one before."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from quantizer.core.model import EntryPoint, Model
from quantizer.core.progress import Progress
from quantizer.core.runner import Call, Executor, Outputs, Tap
from quantizer.data.generators.source import Drawn
from quantizer.data.options import SampleOptions
from quantizer.data.samples import Sample, Samples
from quantizer.numerics import Array
from quantizer.workloads.calls import Calls

#: A generated sample is this many steps, effort allowing, since the error in a state can grow over a stream.
_STEPS, _EFFORT = 16, 3e8


@dataclass(frozen=True)
class Stream(Calls):
    """The model keeps its variables from step to step, and its outputs are fed back as `state` says."""

    is_serial: ClassVar[bool] = True

    def run(
        self, executor: Executor, samples: Iterable[Sample], taps: Collection[str], on_tap: Tap | None
    ) -> Iterator[tuple[Sample, Outputs]]:
        carried: dict[str, Array] = {}
        executor.reset()
        for sample in samples:
            calls = []
            for signature, feeds in sample.calls:
                calls.append(Call(signature, {name: carried.get(name, value) for name, value in feeds.items()}))
                outputs = executor[signature].run(calls[-1].feeds, taps, on_tap)
                for name, source in self.state.items():
                    if name in feeds and source in outputs:
                        carried[name] = _like(outputs[source], feeds[name])
            yield replace(sample, calls=tuple(calls)), outputs

    def single_calls(self, executor: Executor, samples: Samples, count: int) -> Samples:
        """State that the model keeps inside cannot be handed on, so each call then starts afresh."""
        alone = replace(samples, workload=Calls()).spread(count)
        if not self.state:
            return alone
        wanted, steps = set(alone.indices), zip(samples.indices, samples.run(executor), strict=True)
        kept = {index: sample for index, (sample, _) in steps if index in wanted}
        return replace(alone, read=lambda indices: (kept[index] for index in indices))

    def generate(
        self, model: Model, entry: EntryPoint, options: SampleOptions, executor: Executor, progress: Progress
    ) -> Drawn:
        source = super().generate(model, entry, options, executor, progress)
        steps = int(np.clip(_EFFORT / source.effort, 1, _STEPS))
        return replace(source, steps=steps, effort=steps * source.effort)


def _like(state: Array, given: Array) -> Array:
    """An output may have an axis of length 1 that its input lacks. A cache that grows keeps its own shape."""
    return (state if state.ndim == given.ndim else state.reshape(given.shape)).astype(given.dtype, copy=False)

"""The workload of most models: each sample is a call of its own, from a fresh state."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from quantizer.core.blocks import Activations, Blocks, in_blocks, leading_to
from quantizer.core.model import EntryPoint, Model, Port
from quantizer.core.progress import Progress
from quantizer.core.runner import Executor, Outputs, Runner, Tap
from quantizer.core.timing import Phase
from quantizer.data.generators.source import Drawn, drawn_source
from quantizer.data.options import SampleOptions
from quantizer.data.samples import Sample, Samples
from quantizer.data.splitting import calibration_and_evaluation
from quantizer.data.spool import Keeper
from quantizer.formats.opening import entry_point

#: Of temporary files, for the activations of all samples twice over. Fewer are taken to keep within it, to a point.
_MOST_BYTES, _FEWEST_SAMPLES = 3 << 29, 64


@dataclass(frozen=True)
class Calls:
    """Implements `Workload`."""

    state: Mapping[str, str] = field(default_factory=dict)
    is_serial: ClassVar[bool] = False
    writes_text: ClassVar[bool] = False
    logits: ClassVar[Port | None] = None
    signatures: ClassVar[Sequence[str | None]] = ()

    def run(
        self, executor: Executor, samples: Iterable[Sample], taps: Collection[str], on_tap: Tap | None
    ) -> Iterator[tuple[Sample, Outputs]]:
        for sample in samples:
            executor.reset()
            for signature, feeds in sample.calls:
                outputs = executor[signature].run(feeds, taps, on_tap)
            yield sample, outputs

    def verify(self, executor: Executor, name: str) -> None:
        """A call assumes nothing of the model."""

    def single_calls(self, executor: Executor, samples: Samples, count: int) -> Samples:
        return samples.spread(count)

    def as_one_call(self, executor: Executor, entry: EntryPoint) -> tuple[EntryPoint, Runner]:
        return entry, executor[entry.signature]

    def split(
        self, data: Samples | None, eval_data: Samples | None, for_budget: bool
    ) -> tuple[Samples | None, Samples | None]:
        return calibration_and_evaluation(data, eval_data, for_budget)

    def blocks(self, model: Model, executor: Executor, samples: Samples, is_brief: bool = False) -> Blocks | None:
        """The samples must all be one call of the same entry point, and enough of them must fit on disk."""
        first = next(iter(samples))
        if self.is_serial or len(first.calls) > 1 or len(samples.by_signature()) > 1:
            return None
        entry = entry_point(model, first.calls[0].signature)
        blocks = in_blocks(leading_to(model.layers, [port.label for port in entry.outputs]))
        sizes = {port.label: first.feeds[port.name].nbytes for port in entry.inputs}
        results = {label for block in blocks for label in block.results}
        executor.reset()
        executor[entry.signature].run(first.feeds, results, lambda label, value: sizes.update({label: value.nbytes}))
        live = [sum(sizes.get(label, 0) for label in block.needed) for block in blocks]
        count = min(len(samples), _MOST_BYTES // (2 * max(np.add(live, [0, *live[:-1]])) + 1))
        if count < min(len(samples), _FEWEST_SAMPLES):
            return None

        def start(_: Executor) -> list[Activations]:
            keepers = {port: Keeper() for port in entry.inputs}
            chosen = samples.select(np.linspace(0, len(samples) - 1, count).astype(int).tolist())
            return [
                Activations(at, {port.label: each.hold(np.array(x.feeds[port.name])) for port, each in keepers.items()})
                for at, x in enumerate(chosen)
            ]

        return Blocks(blocks, start)

    def phases(self, sample: Sample) -> list[Phase]:
        return [Phase(signature, {name: x.shape for name, x in feeds.items()}) for signature, feeds in sample.calls]

    def generate(
        self, model: Model, entry: EntryPoint, options: SampleOptions, executor: Executor, progress: Progress
    ) -> Drawn:
        return drawn_source(model, entry, options, executor, self)

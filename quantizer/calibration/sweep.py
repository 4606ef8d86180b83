"""The one loop over a model's blocks. All the samples go through each in turn, so only one block is ever loaded."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from quantizer.core.blocks import Activations, Block, Blocks, Held
from quantizer.core.errors import ModelError
from quantizer.core.model import Model, Port
from quantizer.core.progress import Progress
from quantizer.core.runner import Executor
from quantizer.core.timing import Phase
from quantizer.data.spool import Keeper
from quantizer.numerics import Array
from quantizer.numerics.lanes import in_lanes
from quantizer.runtimes.engines import Runtime
from tflite_schema.pages import release

#: Each lane loads its own copy of a block, which does not pay for a tiny one and takes too much memory for a huge one.
_LEAST_SHARED_BYTES, _LEAST_PRODUCTS, _MOST_SHARED_BYTES, _FEWEST_IN_LANE = 1 << 17, 1 << 22, 1 << 28, 4


class Inseparable(Exception):
    """A block cannot run alone. What lies beyond it has to be found by running the whole model."""


@dataclass(eq=False)
class Track:
    """The samples' activations in one version of the model, such as the float one."""

    before: list[Activations]  # the present block
    #: Left as None, the track goes through the float block.
    after: list[Activations] | None = None


class Sweep:
    """Iterating over it stops before each block, where the caller may read the tracks, add to them or divert them."""

    def __init__(self, model: Model, runtime: Runtime, blocks: Blocks, executor: Executor) -> None:
        self._model, self.runtime, self._blocks = model, runtime, blocks.blocks
        self.exact = Track(blocks.start(executor))
        self.tracks = [self.exact]

    def blocks(self, progress: Progress, task: str) -> Iterator[Block]:
        for done, block in enumerate(self._blocks):
            progress(task, done, len(self._blocks))
            for track in self.tracks if block.enter else ():
                assert block.enter
                track.before = [each for sample in track.before for each in block.enter(sample)]
            yield block
            waiting = [track for track in self.tracks if track.after is None]
            if waiting:
                moved = iter(self.through(self.part(block), block, [x for track in waiting for x in track.before]))
                for track in waiting:
                    track.after = [next(moved) for _ in track.before]
            for track in self.tracks:
                track.before, track.after = track.after or [], None

    def part(self, block: Block, model: Model | None = None) -> Model | None:
        """Return the block as a model of its own, cut from the float model or another. None if it has no results."""
        if not block.results:
            return None
        live = self.exact.before[0].live
        given = {label: live[label]() for layer in block.layers for label in layer.inputs if label in live}
        if part := (model or self._model).excerpt(given, block.results):
            return part
        raise Inseparable

    def through(self, part: Model | None, block: Block, samples: Sequence[Activations]) -> list[Activations]:
        """Return the activations after `part`, which is the block or a quantized copy of it."""
        try:
            results = _in_lanes(self.runtime, part, samples) if part else [{}] * len(samples)
        except ModelError as error:
            raise Inseparable from error
        for layer in block.layers:
            for weight in layer.weights:
                release(weight.load())
        return [
            Activations(
                each.sample, {label: held for label, held in each.live.items() if label in block.needed} | fresh
            )
            for each, fresh in zip(samples, results, strict=True)
        ]


@contextmanager
def sweeping(model: Model, runtime: Runtime, blocks: Blocks, executor: Executor) -> Iterator[Sweep]:
    """Give a sweep, which ends quietly at a block that cannot run alone. `executor` runs the float model."""
    with runtime.for_blocks() as own, suppress(Inseparable):
        sweep = Sweep(model, own, blocks, executor)
        # The processes that held the whole model make room. Graphs are cyclic, so those tried before are still held.
        executor.close()
        runtime.end_idle_processes()
        gc.collect()
        yield sweep


def _in_lanes(runtime: Runtime, part: Model, samples: Sequence[Activations]) -> list[dict[str, Held]]:
    is_large = (
        part.size >= _LEAST_SHARED_BYTES
        or sum(work.products for work in part.work(Phase()).values()) >= _LEAST_PRODUCTS
    )
    is_worthwhile = runtime.lanes > 1 and is_large and part.size <= _MOST_SHARED_BYTES
    step = max(-(-len(samples) // runtime.lanes), _FEWEST_IN_LANE) if is_worthwhile else len(samples)
    shares = [samples[start : start + step] for start in range(0, len(samples), step)]
    found = in_lanes(lambda share: list(_results(runtime, part, share)), shares, runtime.lanes)
    return [results for share in found for results in share]


def _results(runtime: Runtime, part: Model, samples: Sequence[Activations]) -> Iterator[dict[str, Held]]:
    entry = part.entry_points[0]
    keepers = {port: Keeper() for port in entry.outputs}
    with runtime.load(part) as executor:
        runner = executor[entry.signature]
        for sample in samples:
            runner.reset()
            results = runner.run({port.name: _shaped(sample.live[port.label](), port) for port in entry.inputs})
            yield {port.label: keeper.hold(results[port.name]) for port, keeper in keepers.items()}


def _shaped(value: Array, port: Port) -> Array:
    """A value from another signature may lack axes of length 1."""
    return value.reshape(port.shape) if value.ndim < len(port.shape) and value.size == math.prod(port.shape) else value

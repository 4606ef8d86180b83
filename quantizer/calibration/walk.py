"""All the samples taken through a model together, a stage at a time, so that only one stage is ever loaded."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from quantizer.core.errors import ModelError
from quantizer.core.layers import Layer
from quantizer.core.model import Model, Port
from quantizer.data.spool import Spool
from quantizer.numerics import Array
from quantizer.numerics.lanes import in_lanes
from quantizer.runtimes.engines import Runtime
from tflite_schema.pages import release

#: Of one tensor's values over all samples. The rest go to a temporary file.
_IN_MEMORY_BYTES = 48 << 20
#: Each lane loads its own copy of a stage, which does not pay for a tiny one and takes too much memory for a huge one.
_LEAST_SHARED_BYTES, _LEAST_PRODUCTS, _MOST_SHARED_BYTES, _FEWEST_IN_LANE = 1 << 17, 1 << 22, 1 << 28, 4

#: Gives a tensor's value, wherever that is kept.
Held = Callable[[], Array]


@dataclass(frozen=True, slots=True)
class Walker:
    """One sample on its way."""

    sample: int
    live: Mapping[str, Held]  # by label, the tensors that are still to be read


@dataclass(frozen=True)
class Stage:
    """The layers from one that multiplies a new input by weights, up to the next that does."""

    layers: list[Layer]
    readers: list[Layer]  # all that multiply that input, of this stage or a later one
    needed: frozenset[str]  # the labels that are read after it
    #: Where a walk goes on in another signature, what each walker becomes there first.
    enter: Callable[[Walker], list[Walker]] | None = None

    @property
    def results(self) -> list[str]:
        return [label for layer in self.layers for label in layer.outputs if label in self.needed]

    def entered(self, walkers: list[Walker]) -> list[Walker]:
        return [each for walker in walkers for each in self.enter(walker)] if self.enter else walkers


def leading_to(layers: Sequence[Layer], wanted: Collection[str], given: Collection[str] = ()) -> list[Layer]:
    """Those that the labels `wanted` depend on, short of those `given`. None of them is inside a subgraph."""
    needed, found = set(wanted).difference(given), []
    for layer in reversed(layers):
        if not needed.isdisjoint(layer.outputs):
            found.append(layer)
            needed.update(label for label in layer.inputs if label not in given)
    return found[::-1]


def in_stages(layers: Sequence[Layer], kept: Collection[str] = ()) -> list[Stage]:
    """`kept` are labels that are still needed after the last."""
    readers: dict[str, list[Layer]] = {}
    runs: list[tuple[list[Layer], list[Layer]]] = [([], [])]
    for layer in layers:
        if layer.operand:
            if layer.operand.label not in readers:
                runs.append(([], readers.setdefault(layer.operand.label, [])))
            readers[layer.operand.label].append(layer)
        runs[-1][0].append(layer)
    stages, needed = [], set(kept)
    for run, own in reversed(runs):
        stages.append(Stage(run, own, frozenset(needed)))
        needed.update(label for layer in run for label in layer.inputs)
        needed.difference_update(label for layer in run for label in layer.outputs)
    return stages[::-1]


class CannotWalk(Exception):
    """A stage cannot run alone. The weights from there on are calibrated by running the whole model."""


def excerpt_for(model: Model, stage: Stage, walker: Walker) -> Model | None:
    """The stage as a model of its own. None if it has no results."""
    if not stage.results:
        return None
    read = dict.fromkeys(label for layer in stage.layers for label in layer.inputs if label in walker.live)
    if part := model.excerpt({label: walker.live[label]() for label in read}, stage.results):
        return part
    raise CannotWalk


def advance(runtime: Runtime, part: Model | None, stage: Stage, walkers: Sequence[Walker]) -> list[Walker]:
    """The walkers once they have been through `part`, which is the stage's excerpt or a quantized copy of it."""
    try:
        results = _in_lanes(runtime, part, walkers) if part else [{}] * len(walkers)
    except ModelError as error:
        raise CannotWalk from error
    for layer in stage.layers:
        for weight in layer.weights:
            release(weight.load())
    return [
        Walker(walker.sample, {label: held for label, held in walker.live.items() if label in stage.needed} | fresh)
        for walker, fresh in zip(walkers, results, strict=True)
    ]


def _in_lanes(runtime: Runtime, part: Model, walkers: Sequence[Walker]) -> list[dict[str, Held]]:
    is_large = part.size >= _LEAST_SHARED_BYTES or sum(part.work(x).products for x in part.layers) >= _LEAST_PRODUCTS
    is_worthwhile = runtime.lanes > 1 and is_large and part.size <= _MOST_SHARED_BYTES
    step = max(-(-len(walkers) // runtime.lanes), _FEWEST_IN_LANE) if is_worthwhile else len(walkers)
    shares = [walkers[start : start + step] for start in range(0, len(walkers), step)]
    found = in_lanes(lambda share: list(_results(runtime, part, share)), shares, runtime.lanes)
    return [results for share in found for results in share]


def _results(runtime: Runtime, part: Model, walkers: Sequence[Walker]) -> Iterator[dict[str, Held]]:
    entry = part.entry_points[0]
    keepers = {port: Keeper() for port in entry.outputs}
    with runtime.load(part) as executor:
        runner = executor[entry.signature]
        for walker in walkers:
            runner.reset()
            results = runner.run({port.name: _shaped(walker.live[port.label](), port) for port in entry.inputs})
            yield {port.label: keeper.hold(results[port.name]) for port, keeper in keepers.items()}


def _shaped(value: Array, port: Port) -> Array:
    """A value from another signature may lack axes of length 1."""
    return value.reshape(port.shape) if value.ndim < len(port.shape) and value.size == math.prod(port.shape) else value


class Keeper:
    """Holds one tensor's values."""

    def __init__(self) -> None:
        self._bytes, self._spool = 0, Spool(1)

    def hold(self, value: Array) -> Held:
        self._bytes += value.nbytes
        if self._bytes <= _IN_MEMORY_BYTES:
            return lambda: value
        self._spool.append({"": value})
        return partial(self._read, len(self._spool) - 1)

    def _read(self, index: int) -> Array:
        return self._spool[index][""]

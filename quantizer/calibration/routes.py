"""The way that a walk takes through a model: its stages, and how samples set out on it."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from quantizer.calibration.walk import Keeper, Stage, Walker, in_stages, leading_to
from quantizer.core.layers import Layer, Weight
from quantizer.core.model import Model
from quantizer.data.samples import Samples
from quantizer.formats.opening import entry_point
from quantizer.numerics import Array
from quantizer.runtimes.engines import Executor

#: Of temporary files, for the activations of all samples twice over.
#: Fewer samples are taken to keep within it, down to `_FEWEST`.
MAX_BYTES = 3 << 29
_FEWEST = 64


@dataclass(frozen=True)
class Route:
    stages: list[Stage]
    #: Takes what runs any model that prepares the inputs, such as an embedder.
    start: Callable[[Executor], list[Walker]]
    #: Whether the layers off the route only repeat those on it, as a decoder's other signatures do.
    stands_for_all: bool = False

    def layers(self) -> Iterator[Layer]:
        return (layer for stage in self.stages for layer in stage.layers)

    def sole_readers(self) -> set[Layer]:
        """The layers whose input is all that their weight is ever multiplied by."""
        on_route = [layer for stage in self.stages for layer in stage.readers]
        counts = Counter[Weight](layer.weights[0] for layer in on_route)
        lookups = Counter[Weight](layer.weights[0] for layer in self.layers() if layer.looks_up_rows)
        return {
            layer
            for layer in on_route
            if counts[weight := layer.weights[0]] == 1
            and (self.stands_for_all or len(weight.uses) == 1 + lookups[weight])
        }


def plain_route(model: Model, executor: Executor, samples: Samples) -> Route | None:
    """For samples that are each one call of the same entry point. None if they are not, or too few would fit."""
    first = next(iter(samples))
    if samples.stateful or len(first.calls) > 1 or len(samples.by_signature()) > 1:
        return None
    entry = entry_point(model, first.calls[0].signature)
    stages = in_stages(leading_to(model.layers, [port.label for port in entry.outputs]))
    sizes = {port.label: first.feeds[port.name].nbytes for port in entry.inputs}

    def measure(label: str, value: Array) -> None:
        sizes[label] = value.nbytes

    executor.reset()
    executor[entry.signature].run(first.feeds, {label for stage in stages for label in stage.results}, measure)
    live = [sum(sizes.get(label, 0) for label in stage.needed) for stage in stages]
    count = min(len(samples), MAX_BYTES // (2 * max(np.add(live, [0, *live[:-1]])) + 1))
    if count < min(len(samples), _FEWEST):
        return None

    def start(_: Executor) -> list[Walker]:
        keepers = {port: Keeper() for port in entry.inputs}
        chosen = samples.select(np.linspace(0, len(samples) - 1, count).astype(int).tolist())
        return [
            Walker(index, {port.label: keeper.hold(np.array(x.feeds[port.name])) for port, keeper in keepers.items()})
            for index, x in enumerate(chosen)
        ]

    return Route(stages, start)

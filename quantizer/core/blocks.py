"""A model cut into blocks, so that all the samples can go through one block before the next is loaded."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from quantizer.core.layers import Layer, Weight
from quantizer.core.runner import Executor
from quantizer.numerics import Array

#: Gives a tensor's value, wherever that is kept.
Held = Callable[[], Array]


@dataclass(frozen=True, slots=True)
class Activations:
    """One sample's activations at the current block."""

    sample: int
    live: Mapping[str, Held]  # by label, the tensors that are still to be read


@dataclass(frozen=True)
class Block:
    """The layers from one that multiplies a new input by weights, up to the next that does."""

    layers: list[Layer]
    readers: list[Layer]  # all that multiply that input, of this block or a later one
    needed: frozenset[str]  # the labels that are read after it
    #: Where the block begins another signature, this turns a sample's activations into those of its calls there.
    enter: Callable[[Activations], list[Activations]] | None = None

    @property
    def results(self) -> list[str]:
        return [label for layer in self.layers for label in layer.outputs if label in self.needed]


@dataclass(frozen=True)
class Blocks:
    """The blocks that a workload's samples go through, in order."""

    blocks: list[Block]
    #: Gives the activations before the first block. Its argument runs any model that makes them, such as an embedder.
    start: Callable[[Executor], list[Activations]]
    #: Whether the other layers only repeat these, as a decoder's other signatures do.
    stand_for_all: bool = False
    #: Gives the share of a tensor's positions that come before its padding, from its label and the sample's number.
    filled: Callable[[str, int], float] = lambda label, sample: 1.0

    def layers(self) -> Iterator[Layer]:
        return (layer for block in self.blocks for layer in block.layers)

    def sole_readers(self) -> set[Layer]:
        """Return the layers whose input is all that their weight is ever multiplied by."""
        readers = [layer for block in self.blocks for layer in block.readers]
        counts = Counter[Weight](layer.weights[0] for layer in readers)
        lookups = Counter[Weight](layer.weights[0] for layer in self.layers() if layer.looks_up_rows)
        return {
            layer
            for layer in readers
            if counts[weight := layer.weights[0]] == 1
            and (self.stand_for_all or len(weight.uses) == 1 + lookups[weight])
        }


def leading_to(layers: Sequence[Layer], wanted: Collection[str], given: Collection[str] = ()) -> list[Layer]:
    """Return the layers, outside any further subgraph, that the labels `wanted` depend on, short of those `given`."""
    needed, found = set(wanted).difference(given), []
    for layer in reversed(layers):
        if not needed.isdisjoint(layer.outputs):
            found.append(layer)
            needed.update(label for label in layer.inputs if label not in given)
    return found[::-1]


def in_first_branch(layers: Sequence[Layer], labels: Sequence[str]) -> list[str]:
    """Return the labels that stand for these outputs in a merged decoder's first step, which takes no cache."""
    inner = {x: y for layer in layers if layer.branches for x, y in zip(layer.outputs, layer.branches[0], strict=False)}
    return [inner.get(label, label) for label in labels]


def in_blocks(layers: Sequence[Layer], kept: Collection[str] = ()) -> list[Block]:
    """Cut the layers into blocks. `kept` are labels that are still needed after the last."""
    readers: dict[str, list[Layer]] = {}
    runs: list[tuple[list[Layer], list[Layer]]] = [([], [])]
    for layer in layers:
        if layer.operand:
            if layer.operand.label not in readers:
                runs.append(([], readers.setdefault(layer.operand.label, [])))
            readers[layer.operand.label].append(layer)
        runs[-1][0].append(layer)
    blocks, needed = [], set(kept)
    for run, own in reversed(runs):
        blocks.append(Block(run, own, frozenset(needed)))
        needed.update(label for layer in run for label in layer.inputs)
        needed.difference_update(label for layer in run for label in layer.outputs)
    return blocks[::-1]

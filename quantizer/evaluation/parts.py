"""The parts of an output that joins unlike things, such as a detector's boxes and scores.

The graph shows which tensors are joined. Where each ends up is found by running the rest of the model with that tensor
set to NaN, which works through any reshaping and in any format. One layer's unlike columns show in their values.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantizer.core.layers import Layer
from quantizer.core.runner import Runner
from quantizer.numerics import Array

JOINS = ("CONCATENATION", "PACK", "CONCAT")
MOVES = ("RESHAPE", "TRANSPOSE", "SQUEEZE", "EXPAND_DIMS", "UNSQUEEZE", "FLATTEN", "IDENTITY", "CAST", "DEQUANTIZE")
#: Their first input holds the values. The others may be computed, but only give a shape or a factor.
_LED_BY_FIRST = ("RESHAPE", "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "MUL", "DIV")
#: Pieces made by the same operators count as one thing if their magnitudes are within this factor. One SNR can then
#: hide about 10 dB; with a smaller factor, like heads would be split by the chance of a few samples.
_ALIKE = 3
_MOST_PIECES = 256  # each takes a run of the model's last layers
_MOST_PARTS = 32
#: One SNR is blind to a column that is this many times smaller than the whole: 20 dB there would leave it none.
_HIDDEN = 10
_ALIVE, _FEWEST_EXAMPLES = 0.75, 4  # in fewer, a column can be small by chance


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    """A slice along one axis or, where a reshape has interleaved the parts, the elements of a mask."""

    axis: int | None
    start: int | None
    stop: int | None
    mask: Array  # in the shape that the output had when it was found

    def __call__(self, values: Array) -> Array:
        """All of the values, if a free axis has changed so that the part cannot be told."""
        if self.axis is None:
            return values[self.mask] if values.shape == self.mask.shape else values
        if values.ndim != self.mask.ndim or values.shape[self.axis] != self.mask.shape[self.axis]:
            return values
        return values[(slice(None),) * self.axis + (slice(self.start, self.stop),)]


class _Thing(NamedTuple):
    operators: tuple[str, ...] = ()  # that computed it
    path: tuple[int, ...] = ()  # its place in each join on the way from the output


class Tails:
    """The weightless layers at the end of a model."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.producers = {label: layer for layer in layers for label in layer.outputs}

    def chain(self, label: str) -> list[Layer]:
        """The layers that lead to a tensor, last first, back to a join, weights or a sum of several tensors."""
        found: dict[Layer, None] = {}
        while (layer := self.producers.get(label)) and layer not in found:
            found[layer], kind = None, layer.operator.upper()
            if layer.weights or kind in JOINS or not layer.inputs or (layer.inputs[1:] and kind not in _LED_BY_FIRST):
                break
            label = layer.inputs[0]
        return list(found)

    def joined(self, label: str) -> tuple[str, ...]:
        """The tensors that were joined to make this one, if any."""
        chain = self.chain(label)
        return chain[-1].inputs if chain and chain[-1].operator.upper() in JOINS else ()

    def operators(self, label: str) -> tuple[str, ...]:
        """What computed a tensor's values, last first."""
        return tuple(kind for layer in self.chain(label) if (kind := layer.operator.upper()) not in (*JOINS, *MOVES))

    def carriers(self, label: str) -> dict[str, Layer]:
        """The tensors whose values reach this one unchanged, itself included, with their layers."""
        found, pending = {}, [label]
        for label in pending:
            if (layer := self.producers.get(label)) and label not in found:
                found[label], kind = layer, layer.operator.upper()
                pending += layer.inputs if kind in JOINS else layer.inputs[:1] if kind in MOVES else ()
        return found


def find_parts(examples: Sequence[Array], joined: Array | None) -> tuple[Part, ...]:
    """Return an output's parts, from its values for a few samples and its `joined_kinds` if it has any."""
    kinds = np.zeros(examples[0].shape, np.int16) if joined is None else joined.copy()
    for kind in np.unique(kinds):
        for axis in _column_axes(kinds.shape):
            if (columns := _column_kinds(examples, kinds == kind, axis)) is not None:
                kinds = np.where(kinds == kind, kinds.max() + 1 + columns, kinds)
    return _as_parts(kinds) if len(np.unique(kinds)) > 1 else ()


def _column_axes(shape: Sequence[int]) -> list[int]:
    """Return the last axis and, where channels may come before the positions, the second."""
    return [1, len(shape) - 1] if len(shape) > 2 and shape[1] < shape[-1] else list(range(len(shape)))[-1:]


def _column_kinds(examples: Sequence[Array], mask: Array, axis: int) -> Array | None:
    """Number the columns of the masked elements by their magnitudes, or return None if the whole hides none of them."""
    values = np.array([np.where(mask & np.isfinite(x), x, 0) for x in examples if x.shape == mask.shape], np.float64)
    if not values.any() or (values.min() >= 0 and values.max() <= 1):  # a rare class is quiet, and no less a class
        return None
    others = tuple(other for other in range(values.ndim) if other != axis + 1)
    counts = np.count_nonzero(values, others)
    sizes = np.sqrt(np.square(values).sum(others) / np.maximum(counts, 1))
    # A column that is often zero is small because a RELU cuts it off, and not because of its unit.
    live = np.flatnonzero(counts >= _ALIVE * counts.max())
    if len(values) < _FEWEST_EXAMPLES or _HIDDEN * sizes[live].min() >= np.sqrt(np.mean(sizes[live] ** 2)):
        return None
    kinds, firsts = np.zeros(len(sizes), np.int16), [sizes[live].max()]
    for column in live[np.argsort(-sizes[live])]:
        if not _are_alike(sizes[column], firsts[-1]):
            firsts.append(sizes[column])
        kinds[column] = len(firsts) - 1
    # In a long row, such as an embedding or a spectrum, quiet columns are scattered, while unlike things stand in runs.
    if len(live) > _MOST_PARTS and np.count_nonzero(np.diff(kinds[live])) >= len(firsts):
        return None
    return kinds.reshape([-1 if other == axis else 1 for other in range(mask.ndim)])


def joined_kinds(
    tails: Tails, runner: Runner, known: Mapping[str, Array], name: str, label: str, examples: Sequence[Array]
) -> Array:
    """Number each element of an output by the kind of thing that was joined there.

    `known` holds every tensor of one run, and `examples` the output's values for a few samples.
    """
    whole, runs = known[label], itertools.count()

    def reach(source: str) -> Array | None:
        if source not in known or known[source].dtype.kind != "f" or next(runs) >= _MOST_PIECES:
            return None
        results = runner.resume(known, source, np.full_like(known[source], np.nan))
        return results[name] != whole if results and results[name].shape == whole.shape else None

    def pieces(source: str, mask: Array, thing: _Thing) -> Iterator[tuple[_Thing, Array]]:
        thing, rest, joined = (
            thing._replace(operators=(*thing.operators, *tails.operators(source))),
            mask,
            tails.joined(source),
        )
        inner = [(each, found & mask) for each in joined if (found := reach(each)) is not None]
        inner = [(each, found) for each, found in inner if found.any()]
        # Pieces that overlap were mixed after the join, as by a softmax.
        if inner and np.max(sum(found.astype(np.int16) for _, found in inner)) == 1:
            are_one = _are_scales(tails, known, [each for each, _ in inner])
            for place, (each, found) in enumerate(inner):
                rest = rest & ~found
                yield from pieces(each, found, thing if are_one else thing._replace(path=(*thing.path, place)))
        if rest.any():
            yield thing, rest

    masks: dict[_Thing, Array] = {}
    for thing, mask in pieces(label, np.ones(whole.shape, bool), _Thing()):
        masks[thing] = mask | masks.get(thing, False)
    alike = [whole, *(each for each in examples if each.shape == whole.shape)]
    power = np.mean([np.square(np.nan_to_num(each, posinf=0, neginf=0), dtype=np.float64) for each in alike], axis=0)
    kinds, firsts = np.zeros(whole.shape, np.int16), list[tuple[tuple[str, ...], float]]()
    for (operators, _), mask in masks.items():
        size = float(np.sqrt(power[mask].mean()))
        similar = (n for n, (made, other) in enumerate(firsts) if made == operators and _are_alike(size, other))
        kinds[mask] = kind = next(similar, len(firsts))
        firsts += [(operators, size)] * (kind == len(firsts))
    return kinds


def _are_scales(tails: Tails, known: Mapping[str, Array], labels: Sequence[str]) -> bool:
    """Whether they are one thing from feature maps of different heights and widths, as a detector's heads give."""
    starts = [chain[-1].outputs[0] if (chain := tails.chain(label)) else label for label in labels]
    shapes = [known[start].shape if start in known else () for start in starts]
    are_maps = len(set(map(tails.operators, labels))) == 1 and all(len(shape) >= 4 for shape in shapes)
    return are_maps and all(sum(a != b for a, b in zip(*pair, strict=False)) > 1 for pair in itertools.pairwise(shapes))


def _are_alike(first: float, second: float) -> bool:
    return max(first, second) <= _ALIKE * min(first, second)


def _as_parts(kinds: Array) -> tuple[Part, ...]:
    """Each axis is cut wherever the kinds change along it."""
    slices = []
    for axis, length in enumerate(kinds.shape):
        changes = np.moveaxis(np.diff(kinds, axis=axis), axis, -1).reshape(kinds.size // length, -1).any(0)
        edges = [0, *(np.flatnonzero(changes) + 1).tolist(), length]
        slices += [(axis, *ends) for ends in itertools.pairwise(edges) if changes.any()]
    if len(slices) > _MOST_PARTS:
        return tuple(Part(None, None, None, kinds == kind) for kind in np.unique(kinds))
    return tuple(Part(*each, np.broadcast_to(True, kinds.shape)) for each in slices)

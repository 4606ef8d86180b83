"""Grouping samples that are copies or near-copies of each other, such as the frames of a video.

Exact copies are found by their digests. Every other sample is compared in full with the one before it and with the few
whose sketches are closest, so time is linear. What is compared waits on disk; only the sketches stay in memory.
"""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from quantizer.core.runner import Call
from quantizer.data.likeness import SKETCH_SIZE, likeness_for, reduced
from quantizer.data.positions import renumbered
from quantizer.data.spool import Spool
from quantizer.numerics import Array

_NEIGHBOURS = 4  # shuffled frames need one on each side, and a sketch may rank a stranger first
_WINDOW = 2048  # how many sketches each is held against, so that in a set of up to this size it meets them all
_BLOCK = 128  # sketches at a time, for a matrix of distances of about 2 MB
_USUAL_PAIRS = 32  # give the usual difference between samples to within a fifth or so
_USUAL_BYTES = 16 << 20


def digest(calls: Sequence[Call]) -> bytes:
    found = hashlib.sha256()
    for signature, feeds in calls:
        for name, values in sorted(feeds.items()):
            found.update(repr((signature, name, values.shape)).encode())
            found.update(repr(values.tolist()).encode() if values.dtype.kind in "SUO" else values.tobytes())
    return found.digest()[:16]


def find_groups(samples: Iterable[Sequence[Call]]) -> Array:
    """A number for each sample, from 0 in order of appearance. A chain of near-copies is one group."""
    spool, numbers = Spool(in_memory_bytes=1 << 20), list[int]()
    distinct: dict[bytes, int] = {}
    comparable: dict[Hashable, list[int]] = {}
    for calls in samples:
        numbers.append(distinct.setdefault(digest(calls), len(distinct)))
        if numbers[-1] == len(spool):
            inputs = {
                f"{at} {call.signature} {name}": x for at, call in enumerate(calls) for name, x in call.feeds.items()
            }
            is_text = any(values.dtype.kind in "SUO" for values in inputs.values())
            kept = {} if is_text else {name: reduced(values) for name, values in inputs.items() if values.size}
            spool.append(kept)
            if kept:
                comparable.setdefault(tuple((name, x.shape) for name, x in kept.items()), []).append(numbers[-1])
    parents = list(range(len(spool)))
    for members in comparable.values():
        if len(members) > 1:
            _join_near_copies(members, spool, parents)
    return renumbered(np.array([_root(parents, number) for number in numbers], np.int64))


def _join_near_copies(members: Sequence[int], spool: Spool, parents: list[int]) -> None:
    example = spool[members[0]]
    count = min(_USUAL_PAIRS, max(_USUAL_BYTES // sum(values.nbytes for values in example.values()), 4))
    drawn = [spool[members[at]] for at in np.random.default_rng(0).permutation(len(members))[: count + 1]]
    pairs = list(zip(drawn, drawn[1:] + drawn[:1], strict=True))
    judges = {name: likeness_for([(a[name], b[name]) for a, b in pairs], len(members)) for name in example}
    # Each input has an equal say in the sketch, whatever its units.
    spreads = {
        name: np.std([judge.sketch(each[name]) for each in drawn], axis=0).mean() for name, judge in judges.items()
    }
    centres = {name: judge.sketch(example[name]) for name, judge in judges.items()}
    sketches = np.zeros((len(members), SKETCH_SIZE), np.float32)
    for at, member in enumerate(members):
        for turn, (name, values) in enumerate(spool[member].items()):
            if spreads[name]:
                sketch = (judges[name].sketch(values) - centres[name]) / spreads[name]
                sketches[at] += np.roll(sketch.clip(-1e6, 1e6), turn)
    for at, others in _candidates(sketches):
        mine = spool[members[at]]
        for other in (members[each] for each in others):
            if (root := _root(parents, other)) != _root(parents, members[at]):
                theirs = spool[other]
                if all(judge.is_near(mine[name], theirs[name]) for name, judge in judges.items()):
                    parents[_root(parents, members[at])] = root


def _candidates(sketches: Array) -> Iterator[tuple[int, list[int]]]:
    """Each position with the one before it and its nearest, among those that come before it in a sorted order.

    Looking only one way keeps a large group's members from filling each other's lists and so parting it in two.
    """
    # Near-copies stay close together when sorted along the direction in which the sketches differ most.
    some = sketches[:: len(sketches) // _BLOCK + 1]
    order = np.argsort(sketches @ np.linalg.svd(some - some.mean(axis=0), full_matrices=False)[2][0], kind="stable")
    for start in range(0, len(order), _BLOCK):
        first = max(start - _WINDOW, 0)
        window = sketches[order[first : start + _BLOCK]].astype(np.float64)
        distances = np.square(window).sum(axis=1) - 2 * window[start - first :] @ window.T
        for place, row in enumerate(distances, start - first):
            at = int(order[first + place])
            nearest = (
                np.argpartition(row[:place], _NEIGHBOURS)[:_NEIGHBOURS] if place > _NEIGHBOURS else np.arange(place)
            )
            yield at, list(dict.fromkeys([*order[first + nearest].tolist(), max(at - 1, 0)]))


def _root(parents: list[int], member: int) -> int:
    while parents[member] != member:
        parents[member] = parents[parents[member]]
        member = parents[member]
    return member

"""Which samples to hold out, or to take when fewer will do."""

import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from quantizer.numerics import Array


def renumbered(groups: Array) -> Array:
    """The same groups, numbered from 0 in the order in which they first appear."""
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse]


def held_out(groups: Array, is_stream: bool) -> Array:
    """Whether each sample is among the quarter of the groups that is held out."""
    groups = renumbered(groups)
    total = int(groups.max()) + 1
    count = max(total // 4, 1) if total > 1 else 0
    return np.isin(groups, range(total - count, total) if is_stream else spread(total, count, False))


def spread_evenly(parts: Collection[Sequence[int]], count: int, is_stream: bool) -> list[int]:
    """`count` positions, shared equally among the parts. What a small part cannot supply comes from the others."""
    chosen: list[int] = []
    for done, part in enumerate(sorted(parts, key=len)):
        share = math.ceil((count - len(chosen)) / (len(parts) - done))
        chosen += [part[at] for at in spread(len(part), share, is_stream)]
    return sorted(chosen)


def spread(total: int, count: int, is_stream: bool) -> Sequence[int]:
    """One position in each of `count` equal runs. A fixed stride would miss classes that come in rotation."""
    if is_stream or not 0 < count < total:
        return range(min(count, total))
    edges = [total * run // count for run in range(count + 1)]
    golden = (math.sqrt(5) - 1) / 2
    return [low + int((high - low) * ((n + 1) * golden % 1)) for n, (low, high) in enumerate(itertools.pairwise(edges))]

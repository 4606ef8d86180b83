"""Which samples to hold out, or to take when fewer will do."""

import itertools
import math
from collections.abc import Sequence


def held_out(total: int, is_stream: bool) -> Sequence[int]:
    count = max(total // 4, 1) if total > 1 else 0
    return range(total - count, total) if is_stream else spread(total, count, False)


def spread(total: int, count: int, is_stream: bool) -> Sequence[int]:
    """One position in each of `count` equal runs. A fixed stride would miss classes that come in rotation."""
    if is_stream or not 0 < count < total:
        return range(min(count, total))
    edges = [total * run // count for run in range(count + 1)]
    golden = (math.sqrt(5) - 1) / 2
    return [low + int((high - low) * ((n + 1) * golden % 1)) for n, (low, high) in enumerate(itertools.pairwise(edges))]

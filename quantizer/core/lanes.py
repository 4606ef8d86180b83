"""Working on several things at once, a core for each."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def in_lanes(function: Callable[[Item], Outcome], items: Sequence[Item], lanes: int) -> list[Outcome]:
    """In order. BLAS keeps to one thread meanwhile: on a layer's products, two of its own are only 1.3 times as quick
    as one, and many times slower when the machine is busy."""
    if min(lanes, len(items)) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(lanes)
    with _libraries().limit(limits=1, user_api="blas"):
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()

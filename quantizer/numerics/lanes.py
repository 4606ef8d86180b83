"""Working on several things at once, a core for each."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

from quantizer.numerics.shared import SharedChange

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def in_lanes(function: Callable[[Item], Answer], items: Sequence[Item], lanes: int) -> list[Answer]:
    """In order. BLAS keeps to one thread meanwhile: on a layer's products, two of its own are only 1.3 times as quick
    as one, and many times slower when the machine is busy."""
    if min(lanes, len(items)) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(lanes)
    with _one_blas_thread:
        try:
            # The caller's context holds NumPy's error state, among others.
            futures = [pool.submit(copy_context().run, function, item) for item in items]
            return [future.result() for future in futures]
        finally:
            pool.shutdown(cancel_futures=True)


def side_by_side(function: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    """The same with the threads that BLAS would use, if there are items enough to keep them all busy."""
    threads = max((each["num_threads"] for each in _libraries().select(user_api="blas").info()), default=1)
    return in_lanes(function, items, threads if threads <= len(items) else 1)


@contextmanager
def one_lapack_thread() -> Iterator[None]:
    """Keep SciPy's solvers to one thread, since their rounding depends on how many there are.

    SciPy has a BLAS of its own, which can be found only once it is imported.
    """
    with _one_blas_thread, _one_scipy_thread:
        yield


@cache
def _libraries(has_scipy: bool = False) -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


_one_blas_thread = SharedChange(lambda: _libraries().limit(limits=1, user_api="blas"))
_one_scipy_thread = SharedChange(lambda: _libraries(has_scipy=True).limit(limits=1, user_api="blas"))

"""Find the smallest arena in which TFLite Micro loads a model."""

import bisect
import multiprocessing
import os
import sys

from tflite_micro.python.tflite_micro import runtime

from benchmarks.scorers.figures import report

_SIZES = range(16, 1 << 20, 16)


def _load(path: str, size: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    runtime.Interpreter.from_file(path, arena_size=size)


def loads(path: str, size: int) -> bool:
    """Try it in a child process, since an arena that is too small can crash the runtime."""
    child = multiprocessing.get_context("fork").Process(target=_load, args=(path, size))
    child.start()
    child.join()
    return child.exitcode == 0


if __name__ == "__main__":
    report({"smallest_arena": _SIZES[bisect.bisect_left(_SIZES, True, key=lambda size: loads(sys.argv[2], size))]})

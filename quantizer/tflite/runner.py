"""Choosing what runs a .tflite model."""

import os

from quantizer.adapter import EntryPoint, Runner
from quantizer.errors import OptionError
from quantizer.interpreter.program import Program
from quantizer.plan import Engine
from quantizer.tflite.reference import ReferenceRunner
from tflite_schema.graph import Model


def make_runner(model: Model, entry: EntryPoint, engine: Engine, threads: int | None, name: str) -> Runner:
    """`threads` is for LiteRT. The reference interpreter uses as many as the process allows BLAS.

    Both runners also have `sibling(entry)`: a runner for another entry point that shares their state.
    """
    if engine == "reference":
        return ReferenceRunner(Program(model), entry, name, {})
    if engine != "litert":
        raise OptionError(f"there is no engine {engine!r}; choose reference or litert")
    from quantizer.tflite.litert.runner import LiteRTRunner
    from quantizer.tflite.litert.session import Session

    return LiteRTRunner(Session(model, threads or _usable_cores()), entry, name, {})


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

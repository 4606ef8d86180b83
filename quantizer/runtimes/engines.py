"""Choosing what runs a model. Each runtime is imported when first needed, to keep start-up short."""

import os
from typing import Any

from quantizer.core.errors import OptionError
from quantizer.core.model import EntryPoint, Model
from quantizer.core.runner import Engine, Runner


def open_runner(model: Model, entry: EntryPoint, engine: Engine = "reference", threads: int | None = None) -> Runner:
    """`threads` is for the real runtimes. The reference interpreter uses as many as the process allows BLAS."""
    adapter: Any = model
    check_engine(model, engine)
    if model.format == "onnx":
        from quantizer.runtimes.onnxruntime.runner import OnnxRunner

        return OnnxRunner(adapter.graph, model.name, threads)
    if engine == "litert":
        from quantizer.runtimes.litert.runner import LiteRTRunner
        from quantizer.runtimes.litert.session import Session

        return LiteRTRunner(Session(adapter.graph, threads or usable_cores()), entry, model.name, {})
    from quantizer.runtimes.interpreter.program import Program
    from quantizer.runtimes.interpreter.runner import ReferenceRunner

    return ReferenceRunner(Program(adapter.graph), entry, model.name, {})


def check_engine(model: Model, engine: Engine) -> None:
    if engine != "reference" and model.format != "tflite":
        raise OptionError(f"--engine {engine} is for .tflite models; an ONNX model always runs on ONNX Runtime")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

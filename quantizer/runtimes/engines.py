"""Choosing what runs a model. Each runtime is imported when first needed, to keep start-up short."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from quantizer.core.errors import ModelError, OptionError
from quantizer.core.model import EntryPoint, Model
from quantizer.core.runner import DEFAULT_ENGINE, Engine, Runner
from quantizer.formats.opening import entry_point, member_for
from quantizer.recipe.rules import checked
from quantizer.targets.litert import LiteRT
from tflite_schema.pages import release

_RELEASED_ELEMENTS = 1 << 16  # a smaller weight is not worth the system call


class Executor:
    """A model's runners by signature, each opened on first use. They share the model's state."""

    def __init__(self, open_runner: Callable[[str | None], Runner], model: Model | None = None) -> None:
        self._open, self._model, self._runners = open_runner, model, dict[str | None, Runner]()

    def __getitem__(self, signature: str | None) -> Runner:
        if signature not in self._runners:
            self._runners[signature] = self._open(signature)
        return self._runners[signature]

    def reset(self) -> None:
        for runner in self._runners.values():
            runner.reset()

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()

    def set_down(self) -> None:
        """Give back the runtime's memory and the model's mapped pages. Using it takes them again."""
        self.close()
        for weight in {weight for layer in (self._model.layers if self._model else ()) for weight in layer.weights}:
            if weight.size >= _RELEASED_ELEMENTS:
                release(weight.load())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@dataclass(frozen=True)
class Runtime:
    engine: Engine = "reference"
    threads: int | None = None  # for the real runtimes; the reference interpreter uses as many as BLAS is allowed
    pool: list[Any] | None = None  # LiteRT's processes that wait for another model
    lanes: int = 1  # how many models are worth running at once
    #: A model that LiteRT loads, and is estimated to run in this many nanoseconds, runs there whatever the engine.
    litert_within: float = 0.0

    @contextmanager
    def reusing_processes(self) -> Iterator["Runtime"]:
        reusing = replace(self, pool=[])
        try:
            yield reusing
        finally:
            reusing.end_idle_processes()

    def end_idle_processes(self) -> None:
        while self.pool:
            self.pool.pop().close()

    @contextmanager
    def pooled(self) -> Iterator["Runtime"]:
        """For loading many small models in turn, each of which runs in less time than a process takes to start.

        Several processes of one thread then do better than one of several, whose threads wait while tensors are sent.
        """
        if self.engine != "litert" and not self.litert_within:
            yield self
            return
        with replace(self, threads=1, lanes=self.threads or usable_cores()).reusing_processes() as runtime:
            yield runtime

    @property
    def for_parts(self) -> "Runtime":
        """For models that are run a layer at a time, which LiteRT would only hand back to the interpreter."""
        return replace(self, litert_within=0.0)

    def check(self, model: Model) -> None:
        if self.engine != "reference" and model.format != "tflite":
            raise OptionError(f"--engine {self.engine} is for .tflite models; ONNX models run on ONNX Runtime")

    def load(self, model: Model) -> Executor:
        self.check(model)
        firsts: dict[Model, Any] = {}  # in a bundle, each model has its own state

        def open_signature(signature: str | None) -> Runner:
            entry = entry_point(model, signature)
            first = firsts.get(member := member_for(model, entry))
            runner: Runner = first.sibling(entry) if first else self._open(member, entry)
            firsts.setdefault(member, runner)
            return runner

        return Executor(open_signature, model)

    def _open(self, model: Model, entry: EntryPoint) -> Runner:
        if self.litert_within and litert_nanoseconds(model) <= self.litert_within:
            with suppress(ModelError):  # such as for an operator of MediaPipe's
                return open_runner(model, entry, "litert", self.threads, self.pool)
        return open_runner(model, entry, self.engine, self.threads, self.pool)

    def measuring(self, model: Model, is_decoder: bool) -> Executor:
        """Loads a quantized model."""
        return self.for_results(model, is_decoder).load(model)

    def for_results(self, model: Model, is_decoder: bool) -> "Runtime":
        """What runs quantized models. A decoder gets LiteRT, where the interpreter would unpack every weight to float.

        The float model stays on this one, which reads its weights in place. LiteRT would hold them three times.
        """
        return replace(self, engine="litert") if is_decoder and self.may_choose_litert(model) else self

    def may_choose_litert(self, model: Model) -> bool:
        """Whether no engine was named, and LiteRT is there to run it."""
        is_open = model.format == "tflite" and self.engine is DEFAULT_ENGINE
        return is_open and importlib.util.find_spec("ai_edge_litert") is not None


def litert_nanoseconds(model: Model) -> float:
    return model.pace(LiteRT()).nanoseconds


def checked_engine(engine: Engine) -> Engine:
    return engine if engine is DEFAULT_ENGINE else checked("engine", engine, "--engine")


def real_runtime(model: Model) -> Runtime:
    """The one whose times mean something. It gets one thread, since more make a small model's times erratic."""
    return Runtime("litert" if model.format == "tflite" else "reference", 1)


def open_runner(
    model: Any,
    entry: EntryPoint,
    engine: Engine = "reference",
    threads: int | None = None,
    pool: list[Any] | None = None,
) -> Runner:
    model = member_for(model, entry)
    if model.format == "onnx":
        from quantizer.runtimes.onnxruntime.runner import OnnxRunner

        return OnnxRunner(model.graph, model.name, threads)
    if engine == "litert":
        from quantizer.runtimes.litert.runner import LiteRTRunner
        from quantizer.runtimes.litert.session import LiteRTSession

        return LiteRTRunner(LiteRTSession(model.graph, threads or usable_cores(), pool), entry, model.name, {})
    from quantizer.runtimes.interpreter.program import Program
    from quantizer.runtimes.interpreter.runner import ReferenceRunner

    return ReferenceRunner(Program(model.graph), entry, model.name, {})


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""Choosing what runs a model. Each runtime is imported when first needed, to keep start-up short."""

import importlib.util
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from quantizer.core.errors import ModelError, OptionError
from quantizer.core.model import EntryPoint, Model
from quantizer.core.runner import Engine, Executor, Runner
from quantizer.core.timing import Phase
from quantizer.formats.opening import entry_point, member_for
from quantizer.targets.litert import LiteRT

#: The effort that repays starting threads and processes, which is about two seconds' of the interpreter.
_WORTHWHILE = 6e10
_RUNS_IN_LANES = 128  # about how often ranking the layers runs a model
#: LiteRT holds a float model's weights twice, and every tapped tensor at once. The interpreter does neither.
_MOST_BYTES, _MOST_ELEMENTS = 1 << 28, 1 << 26
#: A quantized model that LiteRT runs this many times slower than the float one is quicker on the interpreter.
_SLOWEST = 4


@dataclass(frozen=True)
class Runtime:
    """Loads models on the engine that the user named or, for "auto", on the one that suits each."""

    engine: Engine = "reference"
    threads: int | None = None  # for the real runtimes; the reference interpreter uses as many as BLAS is allowed
    pool: list[Any] | None = None  # LiteRT's processes that wait for another model
    lanes: int = 1  # how many models are worth running at once
    #: Under "auto", LiteRT gets the models that it is estimated to run within this many nanoseconds.
    litert_within: float = 0.0
    #: Whether a kernel that is less accurate on Arm is made so here too. That is for measuring, and not for timing.
    covers_arm: bool = False
    taps_all: bool = False  # whether every tensor of a run may be asked for
    in_float16: bool = False  # whether LiteRT computes in half precision, as a phone's GPU does

    @contextmanager
    def for_job(self, model: Model, phases: Sequence[Phase], samples: int) -> Iterator["Runtime"]:
        """Give the runtime that takes that many samples through a model, or through its quantized forms, soonest."""
        effort, runtime = effort_of(model, phases) if samples else 0, replace(self, pool=[])
        if effort * _RUNS_IN_LANES >= _WORTHWHILE and not _has_user_kernels(model):  # those may not expect threads
            runtime = replace(runtime, lanes=self.threads or usable_cores())
        if effort * samples >= _WORTHWHILE and model.format == "tflite":
            runtime = replace(runtime, litert_within=_SLOWEST * _nanoseconds(model))
        try:
            yield runtime
        finally:
            runtime.end_idle_processes()

    @contextmanager
    def for_blocks(self) -> Iterator["Runtime"]:
        """Give the runtime for many small models in turn, each of which runs in less time than a process starts in.

        Several processes of one thread then do better than one of several, whose threads wait while tensors are sent.
        """
        runtime = replace(self, pool=[])
        if self.engine == "litert" or (self.engine == "auto" and self.litert_within):
            runtime = replace(runtime, threads=1, lanes=self.threads or usable_cores())
        try:
            yield runtime
        finally:
            runtime.end_idle_processes()

    @property
    def for_layers(self) -> "Runtime":
        """The runtime for models that run a layer at a time, which LiteRT would only hand back to the interpreter."""
        return replace(self, litert_within=0.0)

    def end_idle_processes(self) -> None:
        while self.pool:
            self.pool.pop().close()

    def load(self, model: Model) -> Executor:
        if self.engine == "litert" and model.format != "tflite":
            raise OptionError(f"--engine {self.engine} is for .tflite models; ONNX models run on ONNX Runtime")
        firsts: dict[Model, Any] = {}  # in a bundle, each model has its own state

        def open_signature(signature: str | None) -> Runner:
            entry = entry_point(model, signature)
            first = firsts.get(member := member_for(model, entry))
            runner: Runner = first.sibling(entry) if first else self._open(member, entry)
            firsts.setdefault(member, runner)
            return runner

        return Executor(open_signature, model)

    def runner_for(self, model: Model) -> str:
        """Return the key in `RUNNERS` of what runs a model that is no bundle."""
        if model.format == "onnx":
            return "onnxruntime"
        if self.engine != "auto":
            return self.engine
        helps = not _has_user_kernels(model) and (self._is_quicker_on_litert(model) or _lacks_kernels(model))
        return "litert" if helps and importlib.util.find_spec("ai_edge_litert") else "reference"

    def _is_quicker_on_litert(self, model: Model) -> bool:
        """The interpreter reads float weights in place, but unpacks integer ones to four times their size or more."""
        if not self.litert_within or _nanoseconds(model) > self.litert_within:
            return False
        if any(layer.weights and layer.encoding.has_integer_weights for layer in model.layers):
            return True
        if model.size > _MOST_BYTES or not self.taps_all:
            return model.size <= _MOST_BYTES
        # Free lengths hide how large the tensors get.
        is_free = any(any(port.dynamic[1:]) for entry in model.entry_points for port in entry.inputs)
        elements = sum(work.elements for work in model.work(Phase()).values())
        return elements <= _MOST_ELEMENTS and not is_free

    def _open(self, model: Model, entry: EntryPoint) -> Runner:
        name = self.runner_for(model)
        if self.engine == "auto" and name == "litert":
            with suppress(ModelError):  # such as for an operator of MediaPipe's
                return RUNNERS[name](model, entry, self)
            name = "reference"
        return RUNNERS[name](model, entry, self)


def _on_onnxruntime(model: Any, entry: EntryPoint, runtime: Runtime) -> Runner:
    from quantizer.runtimes.onnxruntime.arm import as_on_arm
    from quantizer.runtimes.onnxruntime.runner import OnnxRunner

    return OnnxRunner(as_on_arm(model.graph) if runtime.covers_arm else model.graph, model.name, runtime.threads)


def _on_litert(model: Any, entry: EntryPoint, runtime: Runtime) -> Runner:
    from quantizer.runtimes.litert.decoding import with_decoded_weights
    from quantizer.runtimes.litert.runner import LiteRTRunner
    from quantizer.runtimes.litert.session import LiteRTSession

    graph = with_decoded_weights(model.view) if runtime.in_float16 else model.graph
    session = LiteRTSession(graph, runtime.threads or usable_cores(), runtime.pool, runtime.in_float16)
    return LiteRTRunner(session, entry, model.name, {})


def _on_reference(model: Any, entry: EntryPoint, runtime: Runtime) -> Runner:
    from quantizer.runtimes.interpreter.program import Program
    from quantizer.runtimes.interpreter.runner import ReferenceRunner

    return ReferenceRunner(Program(model.graph), entry, model.name, {})


RUNNERS = {"onnxruntime": _on_onnxruntime, "litert": _on_litert, "reference": _on_reference}


def real_runtime(model: Model) -> Runtime:
    """Return the one whose times mean something. It gets one thread, since more make a small model's times erratic."""
    return Runtime("litert" if model.format == "tflite" else "auto", 1)


def effort_of(model: Model, phases: Iterable[Phase]) -> float:
    """Return about what it costs this tool to make all of those calls, in multiply-adds."""
    return sum(phase.repeats * work.effort for phase in phases for work in model.work(phase).values())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _nanoseconds(model: Model) -> float:
    return sum(model.pace(LiteRT(), Phase(entry.signature)).nanoseconds for entry in model.entry_points)


def _has_user_kernels(model: Model) -> bool:
    from quantizer.runtimes.interpreter.registry import USER_KERNELS

    return bool(USER_KERNELS) and any(layer.operator in USER_KERNELS for layer in model.layers)


def _lacks_kernels(model: Any) -> bool:
    from quantizer.runtimes.interpreter import kernels  # noqa: F401 (importing them registers them)
    from quantizer.runtimes.interpreter.registry import find_kernel

    return any(find_kernel(operator) is None for operator in model.graph.operators())

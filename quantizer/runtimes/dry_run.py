"""A first run of a model that nobody asked to run, which must not take this process down or keep it for ever."""

import math
import os
import time
from collections.abc import Sequence
from typing import Any

from quantizer.core.errors import QuantizerError
from quantizer.core.model import Model
from quantizer.core.runner import Call, Executor, Outputs
from quantizer.core.timing import Phase
from quantizer.numerics import Array
from quantizer.runtimes.engines import Runtime, effort_of

_MOST_EFFORT = 1e13  # for one sample: several minutes
#: A run is given this long, and as long again as the interpreter would need at a fiftieth of its usual pace.
SECONDS, _EFFORT_IN_A_SECOND = 20, 1e9
_MEMORY = 4 << 30  # and what the model is expected to need
#: Checking holds a model about this many times over, and generating a value takes about this many bytes.
_COPIES, _BYTES_FOR_A_VALUE = 3, 64


class TooLarge(QuantizerError):
    """This machine cannot run the model in the memory that it has, or in reasonable time."""


def refuse_too_large(model: Model, phases: Sequence[Phase]) -> None:
    """Raise TooLarge where that can be told without running the model."""
    if (needed := _memory_needed(model, phases)) > _physical_memory():
        raise TooLarge(f"running it takes about {needed / 2**30:.0f} GiB, which is more memory than this machine has")
    if effort_of(model, (phase._replace(repeats=1) for phase in phases)) > _MOST_EFFORT:
        raise TooLarge("one run of it would take this machine several minutes")


def dry_run(model: Any, executor: Executor, call: Call) -> Outputs:
    """Make one call of a model that is no bundle, from a fresh state. Raise TimeoutError if it does not end."""
    phase = Phase(call.signature, {name: value.shape for name, value in call.feeds.items()})
    seconds = SECONDS + effort_of(model, [phase]) / _EFFORT_IN_A_SECOND
    if model.format == "onnx":
        from quantizer.runtimes.onnxruntime.dry_run import run_in_child

        run_in_child(model.stored, call.feeds, seconds, _MEMORY + 2 * _memory_needed(model, [phase]))
    elif any(layer.operator == "WHILE" for layer in model.layers):
        _run_on_the_interpreter(model, call, seconds)
    outputs = executor[call.signature].run(call.feeds)
    executor.reset()
    return outputs


def _run_on_the_interpreter(model: Model, call: Call, seconds: float) -> None:
    """It reports each tensor, so it can be stopped inside a loop."""
    deadline = time.monotonic() + seconds

    def on_tap(label: str, value: Array) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"one run took over {seconds:.0f} seconds")

    with Runtime().load(model) as executor:
        executor[call.signature].run(call.feeds, {label for layer in model.layers for label in layer.outputs}, on_tap)


def _memory_needed(model: Model, phases: Sequence[Phase]) -> int:
    values = max(sum(map(math.prod, phase.shapes.values())) for phase in phases)
    return _COPIES * model.size + _BYTES_FOR_A_VALUE * values


def _physical_memory() -> float:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # Windows has no sysconf
        return math.inf

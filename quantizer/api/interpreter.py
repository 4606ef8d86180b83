"""`quantizer.Interpreter` and `quantizer.register_kernel`."""

import difflib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from quantizer.core.errors import DataError, OptionError
from quantizer.core.ledger import recording
from quantizer.core.model import EntryPoint, Port
from quantizer.core.runner import Engine
from quantizer.data import feeds
from quantizer.formats.opening import ModelSource, entry_point, open_model
from quantizer.numerics import Array
from quantizer.recipe.rules import checked, whole_number
from quantizer.runtimes.engines import Runtime
from quantizer.runtimes.interpreter.registry import register_user_kernel


def register_kernel(name: str, function: Callable[..., Any] | None) -> None:
    """Teach the reference interpreter a custom .tflite operator, for every model that is opened from now on.

    `function` takes the inputs as arrays of real values, and returns an array or a list of them. If it has a
    keyword-only parameter `options`, that gets the operator's custom options as bytes. None removes the kernel.
    """
    if not isinstance(name, str) or not (function is None or callable(function)):
        raise OptionError("register_kernel takes a custom operator's name, and a function or None")
    register_user_kernel(name, function)


class Interpreter:
    """Runs a .tflite or ONNX model. State is kept between runs until `reset`, and shared by all signatures."""

    def __init__(
        self,
        model: ModelSource,
        *,
        engine: Engine = "reference",
        signature: str | None = None,
        threads: int | None = None,
    ) -> None:
        threads = None if threads is None else whole_number(threads, "threads", 1)
        with recording() as self._ledger:
            self._model = open_model(model)
        self._entry = entry_point(self._model, signature)
        self._executor = Runtime(checked("engine", engine, "--engine"), threads).load(self._model)
        self._executor[self._entry.signature]  # so that a model that cannot run is refused now
        self._lock = threading.RLock()

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._entry.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._entry.outputs

    @property
    def signatures(self) -> dict[str, EntryPoint]:
        """Each one's `inputs` and `outputs`, by name. Empty for a model that has none."""
        return {entry.signature: entry for entry in self._model.entry_points if entry.signature is not None}

    def run(
        self,
        inputs: Mapping[str, ArrayLike] | Sequence[ArrayLike] | Array,
        *,
        signature: str | None = None,
        taps: str | Iterable[str] = (),
        raw: bool | None = None,
    ) -> dict[str, Array]:
        """The outputs by name, in the model's order, and then the real values of the tensors or layers in `taps`.

        `inputs` is a dict by name, a list in order, or one array. A quantized input takes codes, as an array of its
        own type, or else real values. Quantized outputs come back as codes if codes went in, and as real values if
        not; `raw` decides instead.
        """
        entry = self._entry if signature is None else entry_point(self._model, signature)
        given = _by_port(inputs, entry.inputs)
        if raw is None:
            raw = any(port.quantization and array.dtype == port.dtype for port, array in given.items())
        fed = {port.name: feeds.feed(array, port, f"inputs[{port.name!r}]") for port, array in given.items()}
        labels = {name: self._labels.get(name, name) for name in ([taps] if isinstance(taps, str) else taps)}
        seen: dict[str, Array] = {}
        with self._lock, self._ledger.watching():
            results = self._executor[entry.signature].run(fed, set(labels.values()), seen.__setitem__)
        for name, label in labels.items():
            if label not in seen and name not in self._labels:
                near = ", ".join(map(repr, difflib.get_close_matches(name, self._labels)))
                raise OptionError(f"no tensor or layer is named {name!r}" + (f"; the nearest: {near}" if near else ""))
        outputs = {p.name: as_codes(results[p.name], p) if raw else results[p.name] for p in entry.outputs}
        return outputs | {n: seen[label].copy() for n, label in labels.items() if label in seen and n not in outputs}

    def reset(self) -> None:
        """Forget the state of recurrent operators and variables."""
        with self._lock:
            self._executor.reset()

    def close(self) -> None:
        """End the child process of the engine "litert" now, instead of when this object is collected."""
        with self._lock:
            self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @cached_property
    def _labels(self) -> dict[str, str]:
        """What a tap may be called, with its tensor. A tensor's own name wins over a layer's."""
        layers = self._model.layers
        ports = [port for entry in self._model.entry_points for port in (*entry.inputs, *entry.outputs)]
        return (
            {port.name: port.label for port in reversed(ports)}
            | {layer.name: layer.outputs[0] for layer in layers if layer.outputs}
            | {label: label for layer in layers for label in (*layer.inputs, *layer.outputs)}
        )


def as_codes(values: Array, port: Port) -> Array:
    """An output as the model stores it, from the real values that a runner returns."""
    if port.quantization is None or values.dtype.kind != "f":
        return values
    scale, zero_point = port.quantization
    return np.asarray(np.rint(values.astype(np.float64) / scale) + zero_point).astype(port.dtype)


def _by_port(inputs: Any, ports: Sequence[Port]) -> dict[Port, Array]:
    if isinstance(inputs, Mapping):
        named = {str(name): value for name, value in inputs.items()}
        values = [named[name] for name in feeds.assign(named, ports, "inputs")[0]]
    else:
        values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(ports):
        names = ", ".join(port.name for port in ports)
        raise DataError(f"the model takes {len(ports)} input(s), but got {len(values)}; give a dict with: {names}")
    try:
        return {port: np.asarray(value) for port, value in zip(ports, values, strict=True)}
    except (TypeError, ValueError) as error:
        raise DataError(f"an input is not an array: {error}") from error

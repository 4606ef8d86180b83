"""The child process, and the messages that it exchanges. It runs as a script, and imports nothing of the project's.

A message is a line of JSON, and then the bytes of the arrays that it describes.
"""

import json
import math
import os
import statistics
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

_MOST_TIMED_RUNS = 20  # in one turn
_FLOAT16_FLAGS = 7  # XNNPACK's for signed and unsigned codes, and for forcing float16


def send(pipe: IO[bytes], header: dict[str, Any], arrays: Sequence[np.ndarray] = ()) -> None:
    arrays = [array.astype(np.bytes_) if array.dtype.hasobject else array for array in arrays]
    pipe.write(json.dumps({**header, "arrays": [(array.dtype.str, array.shape) for array in arrays]}).encode() + b"\n")
    for array in arrays:
        pipe.write(array.ravel().view(np.uint8).data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[dict[str, Any], list[np.ndarray]]:
    line = pipe.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    header = json.loads(line)
    arrays = [np.empty(shape, dtype) for dtype, shape in header.pop("arrays")]
    for array in arrays:
        if pipe.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:  # type: ignore[attr-defined]
            raise EOFError
    return header, arrays


class Loaded:
    """A model in the runtime. Only the wrapper under `Interpreter` can time or tap any subgraph but the first."""

    def __init__(self, content: bytes, threads: int) -> None:
        self._content, self._threads = content, threads
        self.restart()

    def restart(self) -> None:
        from ai_edge_litert.interpreter import Interpreter  # the parent imports this file too, without LiteRT

        self._interpreter = Interpreter(model_content=self._content, num_threads=self._threads)
        self._runtime = self._interpreter._interpreter
        self._shapes: dict[int, list[tuple[int, ...]]] = {}
        self._kept: list[np.ndarray] = []

    def reset(self) -> None:
        self._interpreter.reset_all_variables()

    def allocate(self, subgraph: int, inputs: list[int], shapes: list[Sequence[int]]) -> None:
        wanted = list(map(tuple, shapes))
        if self._shapes.get(subgraph) != wanted:
            self._shapes.pop(subgraph, None)
            for index, shape in zip(inputs, wanted, strict=True):
                self._runtime.ResizeInputTensor(index, np.array(shape, np.int32), False, subgraph)
            self._runtime.AllocateTensors(subgraph)
            self._shapes[subgraph] = wanted

    def run(self, *values: np.ndarray, subgraph: int, inputs: list[int], outputs: list[int]) -> list[np.ndarray]:
        self._feed(values, subgraph, inputs)
        self._runtime.Invoke(subgraph)
        return [np.asarray(self._runtime.GetTensor(index, subgraph)) for index in outputs]

    def carry(
        self, *values: np.ndarray, subgraph: int, inputs: list[int], outputs: list[int], kept: int
    ) -> list[np.ndarray]:
        """The last `kept` outputs stay here. They are the last inputs of the next call, if it leaves those out."""
        values = (*values, *self._kept)[: len(inputs)]
        results = self.run(*values, subgraph=subgraph, inputs=inputs, outputs=outputs)
        self._kept = results[len(results) - kept :]
        return results[: len(results) - kept]

    def latency(self, *values: np.ndarray, subgraph: int, inputs: list[int], duration: float) -> list[np.ndarray]:
        """The first run, which packs weights, is left out."""
        seconds: list[float] = []
        while len(seconds) <= _MOST_TIMED_RUNS and sum(seconds[1:]) < duration:
            self._feed(values, subgraph, inputs)  # the runtime may reuse an input's memory
            start = time.perf_counter()
            self._runtime.Invoke(subgraph)
            seconds.append(time.perf_counter() - start)
        return [np.array(statistics.median(seconds[1:]))]

    def _feed(self, values: Sequence[np.ndarray], subgraph: int, inputs: list[int]) -> None:
        self.allocate(subgraph, inputs, [value.shape for value in values])
        for index, value in zip(inputs, values, strict=True):
            self._runtime.SetTensor(index, value, subgraph)


class InFloat16(Loaded):
    """A model that XNNPACK computes in half precision. Only `CompiledModel` can ask for that, and only by signature."""

    def restart(self) -> None:
        from ai_edge_litert.compiled_model import CompiledModel
        from ai_edge_litert.hardware_accelerator import HardwareAccelerator
        from ai_edge_litert.options import CpuOptions, Options

        cpu = CpuOptions(num_threads=self._threads, xnnpack_flags=_FLOAT16_FLAGS)
        self._model = CompiledModel.from_buffer(
            self._content, options=Options(HardwareAccelerator.CPU, cpu_options=cpu)
        )
        self._shapes, self._kept = {}, []

    def reset(self) -> None:
        self.restart()

    def allocate(self, subgraph: int, inputs: list[int], shapes: list[Sequence[int]]) -> None:
        """It is done as the model runs."""

    def run(self, *values: np.ndarray, subgraph: int, inputs: list[int], outputs: list[int]) -> list[np.ndarray]:
        """Each subgraph has the signature of the same number, which names its tensors by their indices."""
        model, key = self._model, str(subgraph)
        given = dict(zip(map(str, inputs), values, strict=True))
        for name, details in model.get_input_tensor_details(key).items():
            if tuple(details["shape"]) != given[name].shape:
                model.resize_input_tensor_by_name(key, name, given[name].shape, strict=False)
        sources = {name: model.create_input_buffer_by_name(key, name) for name in given}
        results = {name: model.create_output_buffer_by_name(key, name) for name in model.get_output_tensor_details(key)}
        for name, buffer in sources.items():
            buffer.write(np.ascontiguousarray(given[name]))
        model.run_by_name(key, sources, results)
        wanted = [(results[str(index)], results[str(index)].get_tensor_details()) for index in outputs]
        return [np.reshape(x.read(math.prod(y["shape"]), np.dtype(y["dtype"]).type), y["shape"]) for x, y in wanted]


def _leave_with(parent: int) -> None:
    """A model may loop for ever, and so never notice that its pipe has closed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve() -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the runtime prints must not get among the replies
    threading.Thread(target=_leave_with, args=(os.getppid(),), daemon=True).start()
    models: dict[int, Loaded] = {}
    while True:
        try:
            request, arrays = receive(requests)
        except EOFError:
            return
        action, slot = request.pop("action"), request.pop("slot")
        try:
            if action == "load":
                models.pop(slot, None)
                kind = InFloat16 if request["in_float16"] else Loaded
                models[slot], results = kind(requests.read(request["size"]), request["threads"]), None
            else:
                results = getattr(models[slot], action)(*arrays, **request)
        except Exception as error:
            send(replies, {"error": str(error) or type(error).__name__})
        else:
            send(replies, {}, results or ())


if __name__ == "__main__":
    serve()

"""Loading a .tflite or ONNX file on its stock runtime, with one thread."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.scorers.figures import Array

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
#: Takes one sample's real values by input, and gives the real values of the outputs.
Run = Callable[[Mapping[str, Array]], list[Array]]


def load(path: Path) -> Run:
    if path.suffix == ".tflite":
        return _on_litert(path)
    session = onnx_session(path)
    return lambda sample: session.run(None, dict(sample))


def onnx_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def each_sample(arrays: Mapping[str, Array]) -> list[dict[str, Array]]:
    return [dict(zip(arrays, values, strict=True)) for values in zip(*arrays.values(), strict=True)]


def value_for(port: Mapping[str, Any], sample: Mapping[str, Array]) -> Array:
    """Return what a .tflite input takes from a sample. An integer input is converted by its own scale."""
    value = next(value for name, value in sample.items() if len(sample) == 1 or name in port["name"])
    scale, zero_point = port["quantization"]
    if scale:
        limits = np.iinfo(port["dtype"])
        value = np.clip(np.rint(value / scale) + zero_point, limits.min, limits.max)
    return np.ascontiguousarray(value, port["dtype"])


def _on_litert(path: Path) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(path), num_threads=1)
    interpreter.allocate_tensors()
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def real(port: Mapping[str, Any]) -> Array:
        value, (scale, zero_point) = interpreter.get_tensor(port["index"]), port["quantization"]
        return (value.astype(np.float32) - zero_point) * scale if scale else value

    def run(sample: Mapping[str, Array]) -> list[Array]:
        interpreter.reset_all_variables()
        for port in inputs:
            interpreter.set_tensor(port["index"], value_for(port, sample))
        interpreter.invoke()
        return list(map(real, outputs))

    return run

"""Score models on whichever release of the runtime is installed: `release_score.py PACKAGE FOLDER`.

Each line that it reads names a model and a kernel set, and each that it prints is the worst output's SNR, or nan if
the model is refused. It runs in that release's own environment, which may be as old as Python 3.8.
"""

import importlib
import sys
from pathlib import Path

import numpy as np

MODULES = {
    "ai-edge-litert": "ai_edge_litert.interpreter",
    "tflite-runtime": "tflite_runtime.interpreter",
    "tensorflow-cpu": "tensorflow.lite.python.interpreter",
}


def worst_snr(interpreter, arrays):
    interpreter.allocate_tensors()
    for index, detail in enumerate(interpreter.get_input_details()):
        interpreter.set_tensor(detail["index"], arrays[f"input{index}"])
    interpreter.invoke()
    found = []
    for index, detail in enumerate(interpreter.get_output_details()):
        expected, actual = arrays[f"output{index}"].astype(np.float64), interpreter.get_tensor(detail["index"])
        scale, zero_point = detail["quantization"]
        noise = np.sum((expected - (actual.astype(np.float64) - zero_point) * (scale or 1)) ** 2)
        found.append(10 * np.log10((np.sum(expected**2) + 1e-30) / (noise + 1e-40)))
    return np.nan_to_num(found, nan=-99, neginf=-99).min()


def main(package, folder):
    runtime = importlib.import_module(MODULES[package])
    for name, kernels in map(str.split, sys.stdin.read().splitlines()):
        path, resolver = folder / f"{name}.tflite", runtime.OpResolverType[kernels]
        try:
            interpreter = runtime.Interpreter(str(path), experimental_op_resolver_type=resolver)
            print(worst_snr(interpreter, np.load(folder / f"{name}.npz")), flush=True)
        except (RuntimeError, ValueError):
            print("nan", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

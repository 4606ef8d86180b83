"""LiteRT and ONNX Runtime on emulated Arm processors. Run as a script, this file is what the emulator runs.

QUANTIZE_MODEL_RUNTIMES names the folder into which `install_runtimes.sh` has put them.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

#: In turn they add dot products and matrix products of bytes, each with kernels of its own.
PROCESSORS = {"Cortex-A53": "cortex-a53", "Cortex-A76": "cortex-a76", "Cortex-A710": "cortex-a710,pauth=off"}


def run(cases, processor):
    """Return the outputs for each (model's bytes, inputs in order)."""
    import pytest

    root = Path(os.environ.get("QUANTIZE_MODEL_RUNTIMES", ""), "arm").absolute()
    if not (root / "packages").is_dir():
        pytest.skip("needs QUANTIZE_MODEL_RUNTIMES: see tests/support/install_runtimes.sh")
    with tempfile.TemporaryDirectory() as folder:
        for at, (model, inputs) in enumerate(cases):
            np.savez(Path(folder, f"{at}.npz"), np.frombuffer(model, np.uint8), *inputs)
        emulator = [root / "usr/bin/qemu-aarch64", "-L", root, "-cpu", PROCESSORS[processor]]
        paths = {"PYTHONHOME": str(root / "usr"), "PYTHONPATH": str(root / "packages"), "ORT_DISABLE_TELEMETRY": "1"}
        command = [*emulator, root / "usr/bin/python3.13", "-P", __file__, folder, str(len(cases))]
        child = subprocess.run(command, env=paths | {"OPENBLAS_NUM_THREADS": "1"}, capture_output=True, text=True)
        assert child.returncode == 0, (
            f"stopped on case {len(list(Path(folder).glob('*.out.npz')))}: {child.stderr[-900:]}"
        )
        return [list(np.load(Path(folder, f"{at}.out.npz")).values()) for at in range(len(cases))]


def outputs(model, inputs):
    """Run a model of either format on this processor."""
    if model[4:8] == b"TFL3":
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(model_content=model, num_threads=1)
        interpreter.allocate_tensors()
        for port, values in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(port["index"], values)
        interpreter.invoke()
        return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return session.run(None, {port.name: values for port, values in zip(session.get_inputs(), inputs, strict=True)})


if __name__ == "__main__":
    for at in range(int(sys.argv[2])):
        model, *inputs = np.load(Path(sys.argv[1], f"{at}.npz")).values()
        np.savez(Path(sys.argv[1], f"{at}.out.npz"), *outputs(model.tobytes(), inputs))

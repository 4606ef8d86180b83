"""Run models on LiteRT's GPU accelerator, which aborts on some of them: `gpu_child.py FOLDER f32|f16 NAME...`.

It reads NAME.tflite and NAME.npz, and writes the runtime's messages to NAME.log and then the outputs to NAME.out.npz.
It imports nothing of the project, so that it can run beside any release of ai-edge-litert.
"""

import math
import os
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.environment import Environment
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from ai_edge_litert.options import GpuOptions, Options


def run(name, options, environment):
    model = CompiledModel.from_file(f"{name}.tflite", options=options, environment=environment)
    inputs, outputs, results = model.create_input_buffers(0), model.create_output_buffers(0), []
    for sample in zip(*np.load(f"{name}.npz").values(), strict=True):
        for buffer, value in zip(inputs, sample, strict=True):
            buffer.write(np.ascontiguousarray(value))
        model.run_by_index(0, inputs, outputs)
        results.append([read(buffer) for buffer in outputs])
    np.savez(f"{name}.out.npz", model.is_fully_accelerated(), *zip(*results, strict=True))


def read(buffer):
    details = buffer.get_tensor_details()
    return np.array(buffer.read(math.prod(details["shape"]), np.dtype(details["dtype"]).type)).reshape(details["shape"])


def main(folder, precision, *names):
    os.chdir(folder)
    devices = HardwareAccelerator.GPU | HardwareAccelerator.CPU
    options, environment = (
        Options(devices, gpu_options=GpuOptions(enforce_f32=precision == "f32")),
        Environment.create(),
    )
    for name in names:
        with Path(f"{name}.log").open("w") as log:
            os.dup2(log.fileno(), sys.stderr.fileno())
        run(name, options, environment)


if __name__ == "__main__":
    main(*sys.argv[1:])

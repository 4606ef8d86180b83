"""Score a .tflite on LiteRT's GPU accelerator, in float32. Without a GPU, set VK_ICD_FILENAMES to software Vulkan."""

import math
import os
import re
import sys
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.options import GpuOptions, Options

from benchmarks.scorers.arrays import samples
from benchmarks.scorers.figures import report, worst_snr_db
from benchmarks.scorers.runtimes import each_sample, load, value_for

_SAMPLES = 4  # software Vulkan takes seconds for one


def score(float_path: Path, quantized_path: Path, data: str) -> dict[str, float]:
    given, actual = each_sample(samples(data, "evaluation")[0])[:_SAMPLES], []
    options = Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU, gpu_options=GpuOptions(enforce_f32=True))
    with TemporaryFile("w+") as log:  # only its log tells the GPU from XNNPACK
        errors = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            model = CompiledModel.from_file(str(quantized_path), options=options)
        finally:
            os.dup2(errors, 2)
        log.seek(0)
        left = re.search(r"(\d+) operations will run on the CPU", log.read())
    ports = Interpreter(str(quantized_path))
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    sizes = [math.prod(port["shape"]) for port in ports.get_output_details()]
    for sample in given:
        for buffer, port in zip(inputs, ports.get_input_details(), strict=True):
            buffer.write(value_for(port, sample))
        model.run_by_index(0, inputs, outputs)
        actual.append([np.array(buffer.read(size, np.float32)) for buffer, size in zip(outputs, sizes, strict=True)])
    expected = list(map(load(float_path), given))
    return {
        "cpu_snr_db": worst_snr_db(expected, map(load(quantized_path), given)),
        "gpu_snr_db": worst_snr_db(expected, actual),
        "operators_on_cpu": int(left[1]) if left else 0,
    }


if __name__ == "__main__":
    report(score(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]))

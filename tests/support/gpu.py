"""LiteRT's GPU accelerator, as the oracle. On Chromium's software Vulkan its placement and its numbers are real."""

import ctypes.util
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from support import litert

_DRIVER = os.environ.get("VK_ICD_FILENAMES", "/usr/lib/chromium/vk_swiftshader_icd.json")
#: Names the Python of an environment with another release of ai-edge-litert.
_PYTHON = os.environ.get("QUANTIZE_MODEL_GPU_PYTHON", sys.executable)


@dataclass(frozen=True)
class Outcome:
    outputs: list | None  # each with the samples along a first axis; None if the model failed
    is_whole: bool  # whether every operator ran on the GPU
    log: str


def run(cases, precision="f32"):
    """An outcome for each (model, samples). Starting the GPU is slow, so one process runs them until one fails."""
    if not (Path(_DRIVER).exists() and ctypes.util.find_library("vulkan")):
        pytest.skip("needs Debian's chromium and libvulkan1, or VK_ICD_FILENAMES")
    with tempfile.TemporaryDirectory() as scratch:
        stems = [Path(scratch, str(index)) for index in range(len(cases))]
        for stem, (model, samples) in zip(stems, cases, strict=True):
            stem.with_suffix(".tflite").write_bytes(model)
            np.savez(stem.with_suffix(".npz"), *zip(*samples, strict=True))
        while pending := [stem for stem in stems if not stem.with_suffix(".log").exists()]:
            command = [_PYTHON, "-P", Path(__file__).with_name("gpu_child.py"), scratch, precision]
            environment = {**os.environ, "VK_ICD_FILENAMES": _DRIVER}
            child = subprocess.run([*command, *(x.name for x in pending)], env=environment, capture_output=True)
            assert pending[0].with_suffix(".log").exists(), child.stderr.decode()
        return [_outcome(stem) for stem in stems]


def _outcome(stem):
    log = stem.with_suffix(".log").read_text(errors="replace")
    if not stem.with_suffix(".out.npz").exists():
        return Outcome(None, False, log)
    with np.load(stem.with_suffix(".out.npz")) as saved:
        is_whole, *outputs = saved.values()
    # What XNNPACK takes counts as accelerated too.
    return Outcome(outputs, bool(is_whole) and "will run on the CPU" not in log, log)


def snr(model, samples, outcome):
    """The worst output's, against `model` on the CPU. Minus infinity for a failure or a NaN."""
    if outcome.outputs is None or not all(np.isfinite(output).all() for output in outcome.outputs):
        return -np.inf
    expected = zip(*(litert.run(model, sample) for sample in samples), strict=True)
    return min(litert.snr(np.ravel(x), np.ravel(y)) for x, y in zip(expected, outcome.outputs, strict=True))

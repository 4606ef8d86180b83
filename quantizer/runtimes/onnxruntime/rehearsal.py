"""One run of a model in a child process, for when nobody asked to run it and it must not take this process down.

ONNX Runtime is native code without limits of its own: a model can crash it, loop for ever or take all the memory.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.formats.onnx.file import writer
from quantizer.formats.onnx.file.stored import Stored
from quantizer.numerics import Array
from quantizer.runtimes.onnxruntime.session import runtime

#: Both are many times what a model that is small enough to check takes, so they never decide a result.
SECONDS, _BYTES = 20, 4 << 30
#: An error that is merely raised is left for the run in this process to meet and to report.
_CHILD = f"""
import contextlib, sys, numpy, onnxruntime
with contextlib.suppress(ImportError, ValueError):
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, ({_BYTES}, {_BYTES}))
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
try:
    session = onnxruntime.InferenceSession("model.onnx", options, ["CPUExecutionProvider"])
    session.run(None, dict(zip(sys.argv[1:], numpy.load("feeds.npz").values())))
except Exception as error:
    sys.exit(isinstance(error, MemoryError) or "alloc" in str(error))
"""


def rehearse(stored: Stored, feeds: Mapping[str, Array]) -> None:
    """Raise ModelError unless the run comes to an end."""
    runtime()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        writer.save(stored, Path(folder, "model.onnx"))
        np.savez(Path(folder, "feeds.npz"), *feeds.values())
        paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
        try:
            child = subprocess.run(
                [sys.executable, "-P", "-c", _CHILD, *feeds],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            raise TimeoutError(f"one run took ONNX Runtime over {SECONDS} seconds") from error
    if child.returncode:
        raise ModelError("ONNX Runtime crashed on it, or ran out of memory")

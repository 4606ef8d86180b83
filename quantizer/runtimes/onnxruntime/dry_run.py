"""One run of a model in a child process, for when nobody asked to run it and it must not take this process down.

ONNX Runtime is native code without limits of its own: a model can crash it, loop for ever or take all the memory.
"""

import io
from collections.abc import Mapping

import numpy as np

from quantizer.core.children import run_python
from quantizer.core.errors import ModelError
from quantizer.formats.onnx.file.stored import Stored
from quantizer.numerics import Array
from quantizer.runtimes.onnxruntime.session import loadable, runtime

#: An error that is merely raised is left for the run in this process to meet and to report.
_CHILD = """
import contextlib, io, sys, numpy, onnxruntime
memory, model, names, *feeds = numpy.load(io.BytesIO(request)).values()
with contextlib.suppress(ImportError, ValueError):
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, (int(memory), int(memory)))
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
try:
    source = str(model) if model.dtype.kind == "U" else model.tobytes()
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    session.run(None, dict(zip(names.tolist(), feeds)))
except Exception as error:
    sys.exit(isinstance(error, MemoryError) or "alloc" in str(error))
"""


def run_in_child(stored: Stored, feeds: Mapping[str, Array], seconds: float, memory: int) -> None:
    """Raise ModelError or TimeoutError unless the run comes to an end within that time and those bytes."""
    runtime()
    try:
        with loadable(stored) as source:
            model = np.array(source) if isinstance(source, str) else np.frombuffer(source, np.uint8)
            np.savez(request := io.BytesIO(), np.array(memory), model, np.array(list(feeds), str), *feeds.values())
            status, _ = run_python(_CHILD, request.getvalue(), seconds)
    except TimeoutError as error:
        raise TimeoutError(f"one run took ONNX Runtime over {seconds:.0f} seconds") from error
    if status:
        raise ModelError("ONNX Runtime crashed on it, or ran out of memory")

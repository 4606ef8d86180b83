"""ONNX Runtime, with its errors as this library's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from quantizer.core.children import scratch_folder
from quantizer.core.errors import ModelError, OptionError
from quantizer.core.files import replacing
from quantizer.formats.onnx.file import writer
from quantizer.formats.onnx.file.stored import Stored
from quantizer.numerics import Array
from tflite_schema.graph import printable

#: A session keeps the bytes that it was given, so a larger model is handed over in files.
_IN_MEMORY_BYTES = 256 << 20
_FATAL = 4  # the log level at which it prints nothing that it also raises


def runtime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise OptionError("running an ONNX model needs ONNX Runtime: pip install onnxruntime") from error
    return onnxruntime


@contextmanager
def loadable(stored: Stored) -> Iterator[bytes | str]:
    """Give a model as ONNX Runtime takes it: its bytes, or if it is large, the path of a temporary copy."""
    chunks = writer.inline(stored)
    if writer.length(chunks) <= _IN_MEMORY_BYTES:
        yield writer.joined(chunks)
        return
    with scratch_folder() as folder:
        for name, part in zip(("model.onnx", "data"), writer.external(stored, "data"), strict=True):
            with replacing(folder / name) as file:
                writer.write(part, file)
        yield str(folder / "model.onnx")


class OnnxSession:
    def __init__(self, stored: Stored, name: str, threads: int | None, is_piece: bool = False) -> None:
        """A piece is a part of a model. There may be hundreds, so they hold neither threads nor spare memory."""
        self._name, ort = name, runtime()
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL
        options.intra_op_num_threads = 1 if is_piece else threads or 0
        options.enable_cpu_mem_arena = not is_piece
        options.add_session_config_entry("session.force_spinning_stop", "1")  # other sessions run in between
        self._quiet = ort.RunOptions()
        self._quiet.log_severity_level = _FATAL
        with loadable(stored) as source, self._failing("load"):
            self._session = ort.InferenceSession(source, options, ["CPUExecutionProvider"], enable_fallback=False)

    def run(self, outputs: Sequence[str], feeds: Mapping[str, Array]) -> list[Any]:
        with self._failing("run"):
            return list(self._session.run(outputs, feeds, self._quiet))

    @contextmanager
    def _failing(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its exceptions share no base
            cause = printable(" ".join(str(error).split()))[:600]
            raise ModelError(f"ONNX Runtime cannot {verb} {self._name}: {cause}") from error

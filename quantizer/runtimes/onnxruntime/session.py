"""ONNX Runtime, with its errors as this library's."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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

        def load(source: bytes | str) -> Any:
            with self._failing("load"):
                return ort.InferenceSession(source, options, ["CPUExecutionProvider"], enable_fallback=False)

        chunks = writer.inline(stored)
        if writer.length(chunks) <= _IN_MEMORY_BYTES:
            self._session = load(writer.joined(chunks))
        else:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                for file_name, part in zip(("model.onnx", "data"), writer.external(stored, "data"), strict=True):
                    with replacing(Path(folder, file_name)) as file:
                        writer.write(part, file)
                self._session = load(str(Path(folder, "model.onnx")))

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

"""What the peers for ONNX share: their arguments, their samples, and writing a folder like the float one."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.scorers.figures import Array
from benchmarks.scorers.runtimes import each_sample, onnx_session

_LOADED = ("model.onnx", "encoder_model.onnx", "decoder_model_merged.onnx")
_WINDOWS, _WINDOW = 64, 192


@dataclass(frozen=True)
class PeerJob:
    source: Path
    out: Path
    settings: dict[str, str]  # from words such as `bits=4`; a lone word has an empty value
    data: Path | None

    @staticmethod
    def given() -> "PeerJob":
        source, out, *words = sys.argv[1:]
        data = Path(words.pop()) if "--data" in words else None
        return PeerJob(Path(source), Path(out), dict(word.partition("=")[::2] for word in words), data)

    def each_file(self, quantize: Callable[[Path, Path], None]) -> None:
        """Quantize the model or, in a folder, those that an application loads."""
        if self.source.is_file():
            quantize(self.source, self.out)
            return
        shutil.copytree(self.source, self.out, ignore=shutil.ignore_patterns("*.onnx"))
        for name in _LOADED:
            if (self.source / name).exists():
                quantize(self.source / name, self.out / name)

    def samples(self) -> list[dict[str, Array]]:
        assert self.data
        if self.data.suffix == ".npz":
            return each_sample(dict(np.load(self.data)))
        from tokenizers import Tokenizer

        ids = Tokenizer.from_file(str(self.source / "tokenizer.json")).encode(self.data.read_text(encoding="utf-8")).ids
        caches = (port for port in onnx_session(self.source / "model.onnx").get_inputs() if "past" in port.name)
        others = {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in caches}
        others |= {"attention_mask": np.ones((1, _WINDOW), np.int64), "position_ids": np.arange(_WINDOW)[None]}
        return [{"input_ids": part[None, :_WINDOW], **others} for part in np.array_split(np.int64(ids), _WINDOWS)]

"""A folder in transformers.js's layout, with one file of each model for WebGPU and another for wasm."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from quantizer.core.errors import ModelError, OutputError
from quantizer.core.folders import replacing_folder
from quantizer.core.model import Model
from quantizer.formats.folders.folder import Folder
from quantizer.formats.onnx.file import writer
from quantizer.formats.onnx.model import OnnxModel

#: What transformers.js adds to a file's name for each value of its `dtype`.
_SUFFIXES = {"q8": "_quantized", "int8": "_int8", "q4": "_q4", "q2": "_q2"}
_CONFIG, _SETTINGS = "config.json", "transformers.js_config"
_TOKENIZER, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_WEIGHTS = (".onnx", ".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".ot", ".gguf")


@dataclass(frozen=True, eq=False)
class WebFolder(Folder):
    """Its members are those for WebGPU."""

    on_wasm: Mapping[str, Model]

    @classmethod
    def of(cls, on_gpu: Folder, on_wasm: Folder) -> "WebFolder":
        return cls(*(getattr(on_gpu, each.name) for each in fields(Folder)), on_wasm.members)  # type: ignore[call-arg]

    @property
    def dtypes(self) -> dict[str, str]:
        """By device, the word by which transformers.js finds its files."""
        bits = min((x.encoding.bits for x in self.layers if x.encoding.has_integer_weights and x.weights), default=8)
        is_shared = all(self.on_wasm[name] is member for name, member in self.members.items())
        own = {8: "int8", 4: "q4", 2: "q2"}.get(bits, "int8")
        return {"webgpu": own, "wasm": own if is_shared else "q8"}

    def _size_of(self, member: str) -> int:
        return self.members[member].size

    def save(self, path: Path) -> None:
        """The float models and any checkpoint stay out, since a page would never ask for them."""
        data = {each for files in self.files.values() for each in files.data}
        others = [x for x in (*self.listing.files, *self.listing.links) if x.suffix.lower() not in _WEIGHTS]
        dtypes = self.dtypes
        with replacing_folder(path, self.root) as folder:
            self.copy([x for x in others if (self.root / x).resolve() not in data and ".onnx" not in x.name], folder)
            (folder / "onnx").mkdir(exist_ok=True)
            for dtype, models in {dtypes["wasm"]: self.on_wasm, dtypes["webgpu"]: self.members}.items():
                for name, model in models.items():
                    assert isinstance(model, OnnxModel)
                    if model.size > writer.MAX_INLINE_BYTES:
                        raise OutputError(f"'{name}' is over 2 GiB, which a browser cannot load; try --bits 4")
                    writer.save(model.stored, folder / "onnx" / f"{name}{_SUFFIXES[dtype]}.onnx")
            _write(folder / _CONFIG, _with_dtypes(read_config(self), dtypes))
            if {Path(_TEMPLATE), Path(_TOKENIZER)} <= set(self.listing.files):
                own = {"chat_template": (self.root / _TEMPLATE).read_text("utf-8")}  # transformers.js looks only there
                _write(folder / _TOKENIZER, read_config(self, _TOKENIZER) | own)


def _write(path: Path, settings: Mapping[str, Any]) -> None:
    path.unlink()  # it may be a link
    path.write_text(json.dumps(settings, indent=2) + "\n")


def read_config(folder: Folder, name: str = _CONFIG) -> dict[str, Any]:
    try:
        return dict(json.loads((folder.root / name).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"transformers.js needs the {name} of {folder.name}, which cannot be read: {error}") from error


def _with_dtypes(config: Mapping[str, Any], dtypes: Mapping[str, str]) -> dict[str, Any]:
    """What the settings said of the earlier files no longer holds."""
    stale = ("use_external_data_format", "kv_cache_dtype")
    settings = {key: value for key, value in dict(config.get(_SETTINGS) or {}).items() if key not in stale}
    devices = {"webgpu": {"dtype": dtypes["webgpu"]}}
    return {**config, _SETTINGS: settings | {"dtype": dtypes["wasm"], "device_config": devices}}

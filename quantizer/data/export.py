"""The settings that an exporter leaves beside a model: its configuration, its tokenizer and its preprocessor's."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantizer.core.errors import DataError
from quantizer.core.ledger import current

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
_MAX_BYTES = 16 << 20  # the largest are tokenizers' lists of added tokens, of about a megabyte


@dataclass(frozen=True)
class Export:
    """The folder of a model's settings. Each file is read when it is first needed."""

    folder: Path | None = None
    _read: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)

    @classmethod
    def beside(cls, model: object) -> "Export":
        """Return the settings of a model that was given by its path. Those of `onnx/model.onnx` are one level up."""
        if not isinstance(model, str | os.PathLike):
            return cls()
        folder = Path(model) if os.path.isdir(model) else Path(model).parent  # noqa: PTH112 (it never raises)
        is_inner = folder.absolute().name == "onnx" and not cls(folder).file("config.json")
        return cls(folder.absolute().parent if is_inner else folder)

    def file(self, *names: str) -> Path | None:
        """Return the first of these files that is there."""
        paths = (self.folder / name for name in names) if self.folder else ()
        if found := next(filter(os.path.isfile, paths), None):
            current().protect(found)
        return found

    def read(self, name: str) -> dict[str, Any]:
        """Return the content of a JSON file, which is empty if there is none. Raise DataError if it is damaged."""
        if name not in self._read:
            self._read[name] = _content(path) if (path := self.file(name)) else {}
        return self._read[name]

    @property
    def config(self) -> dict[str, Any]:
        """The content of config.json, which is empty unless it is a Hugging Face model's. Any program may have one."""
        try:
            found = self.read("config.json")
        except DataError:
            return {}
        return found if "model_type" in found else {}

    def preprocessor(self, kind: str) -> dict[str, Any]:
        """Return the settings of the "image_processor" or the "feature_extractor", which is for sound."""
        nested = self.read(PROCESSOR).get(kind)
        found = nested if isinstance(nested, dict) else self.read(PREPROCESSOR)
        is_for_sound = "sampling_rate" in found
        return found if is_for_sound == (kind == "feature_extractor") else {}


def _content(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise DataError(f"{path} is over the limit of {_MAX_BYTES >> 20} MiB for a model's settings")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not JSON ({error}); mend it, or export the model again") from error
    if not isinstance(content, dict):
        raise DataError(f"{path} holds no settings, which would be a JSON object; export the model again")
    return content

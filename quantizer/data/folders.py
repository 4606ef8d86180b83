"""Listing the files in a folder of samples."""

import os
import re
from pathlib import Path

from quantizer.core.errors import DataError

# Notes, annotations, scripts and models are often kept beside samples. Passing over them needs no warning.
_SIDE_SUFFIXES = """.txt .md .rst .csv .tsv .json .jsonl .xml .yaml .yml .toml .ini .cfg .db .log .cache .html .pdf
    .py .sh .ipynb .tflite .onnx .task .data .c .cc .h .xmp .aae"""
_SIDE_NAMES = ("readme", "license", "licence", "copying", "notice")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def is_side_file(path: Path) -> bool:
    return path.suffix.lower() in _SIDE_SUFFIXES.split() or path.name.lower() in _SIDE_NAMES


def is_note(path: Path) -> bool:
    """Such as README.txt, which is no sample even among texts."""
    return is_side_file(path) and path.stem.lower() in _SIDE_NAMES


def natural_key(name: str) -> tuple[str, str]:
    """Sorts frame2 before frame10."""
    return re.sub(r"\d+", lambda run: run[0].zfill(20), name), name


def files_under(folder: Path) -> tuple[list[Path], set[str]]:
    """In natural order, and the real paths of the folders that were searched. Links are followed, each folder once."""

    def refuse(error: OSError) -> None:
        raise DataError(f"cannot read {error.filename}: {error.strerror}") from error

    found: list[Path] = []
    seen = {os.path.realpath(folder)}
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        real = {os.path.realpath(Path(parent, name)): name for name in sorted(folders) if not is_hidden(name)}
        folders[:] = [name for path, name in real.items() if path not in seen]
        seen.update(real)
        found += [path for name in files if not is_hidden(name) and (path := Path(parent, name)).is_file()]
    return sorted(found, key=lambda path: natural_key(path.as_posix())), seen

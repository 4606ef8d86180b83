"""The files of a model's folder, and which of its ONNX files an application loads."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from quantizer.core.errors import ModelError
from quantizer.core.folders import MANIFEST

#: An export has a few dozen. A folder with more than this was named by mistake, and all of it would be copied.
MAX_FILES = 2000
#: What transformers.js, optimum, sentence-transformers and this tool add to the name of another form of a model.
_VARIANT = re.compile(r"([._](quantized|optimized|opt|b?fp?16|u?int[48]|q[248](f16)?|bnb4|O[1-4]|qu?int8\w*))+$")


@dataclass(frozen=True)
class Listing:
    """Each path is relative to the folder."""

    files: list[Path]
    #: Links that lead out of the folder. They stay links, since a copy would put whatever they name into the output.
    links: list[Path]


def list_files(folder: Path) -> Listing:
    """Return all but what is in hidden folders, such as .git, which would bring the float model along."""

    def refuse(error: OSError) -> None:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from error

    listing = Listing([], [])
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        listing.links.extend(x.relative_to(folder) for name in folders if (x := Path(parent, name)).is_symlink())
        for path in (Path(parent, name) for name in sorted(names) if name != MANIFEST):
            if path.is_symlink() and not _is_own(path, folder):
                listing.links.append(path.relative_to(folder))
            elif path.is_file():
                listing.files.append(path.relative_to(folder))
        if len(listing.files) + len(listing.links) > MAX_FILES:
            raise ModelError(f"{folder} is over the limit of {MAX_FILES:,} files; give the model's own folder")
    return listing


def _is_own(link: Path, folder: Path) -> bool:
    """Tell whether a link names a file of the folder, or its content in the hub's cache."""
    target, root = Path(os.path.realpath(link)), Path(os.path.realpath(folder))
    caches = (each.parent / "blobs" for each in root.parents if each.name == "snapshots")
    return target.is_file() and (target.is_relative_to(root) or target.parent in caches)


def models_among(folder: Path, paths: Iterable[Path]) -> dict[str, Path]:
    """Return each model's file by its name. Of several forms of one, that is the plain one, or else the largest."""
    forms = defaultdict[str, list[Path]](list)
    for path in paths:
        if path.suffix.lower() == ".onnx" and not path.name.startswith("._"):  # macOS leaves those beside a copy
            parents = [part for part in path.parent.parts if part != "onnx"]
            forms[".".join([*parents, _VARIANT.sub("", path.stem) or path.stem])].append(path)

    def preference(path: Path) -> tuple[bool, int]:
        return not _VARIANT.search(path.stem), (folder / path).stat().st_size if (folder / path).exists() else 0

    # An encoder comes before its decoder, since samples are for the first model.
    return {name: max(forms[name], key=preference) for name in sorted(forms, key=lambda x: ("decoder" in x, x))}

"""From whatever the user gives as data to samples, by way of the reader for its kind."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quantizer.core.errors import DataError
from quantizer.core.model import Model
from quantizer.data.options import Data, SampleOptions
from quantizer.data.readers import arrays, images, objects
from quantizer.data.readers.request import MAX_SAMPLES, Request, is_hidden, too_many
from quantizer.data.samples import Samples
from quantizer.formats.opening import entry_point


@dataclass(frozen=True, slots=True)
class Reader:
    """A kind of file that holds samples."""

    suffixes: tuple[str, ...]
    read_file: Callable[[Path, Request], Samples] | None = None
    read_folder: Callable[[Path, Sequence[Path], Request], Samples] | None = None  # is given its files of this kind


_ARRAYS = Reader((".npy", ".npz"), arrays.read_file, arrays.read_folder)
_IMAGES = Reader(images.SUFFIXES, read_folder=images.read_folder)
READERS = (_ARRAYS, _IMAGES)


def load_samples(data: Data, model: Model, options: SampleOptions) -> Samples:
    request = Request(model, entry_point(model, options.signature), options)
    reader = None
    if not isinstance(data, str | os.PathLike):
        samples = objects.read_object(data, request)
    elif os.path.isdir(data):  # noqa: PTH112
        samples, reader = _read_folder(Path(data), request)
    else:
        named = (each.read_file for each in READERS if each.read_file and Path(data).suffix.lower() in each.suffixes)
        samples = next(named, arrays.read_file)(Path(data), request)
    if not samples:
        raise DataError(f"{samples.source} holds no samples")
    if len(samples) > MAX_SAMPLES:
        raise too_many(samples.source)
    if options.scales_pixels and reader is not _IMAGES:
        unused = f"the image options apply to folders of images only: {samples.source} was used as it is"
        samples = samples.with_warnings(unused)
    return replace(samples, stateful=options.stateful)


def _read_folder(folder: Path, request: Request) -> tuple[Samples, Reader]:
    """The most common kind of file in it is read."""
    files = _files_under(folder)
    kinds = {each: [p for p in files if p.suffix.lower() in each.suffixes] for each in READERS if each.read_folder}
    reader = max(kinds, key=lambda each: len(kinds[each]))
    if not (reader.read_folder and kinds[reader]):
        raise DataError(f"{folder} holds no .npy, .npz or image files")
    samples = reader.read_folder(folder, kinds.pop(reader), request)
    strays = [path for paths in kinds.values() for path in paths]
    warnings = [f"passed over {len(strays)} file(s) unlike the rest, such as {str(path)!r}" for path in strays[:1]]
    return replace(samples, warnings=(*warnings, *samples.warnings)), reader


def _files_under(folder: Path) -> list[Path]:
    """In natural order, so that frame2 comes before frame10. Links are followed, each folder once."""

    def refuse(error: OSError) -> None:
        raise DataError(f"cannot read {error.filename}: {error.strerror}") from error

    found: list[Path] = []
    seen = {os.path.realpath(folder)}
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        real = {os.path.realpath(Path(parent, name)): name for name in sorted(folders) if not is_hidden(name)}
        folders[:] = [name for path, name in real.items() if path not in seen]
        seen.update(real)
        found += [path for name in files if not is_hidden(name) and (path := Path(parent, name)).is_file()]
    return sorted(found, key=lambda path: (re.sub(r"\d+", lambda run: run[0].zfill(20), path.as_posix()), path))

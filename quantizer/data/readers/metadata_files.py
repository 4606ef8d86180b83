"""The metadata.csv or metadata.jsonl that gives each file of a folder its label or its transcription."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantizer.core.errors import DataError
from quantizer.core.ledger import current
from quantizer.data.readers import records
from quantizer.data.readers.annotations import annotated, annotation_name
from quantizer.data.readers.class_folders import labelled_by_folder
from quantizer.data.readers.request import ReadRequest
from quantizer.data.readers.table_files import read_table, read_text
from quantizer.data.samples import Samples

NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_FILE_NAMES = ("file_name", "file name", "filename", "file", "path")


def with_annotations(samples: Samples, folder: Path, files: Sequence[Path], request: ReadRequest) -> Samples:
    """Return the samples with what their metadata says, or else their class folders. `files` has each one's file."""
    parents = dict.fromkeys(folder / parent for path in files for parent in path.relative_to(folder).parents)
    found = [path for parent in parents for name in NAMES if (path := parent / name).is_file()]
    values, name = dict[str, Any](), None
    for path in found:
        current().protect(path)
        rows = _rows(path)
        names = dict.fromkeys(key for row in rows for key in row)
        key = next((each for each in _FILE_NAMES if each in names), None)
        if key is None:
            samples = samples.with_warnings(f"{path} was not used, since it has no column 'file_name'")
        elif own := annotation_name(names, request, str(path), is_of_files=True):
            name = own
            for row in rows:
                if values.setdefault(_key(path.parent / str(row.get(key))), row.get(own)) != row.get(own):
                    raise DataError(f"{path} lists {row.get(key)!r} twice, with another {own!r} each time")
        elif request.takes_references:
            samples = samples.with_warnings(f"{path} has no column 'transcription' or 'text'; give --label-column")
    listed = [at for at, path in enumerate(files) if _key(path) in values]
    if name and len(listed) < len(files):
        missing = next(path for path in files if _key(path) not in values)
        fate = "were left out" if listed else "have no annotation"
        warning = f"{len(files) - len(listed)} file(s) are not in {found[0]}, such as {missing.name!r}, and {fate}"
        samples = samples.with_warnings(warning)
    if name and listed:
        return annotated(samples.select(listed), [values[_key(files[at])] for at in listed], name, request)
    return samples if request.takes_references else labelled_by_folder(samples, folder, files, request)


def _rows(path: Path) -> list[dict[str, Any]]:
    if path.suffix == ".jsonl":
        lines = enumerate(read_text(path).split("\n"), 1)
        rows = [records.parsed(line, f"{path}, line {number}") for number, line in lines if line.strip()]
        return [row for row in rows if isinstance(row, dict)]
    columns = read_table(path).columns(has_header=True)
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _key(path: Path) -> str:
    """Windows parts a path by backslashes, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", os.path.abspath(str(path).replace("\\", "/")))  # noqa: PTH100 (links stay)

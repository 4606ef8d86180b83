"""What a record or a table's row says of its sample: its class, or the text to write for it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantizer.core.errors import DataError
from quantizer.data import feeds, labels
from quantizer.data.readers.request import ReadRequest
from quantizer.data.samples import Sample, Samples

_CLASSES = ("label", "labels", "sentiment")
_REFERENCES = (
    "transcription", "transcript", "reference", "target", "targets", "target_text", "translation", "summary",
    "highlights", "output", "label", "labels",
)  # fmt: skip
#: Beside a file's name, a text can only be what is said or shown in that file.
_CAPTIONS = ("text", "sentence", "caption")


def annotation_name(names: Collection[str], request: ReadRequest, where: str, is_of_files: bool = False) -> str | None:
    """Return which of the fields or columns holds the annotation. Their names are in lower case."""
    if (given := request.options.label_column) is not None:
        request.used.add("label_column")
        return named(given, names, "--label-column", where)
    texts = {name.strip().lower() for name in request.options.text_columns}
    known: Sequence[str]
    if request.takes_references:
        known = (*_REFERENCES[:3], *_CAPTIONS, *_REFERENCES[3:]) if is_of_files else _REFERENCES
    else:
        known = (*_CLASSES, *sorted(filter(feeds.sounds_like_labels, names), key=len))
    return next((name for name in known if name in names and name not in texts), None)


def named(given: str, names: Collection[str], option: str, where: str) -> str:
    """Return the name that an option gives, or the one at that place from 1."""
    name, listed = str(given).strip().lower(), list(names)
    if name in names:
        return name
    if name.isdecimal() and len(name) < 9 and 1 <= int(name) <= len(listed):
        return listed[int(name) - 1]
    raise DataError(f"{option}: {where} has no {given!r}; it has: {', '.join(map(repr, listed[:20]))}")


def annotated(samples: Samples, values: Sequence[Any], name: str, request: ReadRequest) -> Samples:
    """Return the samples with a reference or a label each. Values that are neither give a warning instead."""
    try:
        fields = [_field(value, request, f"sample {at + 1}") for at, value in enumerate(values)]
    except DataError as error:
        return samples.with_warnings(labels.unused(samples.source, name, error))
    by_index = dict(zip(samples.indices, fields, strict=True))

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for index, sample in zip(indices, samples.read(indices), strict=True):
            yield replace(sample, **by_index[index])

    return replace(samples, read=read)


def _field(value: Any, request: ReadRequest, where: str) -> dict[str, Any]:
    if request.takes_references:
        if not isinstance(value, str):
            raise DataError(f"{where} has no text there")
        return {"reference": value}
    if value is None or value == "":
        raise DataError(f"{where} has none")
    if isinstance(value, str):
        value = _class_in(value.strip(), request.class_names)
    try:
        return {"label": labels.class_of(np.asarray(value), request.class_names, where)}
    except ValueError as error:  # a ragged list
        raise DataError(f"{where} has no one class") from error


def _class_in(cell: str, names: labels.ClassNames | None) -> str | float:
    """A table has only text. A class may be called "5", and that need not be its number."""
    if names and names.number(cell) is not None:
        return cell
    try:
        return float({"true": "1", "false": "0"}.get(cell.lower(), cell.replace(",", ".")))
    except ValueError:
        return cell

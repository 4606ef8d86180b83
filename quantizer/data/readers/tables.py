"""The rows of a CSV or TSV file as samples: numbers for the model's inputs, or text."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from quantizer.data import feeds, layouts
from quantizer.data.readers import records, text
from quantizer.data.readers.annotations import annotated, annotation_name, named
from quantizer.data.readers.arrays import read_columns
from quantizer.data.readers.request import ReadRequest
from quantizer.data.readers.table_files import Table, read_table
from quantizer.data.samples import Samples, joined
from quantizer.numerics import Array

_Columns = Mapping[str, Sequence[str]]
_ROW_NUMBERS = re.compile(r"unnamed: \d+|id|idx|index|row")
_TITLE_ROWS = 4  # that a spreadsheet may have above its header
_WORDS_OF_A_TEXT = 3  # on average; a column with fewer holds tags or ids


def read_folder(folder: Path, files: Sequence[Path], request: ReadRequest) -> Samples:
    return joined([read_file(path, request) for path in files], str(folder))


def read_file(path: Path, request: ReadRequest) -> Samples:
    table = read_table(path)
    has_header = _has_header(table, request)
    columns, lines = table.columns(has_header), table.lines[has_header:]
    if not lines:
        raise DataError(f"{path} holds a header but no rows")
    label = annotation_name(columns, request, str(path))
    others = {name: cells for name, cells in columns.items() if name != label}
    wordy = [name for name, cells in others.items() if sum(table.number(x) is None for x in cells) > len(cells) / 2]
    if request.options.text_columns or (wordy and text.takes_text(request)):
        chosen = _text_columns(columns, wordy, request, path)
        rest = [name for name in others if name not in chosen]
        if label is None and not has_header and len(rest) == 1:
            label = rest[0]
        texts = {f"{path.name}:{n}": [columns[name][at] for name in chosen] for at, n in enumerate(lines)}
        samples = text.read_texts(texts, request, str(path))
    else:
        samples, label = _numbers(table, others, lines, label, request)
    return annotated(samples, columns[label], label, request) if label and not samples.workload.logits else samples


def _has_header(table: Table, request: ReadRequest) -> bool:
    """Tell whether the first row has a known name, or a word above a column of numbers."""
    first, rest, options = [cell.lower() for cell in table.rows[0]], table.rows[1:], request.options
    given = (*options.text_columns, str(options.label_column or ""), *(port.name for port in request.entry.inputs))
    names = {name.strip().lower() for name in given if name and not name.isdecimal()} | {*records.TEXT_NAMES, "label"}
    if not names.isdisjoint(first) or first == list(map(str, range(max(len(first), 3)))):  # as pandas numbers columns
        return True
    for row, line in zip(rest[:_TITLE_ROWS], table.lines[1:], strict=False):
        if len(row) > 1 and not names.isdisjoint(cell.lower() for cell in row):
            raise DataError(f"{table.path}, line {line}, seems to be the header; remove the rows above it")
    return any(
        table.number(cell) is None and bool(rest) and table.number(rest[0][at]) is not None
        for at, cell in enumerate(first)
    )


def _text_columns(columns: _Columns, wordy: Sequence[str], request: ReadRequest, path: Path) -> list[str]:
    if given := request.options.text_columns:
        request.used.add("text_column")
        return [named(name, columns, "--text-column", str(path)) for name in given]
    long = [name for name in wordy if np.mean([len(cell.split()) for cell in columns[name]]) >= _WORDS_OF_A_TEXT]
    if found := records.known_fields(wordy):
        return list(found)
    if len(long or wordy) == 1:
        return list(long or wordy)
    raise DataError(f"{path} has text in {', '.join(map(repr, long or wordy))}; name the model's with --text-column")


def _numbers(
    table: Table, columns: _Columns, lines: Sequence[int], label: str | None, request: ReadRequest
) -> tuple[Samples, str | None]:
    """Return the samples, and the name of the column of labels, which may only show by being one too many."""
    inputs, path, notes = request.inputs_among(), table.path, []
    if len(inputs) > 1 and all(port.name.lower() in columns for port in inputs):
        names = {port: [port.name.lower()] for port in inputs}
    else:
        port, own = request.only_input(f"{path} holds rows of numbers, and no column for each input"), list(columns)
        width = None if port.has_free_length else math.prod(port.shape)
        if len(own) != width and (_ROW_NUMBERS.fullmatch(own[0]) or not table.rows[0][0]):
            own.pop(0)
        if label is None and width and len(own) == width + 1:
            ends = [name for name in dict.fromkeys((own[0], own[-1])) if _may_be_classes(columns[name], table)]
            if len(ends) == 1:
                own.remove(label := ends[0])
                notes.append(f"Column {label!r} of {path} was taken as the labels. --label-column names another.")
        if width and len(own) != width:
            advice = "; name the column that is no input with --label-column" if len(own) == width + 1 else ""
            raise DataError(
                f"{path} has {len(own)} column(s) beside any labels, but input {port.name!r} takes {width} numbers, "
                f"as {feeds.shape_text(port)}{advice}"
            )
        names = {port: own}
    arrays = {port.name: _array(table, {x: columns[x] for x in own}, lines, port) for port, own in names.items()}
    return replace(read_columns(arrays, request, str(path)), notes=tuple(notes)), label


def _may_be_classes(cells: Sequence[str], table: Table) -> bool:
    distinct = set(cells)
    is_whole = all((number := table.number(cell)) is None or (number >= 0 and number.is_integer()) for cell in distinct)
    return is_whole and 1 < len(distinct) <= len(cells) / 2


def _array(table: Table, columns: _Columns, lines: Sequence[int], port: Port) -> Array:
    """Return a row for each sample, in the input's shape."""
    if port.dtype.kind in "SUO":
        return np.array(list(columns.values())).T
    values = np.array([[table.number(cell) for cell in cells] for cells in columns.values()], float).T
    for row, column in np.argwhere(np.isnan(values))[:1].tolist():
        name = list(columns)[column]
        raise DataError(f"{table.path}, line {lines[row]}, has {columns[name][row]!r} in column {name!r}, not a number")
    free = [axis for axis, is_free in enumerate(port.dynamic) if is_free and (axis or len(port.shape) == 1)]
    try:
        values = values.reshape(len(values), *(-1 if axis in free else n for axis, n in enumerate(port.shape)))
    except ValueError as error:
        raise DataError(
            f"{table.path} has {len(columns)} column(s), which give input {port.name!r}, {feeds.shape_text(port)}, "
            "no one shape; give --input-shape"
        ) from error
    # Whole numbers up to 255 are pixels, which the image options then scale.
    is_bytes = 1 < values.max() <= 255 and values.min() >= 0 and not (values % 1).any()
    return values.astype(np.uint8) if is_bytes and layouts.as_picture(values[0]) is not None else values

"""Arrays as samples: in memory, in an .npy or .npz, or in a folder of those."""

from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from quantizer.data import feeds, labels
from quantizer.data.readers import text
from quantizer.data.readers.array_files import StoredArray, stored_arrays
from quantizer.data.readers.request import MAX_SAMPLES, ReadRequest, too_many
from quantizer.data.samples import Sample, Samples, joined
from quantizer.numerics import Array

_Column = StoredArray | Array


def read_file(path: Path, request: ReadRequest, title: str = "") -> Samples:
    return read_columns(stored_arrays(path), request, str(path), title)


def read_folder(folder: Path, files: Sequence[Path], request: ReadRequest) -> Samples:
    stems = {path.stem for path in files if path.suffix.lower() == ".npy"}
    if len(stems) == len(files) > 1 and _is_one_for_each_input(stems, request):  # an .npz, unpacked
        columns = {name: array for path in files for name, array in stored_arrays(path).items()}
        return read_columns(columns, request, str(folder))
    parts = [read_file(path, request, path.relative_to(folder).as_posix()) for path in files]
    whole = joined(parts, str(folder))
    return replace(whole, warnings=whole.warnings[:1])  # every file would give much the same warning


def _is_one_for_each_input(names: Collection[str], request: ReadRequest) -> bool:
    inputs = request.inputs_among(names)
    if len(inputs) > 1 and len(names) == len(inputs):
        return True
    if len(names) != len(inputs) + 1:
        return False
    # Numbered files, such as class_1.npy and class_2.npy, are samples even though they sound like labels.
    return (
        sum(feeds.sounds_like_labels(name) for name in names if not any(feeds.name_for(p, [name]) for p in inputs)) == 1
    )


def read_columns(arrays: Mapping[str, _Column], request: ReadRequest, where: str, title: str = "") -> Samples:
    """One array for each input, with samples along axis 0, or else holding just one sample."""
    if windows := text.token_ids(arrays, request, where):
        return windows
    inputs = request.inputs_among(arrays)
    names, label_name = feeds.assign(arrays, inputs, where)
    columns = [arrays[name] for name in names]
    places = [f"{where}: array {name!r}" for name in names]
    stacked = _is_stacked(columns, inputs, places)
    for column, port, place in zip(columns, inputs, places, strict=True):
        feeds.check_storage(column.shape[stacked:], column.dtype, port, place)
    warnings = []
    if label_name and label_name != feeds.LABELS and columns:
        try:
            _check_classes(arrays[label_name], _count(columns[0], stacked), stacked, request)
        except DataError as error:  # it may be anything else, such as the target of a regression
            warnings.append(labels.unused(where, label_name, error))
            label_name = None
    if label_name:
        columns.append(arrays[label_name])
        labels.check_storage(columns[-1].shape[stacked:], columns[-1].dtype, where)
    counts = [_count(column, stacked) for column in columns]
    if len(set(counts)) > 1:
        found = ", ".join(f"{name!r} has {count}" for name, count in zip([*names, label_name], counts, strict=False))
        raise DataError(f"{where} has different numbers of samples in its arrays: {found}")
    count = counts[0] if counts else 0
    if count > MAX_SAMPLES:
        raise too_many(where)

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(_rows(column, indices, stacked))) for column in columns]
            for index, *values in zip(indices, *streams, strict=True):
                name = title if title and count == 1 else f"{title}#{index}"
                place = f"{where}: sample {index}"
                label = labels.class_of(values.pop(), request.class_names, place) if label_name else None
                yield request.sample(dict(zip(inputs, values, strict=True)), label, name, place)

    return request.samples(where, count, read, warnings)


def _count(column: _Column, stacked: bool) -> int:
    return column.shape[0] if stacked and column.shape else 1


def _check_classes(column: _Column, count: int, stacked: bool, request: ReadRequest) -> None:
    if _count(column, stacked) != count or count > MAX_SAMPLES:
        raise DataError(f"it has {_count(column, stacked)} rows for {count} samples")
    labels.check_storage(column.shape[stacked:], column.dtype, "it")
    for index, row in enumerate(_rows(column, range(count), stacked)):
        labels.class_of(row, request.class_names, f"sample {index}")


def _is_stacked(columns: Sequence[_Column], inputs: Sequence[Port], places: Sequence[str]) -> bool:
    pairs = list(zip(columns, inputs, strict=True))
    fits = [bool(column.shape) and feeds.fitted_shape(column.shape[1:], port) is not None for column, port in pairs]
    is_one = all(feeds.fitted_shape(column.shape, port) is not None for column, port in pairs)
    if all(fits):
        # Where axes are free, both readings can fit. Then a sample may lack its leading 1, but nothing more.
        is_plain = all(len(column.shape) >= len(port.shape) for column, port in pairs)
        return not is_one or (is_plain and len({column.shape[0] for column in columns}) == 1)
    if is_one:
        return False
    column, port = pairs[wrong := fits.index(False)]
    is_stack = len(column.shape) >= max(len(port.shape), 1) or len(column.shape) in (1, 2)
    raise feeds.misfit(column.shape, port, places[wrong], stacked=is_stack)


def _rows(column: _Column, indices: Sequence[int], stacked: bool) -> Generator[Array, None, None]:
    if not (stacked and column.shape):
        yield from (column.whole() if isinstance(column, StoredArray) else column for _ in indices)
    elif isinstance(column, StoredArray):
        yield from column.rows(indices)
    else:
        yield from (column[index, ...] for index in indices)

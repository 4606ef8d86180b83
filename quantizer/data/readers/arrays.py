"""Arrays as samples: in memory, in an .npy or .npz, or in a folder of those."""

import bisect
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from quantizer.data import feeds
from quantizer.data.readers.array_files import StoredArray, stored_arrays
from quantizer.data.readers.request import MAX_SAMPLES, Request, too_many
from quantizer.data.samples import Sample, Samples
from quantizer.numerics import Array

_Column = StoredArray | Array


def read_file(path: Path, request: Request, title: str = "") -> Samples:
    return read_columns(stored_arrays(path), request, str(path), title)


def read_folder(folder: Path, files: Sequence[Path], request: Request) -> Samples:
    stems = {path.stem for path in files if path.suffix.lower() == ".npy"}
    if len(stems) == len(files) == len(request.entry.inputs) + (feeds.LABELS in stems) > 1:  # an .npz, unpacked
        columns = {name: array for path in files for name, array in stored_arrays(path).items()}
        return read_columns(columns, request, str(folder))
    parts = [read_file(path, request, path.relative_to(folder).as_posix()) for path in files]
    starts = [0, *itertools.accumulate(map(len, parts))]

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for part, run in itertools.groupby(indices, lambda index: bisect.bisect_right(starts, index) - 1):
            yield from parts[part].read([index - starts[part] for index in run])

    return Samples(str(folder), range(starts[-1]), read)


def read_columns(arrays: Mapping[str, _Column], request: Request, where: str, title: str = "") -> Samples:
    """One array for each input, with samples along axis 0, or else holding just one sample."""
    inputs = request.entry.inputs
    names, labels = feeds.assign(arrays, inputs, where)
    columns = [arrays[name] for name in names]
    places = [f"{where}: array {name!r}" for name in names]
    stacked = _is_stacked(columns, inputs, places)
    for column, port, place in zip(columns, inputs, places, strict=True):
        feeds.check_storage(column.shape[stacked:], column.dtype, port, place)
    if labels:
        columns.append(arrays[labels])
        feeds.check_labels(columns[-1].shape[stacked:], columns[-1].dtype, where)
    counts = [column.shape[0] if stacked and column.shape else 1 for column in columns]
    if len(set(counts)) > 1:
        found = ", ".join(f"{name!r} has {count}" for name, count in zip([*names, labels], counts, strict=False))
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
                label = feeds.class_of(values.pop(), place) if labels else None
                yield request.sample(values, label, name, place)

    return Samples(where, range(count), read)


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

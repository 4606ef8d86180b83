"""Samples in every form that a user may give them, read one at a time."""

import bisect
import itertools
import math
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from quantizer.core.runner import Call
from quantizer.data import feeds
from quantizer.data.array_files import MAX_EXPANDED_BYTES, StoredArray, stored_arrays
from quantizer.data.feeds import Sample
from quantizer.data.images import SUFFIXES, ImageFolder, ImageOptions, is_hidden
from quantizer.data.spool import Spool
from quantizer.numerics.encoded import Array

__all__ = ["Data", "ImageOptions", "Sample", "Samples", "load_samples", "random_samples"]

MAX_SAMPLES = 1_000_000
RANDOM_SAMPLES = 16

Data: TypeAlias = str | os.PathLike[str] | Array | Mapping[str, Any] | Iterable[Any] | Callable[[], Iterable[Any]]
_Read = Callable[[Sequence[int]], Iterator[Sample]]
_Column = StoredArray | Array


@dataclass(frozen=True, slots=True, eq=False)
class Samples:
    """Can be iterated any number of times, always giving the same. Feeds must not be changed in place."""

    source: str  # what messages call them
    indices: Sequence[int]
    read: _Read
    stateful: bool = False  # whether each follows on from the one before, so that state is kept between them
    is_random: bool = False
    is_images: bool = False
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Sample]:
        return self.read(self.indices)

    def select(self, indices: Iterable[int]) -> "Samples":
        """Those at the given positions. Ascending order reads fastest."""
        return replace(self, indices=[self.indices[index] for index in indices])

    def spread(self, count: int) -> "Samples":
        """At most `count`, from all over; the first ones if they are stateful."""
        if count >= len(self):
            return self
        return self.select(range(count) if self.stateful else _scattered(len(self), count))

    def split(self) -> tuple["Samples", "Samples"]:
        """Three quarters to calibrate on, and a quarter held out. A lone sample leaves none to hold out."""
        count = max(len(self) // 4, 1) if len(self) > 1 else 0
        held = range(len(self) - count, len(self)) if self.stateful else _scattered(len(self), count)
        return self.select(sorted(set(range(len(self))) - set(held))), self.select(held)


def _scattered(total: int, count: int) -> list[int]:
    """One position in each of `count` equal runs. A fixed stride would miss classes that come in rotation."""
    edges = [total * run // count for run in range(count + 1)] if count else []
    golden = (math.sqrt(5) - 1) / 2
    return [low + int((high - low) * ((n + 1) * golden % 1)) for n, (low, high) in enumerate(itertools.pairwise(edges))]


def load_samples(
    data: Data,
    inputs: Sequence[Port],
    images: ImageOptions | None = None,
    *,
    stateful: bool = False,
    signature: str | None = None,
) -> Samples:
    """`signature` picks among the `(signature, inputs)` pairs that a representative dataset may yield."""
    images = images or ImageOptions()
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        samples = _folder(path, inputs, images) if os.path.isdir(path) else _file(path, inputs)  # noqa: PTH112
    elif isinstance(data, Mapping):
        samples = _columns({str(key): _array(value, f"data[{key!r}]") for key, value in data.items()}, inputs, "data")
    elif hasattr(data, "__array__"):
        samples = _columns({"data": _array(data, "data")}, inputs, "data")
    else:
        samples = _stream(data() if callable(data) else data, inputs, signature)
    if not samples:
        raise DataError(f"{samples.source} holds no samples")
    if len(samples) > MAX_SAMPLES:
        raise _too_many(samples.source)
    if images.is_given and not samples.is_images:
        unused = f"the image options apply to folders of images only: {samples.source} was used as it is"
        samples = replace(samples, warnings=(*samples.warnings, unused))
    return replace(samples, stateful=stateful)


def random_samples(
    inputs: Sequence[Port], count: int = RANDOM_SAMPLES, *, seed: int = 0, stateful: bool = False
) -> Samples:
    """Floats from 0 to 1, a quantized input's whole range, and only 0 and 1 for integers, which may be indices."""
    for port in inputs:
        feeds.check_storage(port.shape, port.dtype, port, "the model")

    def values(port: Port, generator: "np.random.Generator") -> Array:
        if port.quantization:
            limits = np.iinfo(port.dtype)
            return generator.integers(limits.min, limits.max, port.shape, port.dtype, endpoint=True)
        if port.dtype.kind in "fc":
            return generator.random(port.shape, np.float32)
        if port.dtype.kind not in "biu":
            raise DataError(f"input {port.name!r} takes text, which cannot be made up; give samples with --data")
        bits = generator.integers(0, 2, port.shape)
        bits[(..., slice(1)) if bits.ndim else ()] = 1  # a mask that hides a whole row would divide by zero
        return bits

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for index in indices:
            generator = np.random.default_rng((seed, index))
            made = {port.name: feeds.feed(values(port, generator), port, "random input") for port in inputs}
            yield Sample((Call(None, made),), None, f"random #{index}")

    return Samples("random inputs", range(count), read, stateful, is_random=True)


def _too_many(where: str) -> DataError:
    limit = f"{MAX_SAMPLES:,} samples or {MAX_EXPANDED_BYTES >> 30} GiB"
    return DataError(f"{where} is over the limit of {limit}; a few hundred samples are enough")


def _array(value: object, where: str) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{where} is not an array: {error}") from error


def _file(path: Path, inputs: Sequence[Port], title: str = "") -> Samples:
    return _columns(stored_arrays(path), inputs, str(path), title)


def _columns(arrays: Mapping[str, _Column], inputs: Sequence[Port], where: str, title: str = "") -> Samples:
    """One array for each input, with samples along axis 0, or else holding just one sample."""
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
        raise _too_many(where)

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(_rows(column, indices, stacked))) for column in columns]
            for index, *values in zip(indices, *streams, strict=True):
                name = title if title and count == 1 else f"{title}#{index}"
                label = values.pop() if labels else None
                yield _sample(values, label, inputs, name, f"{where}: sample {index}")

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


def _sample(values: Sequence[Array], label: Array | None, inputs: Sequence[Port], name: str, where: str) -> Sample:
    fed = {port.name: feeds.feed(value, port, where) for port, value in zip(inputs, values, strict=True)}
    is_codes = any(map(feeds.holds_codes, values, inputs))
    return Sample((Call(None, fed),), None if label is None else feeds.class_of(label, where), name, is_codes)


def _folder(folder: Path, inputs: Sequence[Port], options: ImageOptions) -> Samples:
    files = _files_under(folder)
    arrays = [path for path in files if path.suffix.lower() in (".npy", ".npz")]
    pictures = [path for path in files if path.suffix.lower() in SUFFIXES]
    if not arrays and not pictures:
        raise DataError(f"{folder} holds no .npy, .npz or image files")
    is_images = len(pictures) > len(arrays)
    strays = arrays if is_images else pictures
    warnings = [f"passed over {len(strays)} file(s) unlike the rest, such as {str(path)!r}" for path in strays[:1]]
    if is_images:
        images = ImageFolder(folder, pictures, inputs, options)
        told = (*warnings, *images.warnings)
        return Samples(str(folder), range(len(images)), images.read, is_images=True, warnings=told)
    stems = {path.stem for path in arrays if path.suffix.lower() == ".npy"}
    if len(stems) == len(arrays) == len(inputs) + (feeds.LABELS in stems) > 1:  # an .npz, unpacked
        columns = {name: array for path in arrays for name, array in stored_arrays(path).items()}
        return replace(_columns(columns, inputs, str(folder)), warnings=tuple(warnings))
    parts = [_file(path, inputs, path.relative_to(folder).as_posix()) for path in arrays]
    starts = [0, *itertools.accumulate(map(len, parts))]

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for part, run in itertools.groupby(indices, lambda index: bisect.bisect_right(starts, index) - 1):
            yield from parts[part].read([index - starts[part] for index in run])

    return Samples(str(folder), range(starts[-1]), read, warnings=tuple(warnings))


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


def _stream(items: object, inputs: Sequence[Port], signature: str | None) -> Samples:
    """Read once and kept, since an iterator cannot be read twice and a generator may give other values next time."""
    if not isinstance(items, Iterable) or isinstance(items, bytes | bytearray):
        raise DataError(
            f"data must be a path, a dict of arrays, an iterable or a generator function, not {type(items).__name__}"
        )
    spool, labels = Spool(), []
    for position, item in enumerate(items):
        if position == MAX_SAMPLES or spool.nbytes > MAX_EXPANDED_BYTES:
            raise _too_many("data")
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], Mapping):
            if signature not in (None, item[0]):
                continue
            item = item[1]
        sample = _item(item, inputs, f"data: sample {position}")
        spool.append(sample.feeds)
        labels.append(sample.label)

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        return (Sample((Call(None, spool[index]),), labels[index], f"#{index}") for index in indices)

    return Samples("data", range(len(spool)), read)


def _item(item: object, inputs: Sequence[Port], where: str) -> Sample:
    label = None
    if isinstance(item, Mapping):
        named = {str(key): value for key, value in item.items()}
        names, labels = feeds.assign(named, inputs, where)
        values, label = [named[name] for name in names], _array(named[labels], where) if labels else None
    else:
        values = list(item) if isinstance(item, list | tuple) else [item]
    if len(values) != len(inputs):
        raise DataError(
            f"{where} has {len(values)} array(s), but the model takes {len(inputs)}: "
            f"{', '.join(port.name for port in inputs)}. To give a class, yield a dict with {feeds.LABELS!r}"
        )
    return _sample([_array(value, where) for value in values], label, inputs, "", where)

"""Python objects as samples: an array, a dict of arrays, or anything that yields samples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.runner import Call
from quantizer.data import feeds
from quantizer.data.readers.array_files import MAX_EXPANDED_BYTES
from quantizer.data.readers.arrays import read_columns
from quantizer.data.readers.request import MAX_SAMPLES, Request, too_many
from quantizer.data.samples import Sample, Samples
from quantizer.data.spool import Spool
from quantizer.numerics import Array


def read_object(data: object, request: Request) -> Samples:
    if isinstance(data, Mapping):
        return read_columns({str(key): _array(value, f"data[{key!r}]") for key, value in data.items()}, request, "data")
    if hasattr(data, "__array__"):
        return read_columns({"data": _array(data, "data")}, request, "data")
    return _stream(data() if callable(data) else data, request)


def _array(value: object, where: str) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{where} is not an array: {error}") from error


def _stream(items: object, request: Request) -> Samples:
    """Read once and kept, since an iterator cannot be read twice and a generator may give other values next time."""
    if not isinstance(items, Iterable) or isinstance(items, bytes | bytearray):
        raise DataError(
            f"data must be a path, a dict of arrays, an iterable or a generator function, not {type(items).__name__}"
        )
    spool, labels, signature = Spool(), [], request.entry.signature
    for position, item in enumerate(items):
        if position == MAX_SAMPLES or spool.nbytes > MAX_EXPANDED_BYTES:
            raise too_many("data")
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], Mapping):
            if signature not in (None, item[0]):
                continue
            item = item[1]
        sample = _item(item, request, f"data: sample {position}")
        spool.append(sample.feeds)
        labels.append(sample.label)

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        return (Sample((Call(signature, spool[index]),), labels[index], f"#{index}") for index in indices)

    return Samples("data", range(len(spool)), read)


def _item(item: object, request: Request, where: str) -> Sample:
    inputs, label = request.entry.inputs, None
    if isinstance(item, Mapping):
        named = {str(key): value for key, value in item.items()}
        names, labels = feeds.assign(named, inputs, where)
        values = [named[name] for name in names]
        label = feeds.class_of(_array(named[labels], where), where) if labels else None
    else:
        values = list(item) if isinstance(item, list | tuple) else [item]
    if len(values) != len(inputs):
        raise DataError(
            f"{where} has {len(values)} array(s), but the model takes {len(inputs)}: "
            f"{', '.join(port.name for port in inputs)}. To give a class, yield a dict with {feeds.LABELS!r}"
        )
    return request.sample([_array(value, where) for value in values], label, "", where)

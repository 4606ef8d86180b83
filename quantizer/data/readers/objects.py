"""Python objects as samples: an array, a dict of arrays, or anything that yields samples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.runner import Call
from quantizer.data import feeds, labels
from quantizer.data.layouts import as_picture
from quantizer.data.names import named_kind
from quantizer.data.readers.array_files import MAX_EXPANDED_BYTES
from quantizer.data.readers.arrays import read_columns
from quantizer.data.readers.request import MAX_SAMPLES, ReadRequest, too_many
from quantizer.data.samples import Sample, Samples, Workload
from quantizer.data.spool import Spool
from quantizer.numerics import Array


def read_object(data: object, request: ReadRequest, request_for: Callable[[str], ReadRequest | None]) -> Samples:
    """`request_for` takes the signature of a `(signature, dict)` pair, and gives None if the pair is not wanted."""
    if isinstance(data, Mapping):
        return read_columns({str(key): _array(value, f"data[{key!r}]") for key, value in data.items()}, request, "data")
    if hasattr(data, "__array__"):
        return read_columns({"data": _array(data, "data")}, request, "data")
    items = data() if callable(data) else data
    if not isinstance(items, Iterable) or isinstance(items, bytes | bytearray):
        raise DataError(
            f"data must be a path, a dict of arrays, an iterable or a generator function, not {type(items).__name__}"
        )
    kept = KeptSamples("data", request.workload)
    for position, item in enumerate(items):
        if position == MAX_SAMPLES:
            raise too_many("data")
        is_pair = (
            isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], Mapping)
        )
        if target := request_for(item[0]) if is_pair else request:
            where = f"data: sample {position}"
            for sample in _unbatched(_by_name(item[1] if is_pair else item, target, where), target, where):
                kept.add(sample, target, f"#{len(kept)}", where)
    return kept.samples()


def _by_name(item: object, request: ReadRequest, where: str) -> object:
    """Return an item as a dict, if it can be one. Keras and PyTorch give the inputs and then their labels."""
    values, inputs = list(item) if isinstance(item, list | tuple) else [item], request.inputs_among()
    if len(values) == 2 and isinstance(values[0], Mapping):
        return {**values[0], feeds.LABELS: values[1]}
    if isinstance(item, Mapping) or len(inputs) < len(values) == len(request.entry.inputs):
        return item
    is_labelled = len(values) == len(inputs) + 1 > 1 and _array(values[-1], where).ndim <= 2
    names = [*(port.name for port in inputs), *([feeds.LABELS] if is_labelled else [])]
    return dict(zip(names, values, strict=True)) if len(names) == len(values) else item


def _unbatched(item: object, request: ReadRequest, where: str) -> list[object]:
    """Return the samples of a batch, or else the item itself.

    A free first axis may also count the steps of a sequence or the nodes of a graph. So it is taken as a batch only
    where there is a label for each row, or the inputs are pictures or tokens.
    """
    if not isinstance(item, Mapping):
        return [item]
    named = {str(key): value for key, value in item.items()}
    inputs = request.inputs_among(named)
    names, label = feeds.assign(named, inputs, where)
    arrays = {name: _array(named[name], where) for name in names}
    counts, pairs = {x.shape[:1] for x in arrays.values()}, list(zip(arrays.values(), inputs, strict=False))
    if len(counts) != 1 or (count := sum(counts.pop())) < 2:
        return [item]
    if any(feeds.fitted_shape(x.shape[1:], port) is None for x, port in pairs):
        return [item]
    is_labelled = label is not None and _array(named[label], where).shape[:1] == (count,)
    is_known = any(as_picture(x[:1]) is not None and x.ndim == 4 for x, _ in pairs) or any(
        named_kind(port) == "tokens" and x.ndim == 2 for x, port in pairs
    )
    if not (is_labelled or is_known) and all(feeds.fitted_shape(x.shape, port) for x, port in pairs):
        return [item]
    if label is not None:
        arrays[label] = _array(named[label], where)
        if not is_labelled:
            raise DataError(f"{where} is a batch of {count}, but its {label!r} has shape {arrays[label].shape}")
    return [{name: x[row] for name, x in arrays.items()} for row in range(count)]


class KeptSamples:
    """Samples that the user's code gave once. An iterator cannot be read twice, and a function may vary."""

    def __init__(self, source: str, workload: Workload) -> None:
        self._source, self._workload, self._spool = source, workload, Spool()
        self._details: list[tuple[str | None, int | None, str, bool]] = []
        self._unused: dict[str, str] = {}  # a warning for each name that only sounds like labels

    def __len__(self) -> int:
        return len(self._details)

    def add(self, item: object, request: ReadRequest, name: str, where: str) -> None:
        """One sample: a dict by name, a list in the inputs' order, or one array."""
        label = None
        if isinstance(item, Mapping):
            named = {str(key): value for key, value in item.items()}
            inputs = request.inputs_among(named)
            names, label_name = feeds.assign(named, inputs, where)
            values = [named[each] for each in names]
            label = self._label(named[label_name], label_name, request, where) if label_name else None
        else:
            values = list(item) if isinstance(item, list | tuple) else [item]
            inputs = list(request.entry.inputs) if len(values) == len(request.entry.inputs) else request.inputs_among()
        if len(values) != len(inputs):
            raise DataError(
                f"{where} has {len(values)} array(s), but the model takes {len(inputs)}: "
                f"{', '.join(port.name for port in inputs)}. To give a class, use a dict with {feeds.LABELS!r}"
            )
        arrays = {port: _array(value, where) for port, value in zip(inputs, values, strict=True)}
        sample = request.sample(arrays, label, name, where)
        self._spool.append(sample.feeds)
        self._details.append((request.entry.signature, label, name, sample.is_codes))
        if self._spool.nbytes > MAX_EXPANDED_BYTES:
            raise too_many(self._source)

    def samples(self) -> Samples:
        warnings = tuple(self._unused.values())
        return Samples(
            self._source,
            range(len(self)),
            self._read,
            self._workload,
            warnings=warnings,
            signature_of=lambda at: self._details[at][0],
        )

    def _label(self, value: object, name: str, request: ReadRequest, where: str) -> int | None:
        try:
            return labels.class_of(_array(value, where), request.class_names, where)
        except DataError as error:
            if name == feeds.LABELS:
                raise
            self._unused.setdefault(name, labels.unused(self._source, name, error))
            return None

    def _read(self, indices: Sequence[int]) -> Iterator[Sample]:
        for index in indices:
            signature, label, name, is_codes = self._details[index]
            yield Sample((Call(signature, self._spool[index]),), None if self._unused else label, name, is_codes)


def _array(value: object, where: str) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{where} is not an array: {error}") from error

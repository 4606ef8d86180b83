"""Constants whose bytes lie outside the .tflite file, in external buffers."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tflite_schema.graph import FormatError, UnknownFormat, printable
from tflite_schema.tables import Record

#: Gives the bytes of a group of external buffers, by the group's name.
OpenGroup = Callable[[str], NDArray[np.uint8]]


class ExternalBuffers:
    """Takes the external buffers out of a model's root, so that it is written back as one whole file."""

    def __init__(self, root: Record, open_group: OpenGroup | None) -> None:
        self._names = [group["name"] or "" for group in root.pop("external_buffer_groups", None) or ()]
        self._records = {record["id"]: record for record in root.pop("external_buffers", None) or ()}
        self._open_group = open_group
        self._groups: dict[str, NDArray[np.uint8]] = {}
        self._spans: dict[tuple[str, int, int], NDArray[np.uint8]] = {}
        self._claimed = 0

    def data(self, buffer_id: int) -> NDArray[np.uint8]:
        record = self._records.get(buffer_id)
        if record is None or record["group"] >= len(self._names):
            raise FormatError(f"it is damaged: it refers to external buffer {buffer_id}, but does not say where it is")
        if record["packing"] not in (None, "", "unpacked"):
            raise UnknownFormat(f"its external weights have the unknown packing '{printable(record['packing'])}'")
        name, start, stop = span = self._names[record["group"]], record["offset"], record["offset"] + record["length"]
        if span not in self._spans:
            whole = self._group(name)
            if stop > len(whole):
                raise FormatError(
                    f"its external weights '{printable(name)}' are truncated: they have {len(whole):,} bytes, and it "
                    f"needs {stop:,}"
                )
            self._claimed += stop - start
            if self._claimed > sum(map(len, self._groups.values())):
                raise FormatError("it is damaged: its external buffers overlap, and claim more bytes than there are")
            self._spans[span] = whole[start:stop]
        return self._spans[span]

    def _group(self, name: str) -> NDArray[np.uint8]:
        if self._open_group is None:
            raise FormatError(f"its weights are in '{printable(name)}', which did not come with it")
        if name not in self._groups:
            self._groups[name] = self._open_group(name)
        return self._groups[name]

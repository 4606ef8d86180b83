"""What every reader is given, and what they all do with it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.metadata import Metadata
from quantizer.core.model import EntryPoint, Model, Port
from quantizer.core.runner import Call
from quantizer.data import feeds, labels, layouts, pixels
from quantizer.data.options import SampleOptions
from quantizer.data.readers.array_files import MAX_EXPANDED_BYTES
from quantizer.data.samples import Sample, Samples, Workload
from quantizer.data.tokenizers import Tokenizer, open_tokenizer
from quantizer.formats.opening import entry_point, member_for
from quantizer.numerics import Array

MAX_SAMPLES = 1_000_000


class ReadsText(Protocol):
    """A workload that takes a long text, which it cuts into windows itself."""

    @property
    def vocabulary(self) -> int: ...

    def takes_as_inputs(self, arrays: int) -> bool:
        """Tell whether that many arrays with a row for each sample are the model's inputs as they stand."""

    def windows(self, ids: Array, tokenizer: Tokenizer | None, source: str) -> Samples: ...


@dataclass(frozen=True, eq=False)
class ReadRequest:
    """What the samples are for, and what was noticed while reading them."""

    model: Model
    entry: EntryPoint
    options: SampleOptions
    metadata: Metadata
    workload: Workload  # of any samples but a decoder's text
    find_decoder: Callable[[EntryPoint], ReadsText | None]
    takes_references: bool = False  # whether the model writes a text for each sample
    used: set[str] = field(default_factory=set)  # the names of the options that had an effect
    as_bytes: set[Port] = field(default_factory=set)  # the inputs that were given uint8 pictures as they are

    @cached_property
    def class_names(self) -> labels.ClassNames | None:
        is_main = self.entry.signature == member_for(self.model, self.entry).entry_points[0].signature
        return labels.class_names(self.options.labels, self.metadata.labels if is_main else (), self.entry)

    @cached_property
    def decoder(self) -> ReadsText | None:
        """None if the user drives the model by hand, or has chosen an entry point that is no part of the decoder."""
        return self.find_decoder(entry_point(self.model, self.entry.signature))

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        self.used.add("tokenizer")
        return open_tokenizer(self.options, self.model)

    def inputs_among(self, names: Collection[str] = ()) -> list[Port]:
        """The inputs that arrays of these names must fill: all but the state that they leave out."""
        return [
            port for port in self.entry.inputs if port.name not in self.workload.state or feeds.name_for(port, names)
        ]

    def only_input(self, what: str) -> Port:
        inputs = self.inputs_among()
        if len(inputs) != 1:
            raise DataError(f"{what}, but the model has {len(inputs)} inputs; give it an .npz, or use --preprocess")
        return inputs[0]

    def sample(self, arrays: Mapping[Port, Array], label: int | None, name: str, where: str) -> Sample:
        """State that has no array is zero."""
        fed = {}
        for port in self.entry.inputs:
            if port in arrays:
                fed[port.name] = self._feed(arrays[port], port, where)
            else:
                fed[port.name] = np.zeros(port.shape, np.float32 if port.quantization else port.dtype)
        is_codes = any(feeds.holds_codes(array, port) for port, array in arrays.items())
        return Sample((Call(self.entry.signature, fed),), label, name, is_codes)

    def samples(
        self, source: str, count: int, read: Callable[[Sequence[int]], Iterator[Sample]], warnings: Sequence[str] = ()
    ) -> Samples:
        signature = self.entry.signature
        return Samples(
            source, range(count), read, self.workload, warnings=tuple(warnings), signature_of=lambda _: signature
        )

    def _feed(self, array: Array, port: Port, where: str) -> Array:
        values = feeds.feed(array, port, where)
        feeds.check_infinities(values, port, where)
        if array.dtype != np.uint8 or values.dtype.kind != "f" or feeds.holds_codes(array, port):
            return values
        layout = layouts.layout_of(list(values.shape))
        if not self.options.scales_pixels:
            if layouts.as_picture(values) is not None or self.metadata.of(port).normalization:
                self.as_bytes.add(port)
            return values
        self.used.update(("image_range", "image_mean", "image_std"))
        if layout:
            scaled = layout.from_channels_last(pixels.scaled(layout.to_channels_last(values), self.options))
        else:  # flattened, or a batch
            scaled = pixels.scaled(values[..., None], self.options)
        return feeds.feed(scaled.reshape(values.shape), port, where)


def too_many(where: str) -> DataError:
    limit = f"{MAX_SAMPLES:,} samples or {MAX_EXPANDED_BYTES >> 30} GiB"
    return DataError(f"{where} is over the limit of {limit}; a few hundred samples are enough")

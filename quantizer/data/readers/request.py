"""What every reader is given, and what they all do with it."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantizer.core.errors import DataError
from quantizer.core.model import EntryPoint, Model
from quantizer.core.runner import Call
from quantizer.data import feeds
from quantizer.data.options import SampleOptions
from quantizer.data.readers.array_files import MAX_EXPANDED_BYTES
from quantizer.data.samples import Sample
from quantizer.numerics import Array

MAX_SAMPLES = 1_000_000


@dataclass(frozen=True, slots=True)
class Request:
    """What the samples are for."""

    model: Model
    entry: EntryPoint
    options: SampleOptions

    def sample(self, values: Sequence[Array], label: int | None, name: str, where: str) -> Sample:
        """From one array for each input."""
        inputs = self.entry.inputs
        fed = {port.name: feeds.feed(value, port, where) for port, value in zip(inputs, values, strict=True)}
        return Sample((Call(self.entry.signature, fed),), label, name, any(map(feeds.holds_codes, values, inputs)))


def too_many(where: str) -> DataError:
    limit = f"{MAX_SAMPLES:,} samples or {MAX_EXPANDED_BYTES >> 30} GiB"
    return DataError(f"{where} is over the limit of {limit}; a few hundred samples are enough")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")

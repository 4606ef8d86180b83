"""What a kind of bundle has to provide. Each raises FormatError for a file that it cannot read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from quantizer.core.metadata import StoredTokenizer
from tflite_schema.graph import FormatError
from tflite_schema.writer import Image

#: Real bundles hold up to about a dozen parts. The limit bounds the work on a damaged one.
MAX_PARTS = 256
#: For a tokenizer or metadata. The largest tokenizers in use are about 35 MiB of JSON.
MAX_LOADED_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class Member:
    """A .tflite model inside a bundle, as views of the bundle's file."""

    name: str  # as the bundle has it, so perhaps neither unique nor printable
    content: memoryview
    weights: memoryview | None = None  # what its external buffers lie in
    backends: tuple[str, ...] = ()  # the only ones that may load it, in lower case; empty if any may


class Container(Protocol):
    @property
    def suffix(self) -> str: ...

    @property
    def content(self) -> memoryview: ...

    @property
    def members(self) -> Sequence[Member]:
        """The bundle's models, the main one first."""

    def lay_out(self, replaced: Mapping[Member, Image], with_checksums: bool) -> Image:
        """Return the file with these in the places of its own models, and all else as it was.

        Without checksums no model is read, and only the result's size is of use.
        """

    def tokenizer(self) -> StoredTokenizer | None: ...


def loaded(content: memoryview, what: str) -> bytes:
    """Return the bytes of a part that is not a model, unless it is too large to read whole."""
    if len(content) > MAX_LOADED_BYTES:
        raise FormatError(f"its {what} is over the limit of {MAX_LOADED_BYTES >> 20} MiB")
    return bytes(content)


def as_image(content: memoryview) -> Image:
    return Image([np.frombuffer(content, np.uint8)], len(content))

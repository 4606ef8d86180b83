"""What a model's author recorded about its inputs and classes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from quantizer.core.model import Port


@dataclass(frozen=True, slots=True)
class Normalization:
    """An input's value is `(pixel - mean) / std`, for pixels from 0 to 255. Each has one value, or one a channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        counts = {len(self.mean), len(self.std)}
        if 0 in counts or len(counts - {1}) > 1 or not all(map(math.isfinite, self.mean + self.std)) or 0 in self.std:
            raise ValueError(f"it normalizes by mean {list(self.mean[:4])} and deviation {list(self.std[:4])}")

    @property
    def channels(self) -> int:
        return max(len(self.mean), len(self.std))

    @property
    def is_uniform(self) -> bool:
        """Whether every channel is normalized alike."""
        return len(set(self.mean)) == len(set(self.std)) == 1

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and the highest value that any channel can take."""
        pairs = zip(self.mean * self.channels, self.std * self.channels, strict=False)
        ends = [(pixel - mean) / std for mean, std in pairs for pixel in (0, 255)]
        return min(ends), max(ends)


@dataclass(frozen=True, slots=True)
class InputMetadata:
    """None stands for what is not recorded."""

    normalization: Normalization | None = None  # only ever of a picture
    channels: str | None = None  # "rgb" or "bgr"
    sample_rate: int | None = None  # of audio, in hertz
    sides: tuple[int, int] | None = None  # the usual height and width of a picture, where the input takes any


@dataclass(frozen=True, slots=True)
class Metadata:
    inputs: Mapping[Port, InputMetadata] = field(default_factory=dict)
    labels: tuple[str, ...] = ()  # the lines of the model's own label file
    warnings: tuple[str, ...] = ()  # why metadata that is there could not be read

    def of(self, port: Port) -> InputMetadata:
        return self.inputs.get(port, InputMetadata())


@dataclass(frozen=True, slots=True)
class StoredTokenizer:
    """The tokenizer that a bundle carries: a SentencePiece model, or the text of a Hugging Face tokenizer.json."""

    kind: Literal["sentencepiece", "huggingface"]
    content: bytes = field(repr=False)
    #: What the runtime puts before a text: one token as it is spelled, or ids. None if the bundle names nothing.
    start_token: str | tuple[int, ...] | None = None

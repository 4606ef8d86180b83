"""What the user says about the samples."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from quantizer.core.errors import OptionError
from quantizer.data.export import Export
from quantizer.numerics import Array
from quantizer.recipe.rules import whole_number

Data: TypeAlias = str | os.PathLike[str] | Array | Mapping[str, Any] | Iterable[Any] | Callable[[], Iterable[Any]]
Labels: TypeAlias = str | os.PathLike[str] | Sequence[str]  # a file of class names, or the names
Preprocess: TypeAlias = str | Callable[[str], Any]  # FILE.py:FUNCTION, or the function
State: TypeAlias = str | Sequence[str] | Mapping[str, str]  # IN=OUT, several of those, or a dict

#: NAME=1,3,224,224 or several of those, a dict of shapes by name, or the shape of a lone input.
InputShape: TypeAlias = str | Sequence[str] | Mapping[str, Sequence[int]] | Sequence[int]
IMAGE_FITS = ("stretch", "crop", "letterbox")
IMAGE_CHANNELS = ("rgb", "bgr")
_LOWEST_RATE = 100  # hertz; a smaller number, such as 16, is meant as kilohertz


@dataclass(frozen=True, slots=True)
class SampleOptions:
    """Named as the API's keywords. A pixel is scaled to `image_range`, and then becomes `(pixel - mean) / std`."""

    image_range: Sequence[float] | None = None  # by default as the model's metadata says, or else 0 to 1
    image_mean: float | Sequence[float] | None = None  # one value, or one for each channel
    image_std: float | Sequence[float] | None = None
    signature: str | None = None
    stateful: bool = False
    state: State | None = None  # always a dict from input to output, once constructed
    image_fit: str | None = None
    image_channels: str | None = None
    labels: Labels | None = None
    preprocess: Preprocess | None = None
    tokenizer: str | os.PathLike[str] | None = None
    sample_rate: int | None = None  # of the sound that the model takes, in hertz
    input_shape: InputShape | None = None
    text_column: str | Sequence[str] | None = None  # two make a pair
    label_column: str | None = None
    export: Export = field(default_factory=Export)  # the settings beside the model, which these options overrule
    shapes: Mapping[str, tuple[int, ...]] = field(init=False)  # `input_shape` by name, where "" is a lone input

    def __post_init__(self) -> None:
        bounds, mean, std = (_numbers(name, getattr(self, f"image_{name}")) for name in ("range", "mean", "std"))
        if self.image_range is not None and (len(bounds) != 2 or bounds[0] == bounds[1]):
            raise OptionError("--image-range takes the values of black and of white, such as 0,255 or -1,1")
        if (std <= 0).any():
            raise OptionError("--image-std must be above zero")
        if self.image_range is None and (mean > 1).any():
            raise OptionError("--image-mean is above 1, but pixels run from 0 to 1; add --image-range 0,255")
        for name, value, words in (
            ("fit", self.image_fit, IMAGE_FITS),
            ("channels", self.image_channels, IMAGE_CHANNELS),
        ):
            if value is not None and value not in words:
                raise OptionError(f"--image-{name} is one of {', '.join(words)}, not {value!r}")
        if self.sample_rate is not None:
            object.__setattr__(self, "sample_rate", whole_number(self.sample_rate, "--sample-rate", _LOWEST_RATE))
        object.__setattr__(self, "shapes", _shapes(self.input_shape))
        object.__setattr__(self, "state", state_names(self.state))
        object.__setattr__(self, "stateful", bool(self.stateful or self.state))

    @property
    def text_columns(self) -> tuple[str, ...]:
        return (self.text_column,) if isinstance(self.text_column, str) else tuple(map(str, self.text_column or ()))

    @property
    def scales_pixels(self) -> bool:
        return any(value is not None for value in (self.image_range, self.image_mean, self.image_std))


def model_rate(recorded: int | None, given: int | None) -> int | None:
    """Return the sample rate that an input takes, from the model's metadata or `--sample-rate`, if either has it."""
    if recorded and given and recorded != given:
        raise OptionError(
            f"--sample-rate is {given:,} Hz, but the model's metadata says that it takes {recorded:,} Hz; "
            "leave the option out, since files of any rate are resampled"
        )
    return recorded or given


def _numbers(name: str, value: float | Sequence[float] | None) -> Array:
    try:
        return np.asarray_chkfinite([] if value is None else value, np.float32).reshape(-1)
    except (TypeError, ValueError) as error:
        raise OptionError(f"--image-{name} takes finite numbers, not {value!r}") from error


def _shapes(given: InputShape | None) -> dict[str, tuple[int, ...]]:
    if isinstance(given, Mapping):
        texts = [f"{name}={_joined(shape)}" for name, shape in given.items()]
    elif isinstance(given, Iterable) and not isinstance(given, str) and all(isinstance(each, str) for each in given):
        texts = list(map(str, given))
    else:
        texts = [] if given is None else [_joined(given)]
    shapes: dict[str, tuple[int, ...]] = {}
    for text in texts:
        name, _, numbers = (part.strip() for part in text.rpartition("="))
        lengths = re.split(r"\s*[,x]\s*|\s+", numbers.strip("[](), "))
        if not all(re.fullmatch("[1-9][0-9]{0,8}", each) for each in lengths):
            raise OptionError(f"--input-shape takes lengths of 1 or more, as in NAME=1,3,224,224, not {text!r}")
        if shapes.setdefault(name, shape := tuple(map(int, lengths))) != shape:
            raise OptionError(f"--input-shape gives two shapes for {repr(name) if name else 'the input'}")
    return shapes


def _joined(shape: object) -> str:
    return ",".join(map(str, shape)) if isinstance(shape, Iterable) and not isinstance(shape, str) else str(shape)


def state_names(state: State | None) -> dict[str, str]:
    """The output that is fed back into each input, by the names that the user gave."""
    if isinstance(state, Mapping):
        return {str(name): str(output) for name, output in state.items()}
    pairs: dict[str, str] = {}
    for text in [state] if isinstance(state, str) else state or ():
        name, _, output = (part.strip() for part in str(text).partition("="))
        if not name or not output:
            raise OptionError(f"--state takes an input and the output that feeds it, as IN=OUT, not {text!r}")
        if pairs.setdefault(name, output) != output:
            raise OptionError(f"--state feeds input {name!r} from both {pairs[name]!r} and {output!r}")
    return pairs

"""What the user says about the samples."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from quantizer.core.errors import OptionError
from quantizer.numerics import Array

Data: TypeAlias = str | os.PathLike[str] | Array | Mapping[str, Any] | Iterable[Any] | Callable[[], Iterable[Any]]


@dataclass(frozen=True, slots=True)
class SampleOptions:
    """Named as the API's keywords. A pixel is scaled to `image_range`, and then becomes `(pixel - mean) / std`."""

    image_range: Sequence[float] | None = None  # 0 to 1 by default
    image_mean: float | Sequence[float] | None = None  # one value, or one for each channel
    image_std: float | Sequence[float] | None = None
    signature: str | None = None
    stateful: bool = False

    def __post_init__(self) -> None:
        bounds, mean, std = (_numbers(name, getattr(self, f"image_{name}")) for name in ("range", "mean", "std"))
        if self.image_range is not None and (len(bounds) != 2 or bounds[0] == bounds[1]):
            raise OptionError("--image-range takes the values of black and of white, such as 0,255 or -1,1")
        if (std <= 0).any():
            raise OptionError("--image-std must be above zero")
        if self.image_range is None and (mean > 1).any():
            raise OptionError("--image-mean is above 1, but pixels run from 0 to 1; add --image-range 0,255")

    @property
    def scales_pixels(self) -> bool:
        return any(value is not None for value in (self.image_range, self.image_mean, self.image_std))


def _numbers(name: str, value: float | Sequence[float] | None) -> Array:
    try:
        return np.asarray_chkfinite([] if value is None else value, np.float32).reshape(-1)
    except (TypeError, ValueError) as error:
        raise OptionError(f"--image-{name} takes finite numbers, not {value!r}") from error

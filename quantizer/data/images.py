"""Image files as samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantizer.core.errors import DataError, OptionError
from quantizer.core.model import Port
from quantizer.core.runner import Call
from quantizer.data.feeds import Sample, feed, shape_text
from quantizer.numerics.encoded import Array

SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"})
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True, slots=True)
class ImageOptions:
    """How pixels become input values: `(pixel - mean) / std`, on pixels scaled to `range` (by default 0 to 1)."""

    range: Sequence[float] | None = None
    mean: float | Sequence[float] | None = None  # one value, or one for each channel
    std: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        bounds, mean, std = (_numbers(name, getattr(self, name)) for name in ("range", "mean", "std"))
        if self.range is not None and (len(bounds) != 2 or bounds[0] == bounds[1]):
            raise OptionError("--image-range takes the values of black and of white, such as 0,255 or -1,1")
        if (std <= 0).any():
            raise OptionError("--image-std must be above zero")
        if self.range is None and (mean > 1).any():
            raise OptionError("--image-mean is above 1, but pixels run from 0 to 1; add --image-range 0,255")

    @property
    def is_given(self) -> bool:
        return any(value is not None for value in (self.range, self.mean, self.std))


def _numbers(name: str, value: float | Sequence[float] | None) -> Array:
    try:
        return np.asarray_chkfinite([] if value is None else value, np.float32).reshape(-1)
    except (TypeError, ValueError) as error:
        raise OptionError(f"--image-{name} takes finite numbers, not {value!r}") from error


@dataclass(frozen=True, slots=True)
class _Layout:
    height: int | None  # None where the input takes any
    width: int | None
    channels: int
    channel_axis: int | None  # None where a grey input has none


def _layout(port: Port, folder: Path) -> _Layout:
    sizes = [None if free else n for n, free in zip(port.shape, port.dynamic, strict=True)]
    if len(sizes) in (3, 4) and sizes[0] in (1, None) and (len(sizes) == 4 or sizes[-1] not in _MODES):
        sizes = sizes[1:]
    match sizes:
        case [height, width, channels] if channels in _MODES:
            return _Layout(height, width, channels, -1)
        case [channels, height, width] if channels in _MODES:
            return _Layout(height, width, channels, 0)
        case [height, width] if len(port.shape) == 3:
            return _Layout(height, width, 1, None)
    raise DataError(f"{folder} holds images, but input {port.name!r} of shape {shape_text(port)} is not one image")


class ImageFolder:
    """Images for a model's only input. Sub-folders are classes: their numbers, or else their alphabetical order."""

    def __init__(self, folder: Path, files: Sequence[Path], inputs: Sequence[Port], options: ImageOptions) -> None:
        if len(inputs) != 1:
            raise DataError(f"{folder} holds images, but the model has {len(inputs)} inputs; give it an .npz")
        self._folder, self._port, self._options = folder, inputs[0], options
        self._layout = _layout(self._port, folder)
        for name, value in (("mean", options.mean), ("std", options.std)):
            if value is not None and np.size(value) not in (1, self._layout.channels):
                raise OptionError(f"--image-{name} has {np.size(value)} values for {self._layout.channels} channel(s)")
        self.warnings: list[str] = []
        self._files = [path for path in files if _is_image(path)]
        if unreadable := sorted(set(files) - set(self._files)):
            self.warnings.append(f"passed over {len(unreadable)} unreadable image(s), such as {str(unreadable[0])!r}")
        if not options.is_given and self._port.dtype.kind == "f":
            self.warnings.append("pixels were scaled from 0 to 1; if the model takes another range, give --image-range")
        self._classes = self._number_classes()

    def __len__(self) -> int:
        return len(self._files)

    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        for index in indices:
            path = self._files[index]
            relative = path.relative_to(self._folder)
            values = self._values(_pixels(path, self._layout))
            axis = self._layout.channel_axis
            values = values[..., 0] if axis is None else np.moveaxis(values, -1, axis)
            feeds = {self._port.name: feed(values, self._port, repr(str(path)))}
            yield Sample((Call(None, feeds),), self._classes.get(relative.parts[0]), relative.as_posix())

    def _number_classes(self) -> dict[str, int]:
        places = [path.relative_to(self._folder).parts for path in self._files]
        names = {parts[0] for parts in places if len(parts) > 1}
        if names and any(len(parts) == 1 for parts in places):
            self.warnings.append(f"some images in {self._folder} are in no class's sub-folder, so none has a label")
            return {}
        if all(name.isdecimal() for name in names):
            return {name: int(name) for name in names}
        # An empty sub-folder keeps its number, so that a class without samples does not shift the others.
        every = sorted(path.name for path in self._folder.iterdir() if path.is_dir() and not is_hidden(path.name))
        return {name: number for number, name in enumerate(every)} if len(every) > 1 else {}

    def _values(self, pixels: Array) -> Array:
        options, dtype = self._options, self._port.dtype
        if not options.is_given and dtype.kind in "iu":
            if not self._port.quantization:
                return pixels - (128 if dtype == np.int8 else 0)
            limits = np.iinfo(dtype)  # black to white spans the input's codes
            codes: Array = np.rint(pixels * ((limits.max - limits.min) / 255) + limits.min).astype(dtype)
            return codes
        low, high = (0, 1) if options.range is None else options.range
        values = pixels * np.float32((high - low) / 255) + np.float32(low)
        if options.mean is not None:
            values -= _numbers("mean", options.mean)
        if options.std is not None:
            values /= _numbers("std", options.std)
        return np.rint(values) if dtype.kind in "iu" and not self._port.quantization else values


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _is_image(path: Path) -> bool:
    from PIL import Image

    try:
        with Image.open(path, formats=_FORMATS):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _pixels(path: Path, layout: _Layout) -> Array:
    """(height, width, channels), from 0 to 255."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored) or stored
            if image.mode.startswith("I"):  # converting 16 bits would clip them instead of scaling
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.mode == "P":
                image = image.convert("RGBA")
            size = (layout.width or image.width, layout.height or image.height)
            image = image.convert(_MODES[layout.channels]).resize(size, Image.Resampling.BILINEAR)
            return np.atleast_3d(np.asarray(image, np.float32))
    except Exception as error:  # Pillow's decoders have no one error for damage
        raise DataError(f"cannot read the image {str(path)!r}: {error}; remove or replace it") from error

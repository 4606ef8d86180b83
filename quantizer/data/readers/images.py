"""A folder of images as samples for a model's only input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantizer.core.errors import DataError, OptionError
from quantizer.core.model import Port
from quantizer.core.runner import Call
from quantizer.data.feeds import feed, shape_text
from quantizer.data.options import SampleOptions
from quantizer.data.readers.request import Request, is_hidden
from quantizer.data.samples import Sample, Samples
from quantizer.numerics import Array

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_folder(folder: Path, files: Sequence[Path], request: Request) -> Samples:
    inputs, options = request.entry.inputs, request.options
    if len(inputs) != 1:
        raise DataError(f"{folder} holds images, but the model has {len(inputs)} inputs; give it an .npz")
    port, layout = inputs[0], _layout(inputs[0], folder)
    for name, value in (("mean", options.image_mean), ("std", options.image_std)):
        if value is not None and np.size(value) not in (1, layout.channels):
            raise OptionError(f"--image-{name} has {np.size(value)} values for {layout.channels} channel(s)")
    readable, warnings = [path.relative_to(folder) for path in files if _is_image(path)], []
    if unreadable := sorted(set(files) - {folder / path for path in readable}):
        warnings.append(f"passed over {len(unreadable)} unreadable image(s), such as {str(unreadable[0])!r}")
    if not options.scales_pixels and port.dtype.kind == "f":
        warnings.append("pixels were scaled from 0 to 1; if the model takes another range, give --image-range")
    classes = _number_classes(folder, readable, warnings)

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for path in (readable[index] for index in indices):
            values = _values(_pixels(folder / path, layout), port, options)
            values = values[..., 0] if layout.channel_axis is None else np.moveaxis(values, -1, layout.channel_axis)
            call = Call(request.entry.signature, {port.name: feed(values, port, repr(str(folder / path)))})
            yield Sample((call,), classes.get(path.parts[0]), path.as_posix())

    return Samples(str(folder), range(len(readable)), read, warnings=tuple(warnings))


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


def _number_classes(folder: Path, files: Sequence[Path], warnings: list[str]) -> dict[str, int]:
    """Sub-folders are classes: their numbers, or else their alphabetical order."""
    names = {path.parts[0] for path in files if len(path.parts) > 1}
    if names and any(len(path.parts) == 1 for path in files):
        warnings.append(f"some images in {folder} are in no class's sub-folder, so none has a label")
        return {}
    if all(name.isdecimal() for name in names):
        return {name: int(name) for name in names}
    # An empty sub-folder keeps its number, so that a class without samples does not shift the others.
    every = sorted(path.name for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))
    return {name: number for number, name in enumerate(every)} if len(every) > 1 else {}


def _values(pixels: Array, port: Port, options: SampleOptions) -> Array:
    if not options.scales_pixels and port.dtype.kind in "iu":
        if not port.quantization:
            return pixels - (128 if port.dtype == np.int8 else 0)
        limits = np.iinfo(port.dtype)  # black to white spans the input's codes
        codes: Array = np.rint(pixels * ((limits.max - limits.min) / 255) + limits.min).astype(port.dtype)
        return codes
    low, high = (0, 1) if options.image_range is None else options.image_range
    values = pixels * np.float32((high - low) / 255) + np.float32(low)
    if options.image_mean is not None:
        values -= np.asarray(options.image_mean, np.float32).reshape(-1)
    if options.image_std is not None:
        values /= np.asarray(options.image_std, np.float32).reshape(-1)
    return np.rint(values) if port.dtype.kind in "iu" and not port.quantization else values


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

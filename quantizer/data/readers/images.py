"""A folder of images as samples for a model's only input."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from quantizer.data import pixels
from quantizer.data.feeds import shape_text
from quantizer.data.layouts import fixed_sizes, layout_of
from quantizer.data.ranges import lies_within, real_range
from quantizer.data.readers.class_folders import labelled_by_folder
from quantizer.data.readers.image_files import read_pixels, scan
from quantizer.data.readers.request import Request
from quantizer.data.samples import Sample, Samples
from quantizer.numerics import Array

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_ASSUMED_RANGE = "pixels were scaled from 0 to 1; if the model takes another range, give --image-range"


def read_folder(folder: Path, files: Sequence[Path], request: Request) -> Samples:
    port, options = request.only_input(f"{folder} holds images"), request.options
    layout = layout_of(fixed_sizes(port))
    if layout is None:
        raise DataError(f"{folder} holds images, but input {port.name!r} of shape {shape_text(port)} is not one image")
    request.used.update(("image_range", "image_mean", "image_std", "image_fit", "image_channels"))
    is_bgr = layout.channels > 1 and (options.image_channels or request.metadata.of(port).channels) == "bgr"
    found = scan(files)
    if not found.readable:
        raise DataError(f"{folder} holds no image that can be read: {found.warnings[0]}")
    scale, assumptions = _scaling(port, layout.channels, request)

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for path in (found.readable[index] for index in indices):
            values = read_pixels(path, layout, options.image_fit, found.levels)
            values = layout.from_channels_last(
                scale(values[..., [2, 1, 0, 3][: layout.channels]] if is_bgr else values)
            )
            yield request.sample({port: values}, None, path.relative_to(folder).as_posix(), repr(str(path)))

    samples = request.samples(str(folder), len(found.readable), read, (*found.warnings, *assumptions))
    return labelled_by_folder(samples, folder, found.readable, request)


def _scaling(port: Port, channels: int, request: Request) -> tuple[Callable[[Array], Array], list[str]]:
    """By the options, else the metadata, else the input's type; with a warning if that leaves only a guess."""
    options, recorded, covered = request.options, request.metadata.of(port).normalization, real_range(port)
    is_plain_integer = port.dtype.kind in "iu" and not covered
    if options.scales_pixels:
        return lambda values: (np.rint if is_plain_integer else np.asarray)(pixels.scaled(values, options)), []
    # MediaPipe feeds an integer input its pixels directly, so such a model's normalization may be anything.
    is_usable = recorded and not is_plain_integer and (not covered or lies_within(recorded.range, covered))
    if recorded and is_usable and recorded.channels in (1, channels):
        return lambda values: pixels.normalized(values, recorded), []
    if port.dtype.kind in "iu":
        return lambda values: pixels.as_codes(values, port), []
    return lambda values: pixels.scaled(values, options), [_ASSUMED_RANGE] * (port.dtype.kind == "f")

"""A folder of images as samples, by the model's own preprocessor or else by the image options."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from quantizer.data import pixels
from quantizer.data.feeds import shape_text
from quantizer.data.generators.black_and_white import plausible_ranges
from quantizer.data.layouts import Layout, fixed_sizes, layout_of
from quantizer.data.processors import image_processor
from quantizer.data.readers.image_files import Scan, read_pixels, scan
from quantizer.data.readers.metadata_files import with_annotations
from quantizer.data.readers.request import ReadRequest
from quantizer.data.roles import with_channels
from quantizer.data.samples import Sample, Samples
from quantizer.formats.opening import member_for
from quantizer.numerics import Array

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_AS_STORED = Layout(None, None, 3, -1)
_OVERSHOOT = 0.25  # of its width, by which a calibrated range may fall short of the metadata's


def read_folder(folder: Path, files: Sequence[Path], request: ReadRequest) -> Samples:
    found = scan(files)
    if not found.readable:
        raise DataError(f"{folder} holds no image that can be read: {found.warnings[0]}")
    samples = _by_processor(folder, found, request) or _by_options(folder, found, request)
    return with_annotations(samples, folder, found.readable, request)


def _by_processor(folder: Path, found: Scan, request: ReadRequest) -> Samples | None:
    """Return the pictures as the model's own settings prepare them, unless it has none that fit, or options say how."""
    options, inputs = request.options, request.inputs_among()
    is_overruled = options.scales_pixels or options.image_fit or options.image_channels
    takes_codes = any(port.dtype.itemsize == 1 and not port.quantization and len(port.shape) > 3 for port in inputs)
    if is_overruled or takes_codes or not (processor := image_processor(options.export)):
        return None

    def arrays(path: Path) -> dict[Port, Array] | None:
        return processor.feeds(read_pixels(path, _AS_STORED, None, found.levels).astype(np.uint8), inputs)

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for path in (found.readable[index] for index in indices):
            if (fed := arrays(path)) is None:
                raise DataError(f"the model's preprocessor gives {str(path)!r} a shape that the model does not take")
            yield request.sample(fed, None, path.relative_to(folder).as_posix(), repr(str(path)))

    if arrays(found.readable[0]) is None:
        return None
    samples = request.samples(str(folder), len(found.readable), read, found.warnings)
    return replace(samples, notes=(f"Pictures were prepared by the settings in {options.export.folder}.",))


def _by_options(folder: Path, found: Scan, request: ReadRequest) -> Samples:
    port, options = request.only_input(f"{folder} holds images"), request.options
    layout = layout_of(fixed_sizes(with_channels(port, request.model.layers)))
    if layout is None:
        raise DataError(f"{folder} holds images, but input {port.name!r} of shape {shape_text(port)} is not one image")
    request.used.update(("image_range", "image_mean", "image_std", "image_fit", "image_channels"))
    is_bgr = layout.channels > 1 and (options.image_channels or request.metadata.of(port).channels) == "bgr"
    if sides := request.metadata.of(port).sides:
        layout = replace(layout, height=layout.height or sides[0], width=layout.width or sides[1])
    stated = _stated_scaling(port, layout.channels, request)
    ranges = [] if stated else plausible_ranges(member_for(request.model, request.entry), request.entry, port)
    scale = stated or (lambda values: ranges[0].scale(values / np.float32(255)))

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for path in (found.readable[index] for index in indices):
            values = read_pixels(path, layout, options.image_fit, found.levels)
            values = layout.from_channels_last(
                scale(values[..., [2, 1, 0, 3][: layout.channels]] if is_bgr else values)
            )
            yield request.sample({port: values}, None, path.relative_to(folder).as_posix(), repr(str(path)))

    samples = request.samples(str(folder), len(found.readable), read, found.warnings)
    if len(ranges) > 1:
        samples = samples.with_guesses(
            f"the pixels of {folder} are taken to run from {ranges[0]}, but the model may take "
            f"{' or '.join(map(str, ranges[1:]))}; give --image-range, such as --image-range {ranges[0].option}"
        )
    elif ranges:
        note = f"Pixels were scaled from {ranges[0]}, which the model's first layer fits. --image-range sets another."
        samples = replace(samples, notes=(note,))
    return samples


def _stated_scaling(port: Port, channels: int, request: ReadRequest) -> Callable[[Array], Array] | None:
    """Return how pixels are scaled by the options, else the metadata, else the input's type, if any of them says."""
    options, recorded, covered = request.options, request.metadata.of(port).normalization, pixels.real_range(port)
    is_plain_integer = port.dtype.kind in "iu" and not covered
    if options.scales_pixels:
        return lambda values: (np.rint if is_plain_integer else np.asarray)(pixels.scaled(values, options))
    # MediaPipe feeds an integer input its pixels directly, so such a model's normalization may be anything.
    is_usable = recorded and not is_plain_integer and (not covered or _lies_within(recorded.range, covered))
    if recorded and is_usable and recorded.channels in (1, channels):
        return lambda values: pixels.normalized(values, recorded)
    return (lambda values: pixels.as_codes(values, port)) if port.dtype.kind in "iu" else None


def _lies_within(inner: Sequence[float], outer: Sequence[float]) -> bool:
    margin = _OVERSHOOT * (outer[1] - outer[0])
    return outer[0] - margin <= inner[0] and inner[1] <= outer[1] + margin

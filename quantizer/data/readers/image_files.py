"""Decoding image files. Pillow is imported only when there are some."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantizer.core.errors import DataError
from quantizer.data.layouts import Layout
from quantizer.numerics import Array

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# A file of 16 or 32 bits does not say which value is white. These are the customs, by Pillow's mode.
_WHITES = {"F": (1, 255, 65535), "I": (255, 65535, 2**31 - 1), "I;16": (65535, 255)}
_DARKEST = 1 / 8  # a folder whose brightest pixel is below this share of white must follow another custom
_RINGING = 0.25  # how far past black and white a float image may go, as resampling and sharpening take it


@dataclass(frozen=True, slots=True)
class Scan:
    readable: Sequence[Path]
    levels: Mapping[str, tuple[float, float]]  # black and white, for each mode of more than 8 bits
    warnings: Sequence[str]


def scan(files: Sequence[Path]) -> Scan:
    """From the headers. Only images of more than 8 bits are decoded, to find the range that they share."""
    from PIL import Image

    readable, unreadable, warnings = [], [], []
    extremes: dict[str, tuple[float, float, Path]] = {}
    for path in files:
        try:
            with Image.open(path, formats=_FORMATS) as image:
                if (mode := image.mode[:4]) in _WHITES:
                    values = np.asarray(image)
                    low, high, example = extremes.get(mode, (0, 0, path))
                    if not np.isfinite(values).all():
                        raise DataError(f"the image {str(path)!r} holds NaN or infinity; remove or replace it")
                    extremes[mode] = min(low, float(values.min())), max(high, float(values.max())), example
            readable.append(path)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            unreadable.append(path)
    if unreadable:
        warnings.append(f"passed over {len(unreadable)} unreadable image(s), such as {str(unreadable[0])!r}")
    levels = {}
    for mode, (low, high, example) in extremes.items():
        fitting = [w for w in _WHITES[mode] if -_RINGING * w <= low and _DARKEST * w < high <= (1 + _RINGING) * w]
        levels[mode] = (0, fitting[0]) if fitting else (low, high) if high > low else (0, 1)
        if high > low and not fitting:
            warnings.append(
                f"images such as {str(example)!r} hold values from {low:g} to {high:g}, which were taken as black and "
                "white; if the model takes them in another way, use --preprocess"
            )
    return Scan(readable, levels, warnings)


def read_pixels(path: Path, layout: Layout, fit: str | None, levels: Mapping[str, tuple[float, float]]) -> Array:
    """(height, width, channels), from 0 to 255, in RGB order."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored) or stored
            if image.mode[:4] in levels:  # Pillow's own conversion would clip these instead of scaling them
                black, white = levels[image.mode[:4]]
                values = (np.asarray(image, np.float64) - black) * (255 / (white - black))
                image = Image.fromarray(np.rint(values.clip(0, 255)).astype(np.uint8))
            if image.mode == "P":
                image = image.convert("RGBA")
            image = image.convert(_MODES[layout.channels])
            size, method = (layout.width or image.width, layout.height or image.height), Image.Resampling.BILINEAR
            if fit == "crop":
                image = ImageOps.fit(image, size, method)
            elif fit == "letterbox":
                scale = min(size[0] / image.width, size[1] / image.height)
                inner = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)), method)
                image = Image.new(image.mode, size, "black")
                image.paste(inner, ((size[0] - inner.width) // 2, (size[1] - inner.height) // 2))
            else:
                image = image.resize(size, method)
            return np.atleast_3d(np.asarray(image, np.float32))
    except Exception as error:  # Pillow's decoders have no one error for damage
        raise DataError(f"cannot read the image {str(path)!r}: {error}; remove or replace it") from error

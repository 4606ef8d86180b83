"""Showing a sample in a report."""

import io

import numpy as np

from quantizer.data.layouts import as_picture
from quantizer.data.samples import Sample
from quantizer.numerics import Array

THUMBNAIL_SIDE = 128
_WIDEST_GREY = 4  # a grey input more oblong than this is a sequence of features, which says nothing to the eye


def largest_picture(sample: Sample) -> Array | None:
    """Return its largest picture-shaped input, as (height, width, channels)."""
    pictures = [picture for picture in map(as_picture, sample.feeds.values()) if picture is not None]
    pictures = [each for each in pictures if each.shape[2] > 1 or max(each.shape) <= _WIDEST_GREY * min(each.shape[:2])]
    return max(pictures, key=np.size, default=None)


def thumbnail(picture: Array) -> bytes:
    """Return it as a small PNG, with the lowest value black and the highest white."""
    from PIL import Image

    values = picture[..., :3].astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    pixels = np.rint(np.nan_to_num((values - low) * 255 / ((high - low) or 1)).clip(0, 255)).astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()

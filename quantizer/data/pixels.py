"""From pixels, 0 to 255, to the values that an input takes."""

import numpy as np

from quantizer.core.errors import OptionError
from quantizer.core.metadata import Normalization
from quantizer.core.model import Port
from quantizer.data.options import SampleOptions
from quantizer.numerics import Array


def scaled(pixels: Array, options: SampleOptions) -> Array:
    """As the image options say. Channels are last."""
    low, high = (0, 1) if options.image_range is None else options.image_range
    mean = _per_channel("mean", 0 if options.image_mean is None else options.image_mean, pixels)
    std = _per_channel("std", 1 if options.image_std is None else options.image_std, pixels)
    values: Array = (pixels * np.float32((high - low) / 255) + np.float32(low) - mean) / std
    return values


def _per_channel(name: str, value: object, pixels: Array) -> Array:
    numbers = np.asarray(value, np.float32).reshape(-1)
    if len(numbers) not in (1, pixels.shape[-1]):
        raise OptionError(f"--image-{name} has {len(numbers)} values for {pixels.shape[-1]} channel(s)")
    return numbers


def normalized(pixels: Array, normalization: Normalization) -> Array:
    values: Array = (pixels - np.array(normalization.mean, np.float32)) / np.array(normalization.std, np.float32)
    return values


def as_codes(pixels: Array, port: Port) -> Array:
    """For an integer input: black to white spans its codes if it is quantized, and otherwise 256 numbers."""
    if not port.quantization:
        return pixels - (128 if port.dtype == np.int8 else 0)
    limits = np.iinfo(port.dtype)
    codes = np.rint(pixels * ((limits.max - limits.min) / 255) + limits.min).astype(np.float32)
    scale, zero_point = port.quantization
    return np.asarray((codes - zero_point) * np.float32(scale))


def as_options(normalization: Normalization) -> str:
    """The options that scale pixels in the same way."""
    if normalization.is_uniform:
        return "--image-range {:.4g},{:.4g}".format(*normalization.range)
    mean, std = (",".join(f"{value:.6g}" for value in values) for values in (normalization.mean, normalization.std))
    return f"--image-range 0,255 --image-mean {mean} --image-std {std}"


def real_range(port: Port) -> tuple[float, float] | None:
    """Return the lowest and highest value that a quantized input's codes stand for."""
    if not port.quantization:
        return None
    (scale, zero_point), limits = port.quantization, np.iinfo(port.dtype)
    return (limits.min - zero_point) * scale, (limits.max - zero_point) * scale

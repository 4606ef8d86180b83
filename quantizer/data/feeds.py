"""Fitting the user's arrays to a model's inputs: names, shapes and types."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from quantizer.numerics import Array

LABELS = "labels"
_LIKE_LABELS = re.compile(r"(^|[_\W])(labels?|class(es)?|targets?|categor(y|ies)|truth|gt|ys?)($|[_\W])", re.IGNORECASE)
MAX_SAMPLE_ELEMENTS = 1 << 28
_TEXT = "SUO"

Shape = tuple[int, ...]


def assign(names: Collection[str], inputs: Sequence[Port], where: str) -> tuple[list[str], str | None]:
    """The name of the array for each input, and that of the one most likely to hold labels."""
    found = [name_for(port, names) for port in inputs]
    spare = [name for name in names if name not in found]
    labels = LABELS if LABELS in spare else min(filter(sounds_like_labels, spare), key=len, default=None)
    if len(inputs) == len(names) == 1 and labels != LABELS:
        return list(names), None
    others = [name for name in names if name != labels]
    if len(inputs) == len(others) == 1:
        return others, labels
    for port, name in zip(inputs, found, strict=True):
        if name is None:
            raise DataError(
                f"{where} has no array for input {port.name!r}; it has: {_listed(names)}. "
                f"The model takes {_listed([port.name for port in inputs])}, and classes go in {LABELS!r}"
            )
    return [name for name in found if name is not None], labels


def sounds_like_labels(name: str) -> bool:
    return bool(_LIKE_LABELS.search(name))


def name_for(port: Port, names: Collection[str]) -> str | None:
    """Which of the names stands for the port: its name in the signature, or its tensor's."""
    known = port.name, port.label, port.label.removeprefix("serving_default_").removesuffix(":0")
    return next((name for name in known if name in names), None)


def _listed(names: Collection[str]) -> str:
    return ", ".join(repr(name)[1:-1] for name in list(names)[:20]) or "nothing"


def fitted_shape(shape: Shape, port: Port) -> Shape | None:
    """The shape that one sample is fed in, if it differs from the input's only in axes of length 1."""
    for candidate in (shape, (1, *shape), (*shape, 1), (1, *shape, 1)):
        if len(candidate) == len(port.shape) and all(
            free or found == wanted for found, wanted, free in zip(candidate, port.shape, port.dynamic, strict=True)
        ):
            return candidate
    if not any(port.dynamic[1:]) and [n for n in shape if n != 1] == [n for n in port.shape if n != 1]:
        return port.shape
    return None


def shape_text(port: Port) -> str:
    return "(" + ", ".join("any" if free else str(n) for n, free in zip(port.shape, port.dynamic, strict=True)) + ")"


def misfit(shape: Shape, port: Port, where: str, *, stacked: bool) -> DataError:
    sample = shape[1:] if stacked else shape
    found = f"shape {shape}, so each sample along axis 0 is {sample}" if stacked else f"shape {shape}"
    message = f"{where} has {found}, but input {port.name!r} takes {shape_text(port)}"
    if len(sample) >= 3:
        *outer, a, b, c = sample
        if fitted_shape((*outer, b, c, a), port):
            message += ". That looks like NCHW where the model takes NHWC: use numpy.moveaxis(x, -3, -1)"
        elif fitted_shape((*outer, c, a, b), port):
            message += ". That looks like NHWC where the model takes NCHW: use numpy.moveaxis(x, -1, -3)"
    return DataError(message)


def check_storage(shape: Shape, dtype: np.dtype[Any], port: Port, where: str) -> None:
    """What can be told of one sample without reading it."""
    if dtype.kind not in (_TEXT if port.dtype.kind in _TEXT else "biufc" if port.dtype.kind == "c" else "biuf"):
        raise DataError(f"{where} holds {dtype.name} values, but input {port.name!r} takes {port.dtype.name}")
    if math.prod(n or 1 for n in shape) * max(dtype.itemsize // 8, 1) > MAX_SAMPLE_ELEMENTS:
        raise DataError(f"{where} has samples of shape {shape}, over the limit of {MAX_SAMPLE_ELEMENTS:,} elements")


def holds_codes(array: Array, port: Port) -> bool:
    return port.quantization is not None and array.dtype == port.dtype


def feed(array: Array, port: Port, where: str) -> Array:
    """One sample as the input takes it. For a quantized input, its own type means codes and any other real values."""
    shape = fitted_shape(array.shape, port)
    if shape is None:
        raise misfit(array.shape, port, where, stacked=False)
    check_storage(shape, array.dtype, port, where)
    array = array.reshape(shape)
    if port.dtype.kind in _TEXT:
        return array
    if port.quantization and holds_codes(array, port):
        scale, zero_point = port.quantization
        return np.asarray((array.astype(np.float32) - zero_point) * np.float32(scale))
    with np.errstate(all="ignore"):
        converted = array.astype(np.float32 if port.quantization else port.dtype, order="C", copy=False)
        if converted.dtype.kind not in "fc":
            lost = converted != array
        else:  # an infinity that was given is no overflow: attention masks hold them
            lost = ~np.isfinite(converted)
            lost = lost & ~np.isinf(array) if lost.any() else lost
    if lost.any():
        raise DataError(f"{where} holds {array[lost].flat[0]}, which input {port.name!r} ({port.dtype}) cannot take")
    return converted


def check_infinities(values: Array, port: Port, where: str) -> None:
    """Only an additive mask may hold one. Anywhere else it would make every range and every SNR meaningless."""
    if values.dtype.kind != "f" or not (is_infinite := np.isinf(values)).any():
        return
    is_mask = re.search("mask|bias", port.name, re.IGNORECASE) or not values[~is_infinite].any()
    if not is_mask or np.isposinf(values).any():
        found = values[is_infinite].max()
        advice = "; if it is the logarithm of zero, add a small constant first" if found < 0 else ""
        raise DataError(f"{where} holds {found} for input {port.name!r}, and only a mask may hold -inf{advice}")

"""Builds a model's flow, and holds the rules by which any format's operator becomes one of its operations.

Each rule starts from `plain`, an operation that has only its layer, inputs and output, and returns None if no factor
can pass through the operator.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from quantizer.core.flow import Flow, Operation
from quantizer.core.model import Model
from quantizer.numerics import Array, curves


def flow_of(model: Model) -> Flow:
    """Return the model's flow. That of a bundle holds its members' flows side by side."""
    parts = []
    for view in model.views.values():
        with view.reading():
            parts.append(view.flow())
    return replace(
        parts[0] if parts else Flow((), {}, -1, ()),
        operations=[operation for part in parts for operation in part.operations],
        shapes={label: shape for part in parts for label, shape in part.shapes.items()},
        pinned={label for part in parts for label in part.pinned},
    )


def joining(plain: Operation, widths: Sequence[int], total: int) -> Operation | None:
    """Describe a concatenation of inputs with these many channels into an output with `total`."""
    return replace(plain, kind="joins", starts=_starts(widths)) if sum(widths) == total else None


def splitting(plain: Operation, outputs: Sequence[str], widths: Sequence[int], total: int) -> list[Operation]:
    """Describe a split as a slice for each output. It has none unless the outputs share out the input's channels."""
    parts = zip(outputs, _starts(widths), strict=True) if sum(widths) == total else ()
    return [replace(plain, kind="slices", output=label, starts=(start,)) for label, start in parts]


def slicing(plain: Operation, start: int, before: int, after: int) -> Operation | None:
    """Describe taking `after` of `before` channels. A negative `start` counts from the end."""
    if start < 0:
        start += before
    return replace(plain, kind="slices", starts=(start,)) if 0 <= start <= before - after else None


def zero_padding(plain: Operation, pads: Array, axis: int, before: int, after: int) -> Operation | None:
    """Describe padding from `before` to `after` channels. `pads` has a row for each axis, and `axis` is theirs."""
    own = pads[axis]
    if not own.any():
        return replace(plain, kind="scales")
    fits = own.min() >= 0 and own.sum() == np.abs(pads).sum() == after - before
    return replace(plain, kind="joins", starts=(int(own[0]),)) if fits else None


def _starts(widths: Sequence[int]) -> tuple[int, ...]:
    return tuple(accumulate(widths[:-1], initial=0))


def arithmetic(plain: Operation, name: str, constant: Array | None, is_first: bool) -> Operation | None:
    """Describe add, sub, mul, div, min or max: of two activations, or of one and `constant`, which may come first."""
    if len(plain.inputs) == 2:
        if name in ("add", "sub"):
            return replace(plain, kind="adds", signs=(1, 1 if name == "add" else -1))
        return replace(plain, kind="multiplies") if name == "mul" else None
    if constant is None or not constant.size or (name == "div" and (is_first or not constant.all())):
        return None
    number = float(constant.flat[0]) if constant.min() == constant.max() else None
    if name in ("mul", "div"):
        function = None if number is None else curves.affine(number if name == "mul" else 1 / number, 0)
        return replace(plain, kind="scales", function=function)
    if number is None:
        return None
    if name in ("min", "max"):
        return clamping(plain, *((number, np.inf) if name == "max" else (-np.inf, number)))
    gain, offset = (1, number) if name == "add" else (-1, number) if is_first else (1, -number)
    return replace(plain, function=curves.affine(gain, offset))


def clamping(plain: Operation, low: float, high: float) -> Operation:
    """Describe a clamp, which a factor passes only if zero lies within it."""
    return replace(plain, kind="scales" if low <= 0 <= high else "curve", function=curves.identity, clamp=(low, high))

"""What describing an operator comes to in any format."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from quantizer.core.flow import Operation
from quantizer.numerics import Array, curves


def starts_of(widths: Sequence[int]) -> tuple[int, ...]:
    return tuple(accumulate(widths[:-1], initial=0))


def arithmetic(plain: Operation, name: str, constant: Array | None, is_first: bool) -> Operation | None:
    """`name` is add, sub, mul, div, min or max: of two activations, or of one and `constant`, which may come first."""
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
    """A factor passes a clamp only if zero lies within it."""
    return replace(plain, kind="scales" if low <= 0 <= high else "curve", function=curves.identity, clamp=(low, high))

"""Changing the basis in which a weight is stored, so that it rounds better.

A layer's input is multiplied by a factor for each column, and then rotated in groups by a Hadamard matrix (QuaRot,
Ashkboos et al. 2024). Its weights are stored with the inverse folded in. The rotation spreads every outlier, of the
weights and of the input, over its group. It is its own inverse, so rows looked up in a rotated table get it again.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from quantizer.numerics import Array

#: Each column costs this many float multiply-adds. On SmolLM2, groups of 192 measured no better.
LARGEST_GROUP = 64


@dataclass(frozen=True, slots=True, eq=False)
class Basis:
    factors: Array | None = None
    group: int = 0  # the size of the rotation; 0 for none

    def of_inputs(self, rows: Array) -> Array:
        return rotated(rows if self.factors is None else rows * self.factors, self.group)

    def of_weights(self, rows: Array) -> Array:
        return rotated(rows if self.factors is None else rows / self.factors, self.group)


PLAIN = Basis()


@cache
def rotation(group: int) -> Basis:
    """One object for each size, since layers that read one input share the operators of one basis."""
    return Basis(group=group) if group else PLAIN


def group_for(columns: int) -> int:
    """The largest rotation that divides them; 1 if they are odd."""
    return min(columns & -columns, LARGEST_GROUP)


@cache
def hadamard(size: int) -> Array:
    """Sylvester's matrix, scaled to keep lengths."""
    places = np.arange(size)
    signs = np.where(np.bitwise_count(places[:, None] & places) % 2, -1, 1)
    matrix: Array = (signs / np.sqrt(size)).astype(np.float32)
    matrix.flags.writeable = False
    return matrix


def rotated(rows: Array, group: int) -> Array:
    """Along the last axis."""
    return np.reshape(rows.reshape(-1, group) @ hadamard(group), rows.shape) if group else rows

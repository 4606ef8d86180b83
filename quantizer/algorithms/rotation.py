"""Choosing a Hadamard rotation for a weight's columns, after QuaRot (Ashkboos et al. 2024).

A rotation spreads every outlier over its group of columns. It takes no statistics, though with a covariance its gain is
judged by the layer's output instead of its weights. `numerics/rotation.py` has the arithmetic.
"""

from quantizer.core.layers import Weight
from quantizer.numerics import Array, noise
from quantizer.numerics.codecs import Codec
from quantizer.numerics.rotation import Basis, group_for

_SMALLEST_GROUP = 32  # fewer columns spread an outlier too little to repay the operators reliably
#: A rotation multiplies in float, so a layer needs this many channels for each column of a group to hide that time.
_CHANNELS_PER_COLUMN = 4
#: The model needs this many weights for each element of the Hadamard matrix, which then adds 1% to it at 4 bits.
_WEIGHTS_PER_ELEMENT = 800
_FEWEST_PER_ELEMENT = 16  # even where a rotation is asked for, it should not take back most of what was saved


def asked_group(weight: Weight, model_elements: int) -> int:
    """Return the number of columns to rotate together where the user asks for it, or 0 if there is no room."""
    group = _group_within(weight, model_elements // _FEWEST_PER_ELEMENT)
    return group if group > 1 else 0


def worthwhile_group(weight: Weight, model_elements: int) -> int:
    """Return the most columns whose rotation costs next to no bytes or time, or 0 if those are too few to help."""
    most = min(model_elements // _WEIGHTS_PER_ELEMENT, (weight.channels // _CHANNELS_PER_COLUMN) ** 2)
    group = _group_within(weight, most)
    return group if group >= _SMALLEST_GROUP else 0


def rounds_better(rows: Array, rotated: Basis, elements: int, codec: Codec, block: int) -> bool:
    """Tell whether the rotation pays for a weight of that many elements, going by the error in some of its rows."""
    plain, error = (noise.column_errors(each, codec, block).sum() for each in (rows, rotated.of_weights(rows)))
    return noise.pays(rotated, error, plain, elements, codec)


def _group_within(weight: Weight, elements: int) -> int:
    """Return the largest rotation of its rows whose matrix has no more than that many elements."""
    group = group_for(weight.columns)
    while group * group > elements:
        group //= 2
    return group

"""Room in signed 8-bit weights for a kernel that adds each two neighbouring products in 16 bits.

x86 has its fast integer product only for unsigned activations and signed weights, and without VNNI that is how it
adds them. An activation's code reaches 255, so the sum holds only while the two weights' codes add up to no more than
128. Scales that see to that cost about 2 dB of the weights' own SNR, where 7-bit weights would cost 6.

A kernel's `paired_axes` are the weight's axes that it sums over, the slowest first. In that order it pairs the first
product with the second, the third with the fourth, and so on.
"""

import math

import numpy as np

from quantizer.numerics import Array, scaling

Axes = tuple[int, ...]
PAIR_LIMIT = (2**15 - 1) // 255


def pair_peaks(values: Array, channel_axis: int, paired_axes: Axes) -> scaling.Scales:
    """For each channel, the largest magnitude of a weight or of a pair's sum.

    A scale that puts this on 127 keeps within PAIR_LIMIT any rounding that moves a weight by less than one step.
    """
    rows = values.transpose(channel_axis, *paired_axes).reshape(values.shape[channel_axis], -1)
    alone = scaling.peaks(rows)
    if rows.shape[1] < 2:
        return alone
    with np.errstate(over="ignore"):
        return np.maximum(alone, scaling.peaks(rows[:, :-1:2] + rows[:, 1::2]))


def partners(shape: tuple[int, ...], paired_axes: Axes) -> Array:
    """For each column of the matrix view, the one that it is paired with. An odd one out has itself."""
    stored = sorted(paired_axes)
    lengths = [shape[axis] for axis in stored]
    columns = np.arange(math.prod(lengths))
    order = columns.reshape(lengths).transpose(*map(stored.index, paired_axes)).flatten()
    columns[order[:-1:2]], columns[order[1::2]] = order[1::2], order[:-1:2]
    return columns

"""Follows a layer's channels through operators that only move values. A negative length in a shape is unknown."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantizer.core.graph import ChannelAxis

Shape = Sequence[int]
#: Only what treats all values alike can still be folded.
LOST = ChannelAxis(None, 1)


def reshaped(channels: ChannelAxis, before: Shape, after: Shape) -> ChannelAxis:
    """They lie on the axis of their length that has as many elements after it as before the reshape, or before it."""
    axis = channels.axis
    for each in range(-len(after), 0) if axis and len(before) >= -axis else ():
        assert axis
        sides = (before[:axis], after[:each]), (before[axis:][1:], after[each:][1:])
        is_aligned = any(min([0, *x, *y]) == 0 and math.prod(x) == math.prod(y) for x, y in sides)
        if after[each] == channels.length and is_aligned:
            return replace(channels, axis=each)
    return LOST


def transposed(channels: ChannelAxis, order: Shape) -> ChannelAxis:
    axes = [each % len(order) - len(order) for each in order]
    return replace(channels, axis=axes.index(channels.axis) - len(order)) if channels.axis in axes else LOST


def beside(channels: ChannelAxis, before: Shape, after: Shape) -> ChannelAxis:
    """Follow them through what cuts, repeats or mirrors values in their order, and so spares an axis of one length."""
    is_kept = channels.axis and len(before) == len(after) >= -channels.axis and after[channels.axis] == channels.length
    return channels if is_kept else LOST


def to_space(channels: ChannelAxis, axis: int, block: int, is_interleaved: bool = False) -> ChannelAxis:
    """Follow them through a pixel shuffle, in which each channel takes its values from `block` squared of them."""
    if channels.axis != axis or block < 1 or channels.length % block**2:
        return LOST
    spread = np.repeat if is_interleaved else np.tile
    return ChannelAxis(axis, channels.length // block**2, lambda x: channels.to_channels(spread(x, block**2)))

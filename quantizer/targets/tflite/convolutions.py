"""When a convolution is better written as a FULLY_CONNECTED on its input's patches, which is known as im2col.

XNNPACK has int4 kernels only for FULLY_CONNECTED. The built-in int4 convolution takes about twice the time of int8.
"""

import math
from dataclasses import dataclass

from quantizer.targets.tflite.xnnpack import MAX_JOINED
from tflite_schema.enums import Op, Padding
from tflite_schema.graph import Operator

#: Overlapping patches are copies, whose time only many filters repay. On an x86 core a 3x3 layer took 2.2 times as
#: long as its int8 convolution with 16 filters, 1.4 to 1.8 times with 32, and 0.9 to 1.4 times with 64 or more.
_FEWEST_FILTERS = 32
#: They are also held whole. This many floats are 8 MiB, which is the 3x3 patches of a 56x56x64 image.
_MAX_COPIED = 1 << 21
#: What an operator that cuts patches adds to the file, on average, with its result and its constants.
_STEP_BYTES = 170


@dataclass(frozen=True, slots=True)
class SpatialAxis:
    """An image's height or width. Once padded it is cut into blocks as long as the stride, where patches start."""

    taps: int
    padding: tuple[int, int]
    shifts: range  # the blocks that a patch reaches into, counted from its first
    spare: int  # how many more blocks there are than patches


@dataclass(frozen=True, slots=True)
class Patches:
    stride: int
    rows: SpatialAxis
    columns: SpatialAxis

    @property
    def are_blocks(self) -> bool:
        """Whether each patch is exactly one block, so that nothing has to be sliced."""
        return all(axis.taps == self.stride and not axis.spare for axis in (self.rows, self.columns))

    @property
    def added_bytes(self) -> int:
        slices = min(self.rows.taps, self.stride) * (len(self.columns.shifts) + 1) + self.rows.taps + 1
        steps = any((*self.rows.padding, *self.columns.padding)) + (self.stride > 1) + slices * (not self.are_blocks)
        return steps * _STEP_BYTES


def find_patches(operator: Operator, bits: int) -> Patches | None:
    """Return a convolution's patches, or None unless it gains by being dense with weights of that many bits."""
    image, weights = operator.input(0), operator.input(1)
    if (
        operator.code != Op.CONV_2D
        or image is None
        or weights is None
        or not len(image.shape) == len(weights.shape) == 4
    ):
        return None
    filters, *kernel, depth = weights.shape
    stride, dilations = operator.option("stride_h"), [operator.option(f"dilation_{side}_factor", 1) for side in "hw"]
    columns = math.prod(kernel) * depth
    if depth != image.shape[3] or columns * bits % 8 or stride != operator.option("stride_w") or stride < 1:
        return None
    if min(dilations) < 1 or (stride > 1 and max(dilations) > 1):
        return None
    is_same = operator.option("padding") == Padding.SAME
    axes = (_axis(*each, stride, is_same) for each in zip(image.shape[1:3], kernel, dilations, strict=True))
    patches = Patches(stride, *axes)
    is_pointwise = stride == 1 and kernel == [1, 1]
    if not is_pointwise and min((image.shape_signature or image.shape)[1:3], default=0) < 1:
        return None  # the padding and the memory would depend on a size that is not known yet
    if max(kernel) > stride:
        copied = math.prod(image.shape[:3]) * columns // stride**2
        if filters < _FEWEST_FILTERS or copied > _MAX_COPIED or max(kernel) > MAX_JOINED:
            return None
    elif not patches.are_blocks and kernel[0] > MAX_JOINED:
        return None
    return patches if patches.added_bytes < weights.size * (8 - bits) // 8 else None


def _axis(size: int, taps: int, dilation: int, stride: int, is_same: bool) -> SpatialAxis:
    span = (taps - 1) * dilation + 1
    count = -(-size // stride) if is_same else (size - span) // stride + 1
    before = max((count - 1) * stride + span - size, 0) // 2
    shifts = range(0, (span - 1) // stride + 1, dilation)
    blocks = max(count + shifts[-1], -(-(before + size) // stride))
    return SpatialAxis(taps, (before, blocks * stride - before - size), shifts, blocks - count)

"""Operators on either side of each of Vela's limits."""

import numpy as np

from support.integer_cases import stored
from support.kernels import Case, normal
from tflite_schema.enums import Op, Padding, TensorType

IMAGE = normal(1, 12, 12, 4)


def windows():
    for stride, padding, dilation in ((3, 0, 1), (4, 1, 1), (5, 0, 1), (4, 0, 1), (4, 1, 2), (12, 0, 2)):
        window = {"stride_w": stride, "stride_h": stride, "padding": padding}
        spread = {"dilation_w_factor": dilation, "dilation_h_factor": dilation}
        yield Case(Op.CONV_2D, [IMAGE, stored(6, 3, 3, 4), stored(6)], "Conv2D", **window, **spread)
        yield Case(Op.MAX_POOL_2D, [IMAGE], "Pool2D", filter_width=3, filter_height=3, **window)
    for stride in (3, 4):
        inputs = [IMAGE, stored(1, 3, 3, 4), stored(4)]
        yield Case(Op.DEPTHWISE_CONV_2D, inputs, "DepthwiseConv2D", stride_w=stride, stride_h=1, depth_multiplier=1)
    for size, padding in ((8, Padding.SAME), (9, Padding.SAME), (9, Padding.VALID)):
        window = {"filter_width": size, "filter_height": 2, "stride_w": 1, "stride_h": 1, "padding": padding}
        yield Case(Op.AVERAGE_POOL_2D, [IMAGE], "Pool2D", **window)
    for rows, size, strides, padding, shape in (
        (4, 3, (2, 2), 0, (8, 8)), (4, 3, (2, 2), 1, (9, 9)), (4, 3, (2, 2), 0, (7, 7)), (4, 3, (3, 3), 0, (12, 12)),
        (4, 3, (1, 1), 0, (4, 4)), (1, 1, (1, 2), 0, (1, 8)), (4, 1, (1, 2), 0, (4, 8)),
    ):  # fmt: skip
        inputs = [[1, *shape, 5], stored(5, size, 3, 4), normal(1, rows, 4, 4), stored(5)]
        window = {"stride_h": strides[0], "stride_w": strides[1], "padding": padding}
        yield Case(Op.TRANSPOSE_CONV, inputs, "TransposeConv", **window, fused_activation_function=1)


def resizes():
    for code, table in ((Op.RESIZE_BILINEAR, "ResizeBilinear"), (Op.RESIZE_NEAREST_NEIGHBOR, "ResizeNearestNeighbor")):
        for before, after, corners, centres in (
            ((4, 5), (8, 10), 0, 1), ((4, 5), (16, 20), 0, 1), ((4, 5), (16, 20), 0, 0), ((4, 5), (7, 9), 1, 0),
            ((4, 5), (12, 15), 0, 0), ((4, 5), (8, 20), 0, 0), ((1, 1), (5, 3), 0, 1), ((1, 5), (1, 10), 0, 0),
            ((1, 5), (1, 10), 0, 1),
        ):  # fmt: skip
            inputs = [normal(1, *before, 3), list(after)]
            yield Case(code, inputs, table, align_corners=bool(corners), half_pixel_centers=bool(centres))


def others():
    for x, axes in ((IMAGE, [1, 2]), (IMAGE, [3]), (IMAGE[0, :1], [-1]), (normal(2, 3, 3, 4), [1]), (IMAGE[0], [1])):
        yield Case(Op.MEAN, [x, axes], "Reducer")
    for x, axis in ((normal(1, 127), -1), (normal(1, 128), -1), (IMAGE, 3), (IMAGE, 1)):
        yield Case(Op.ARG_MAX, [x, [axis]], "ArgMax", [np.int32], output_type=TensorType.INT32)
    for strides in ([1, 1, 1, 1], [1, 2, 3, 1], [1, 1, 1, 2]):
        yield Case(Op.STRIDED_SLICE, [IMAGE, [0, 1, 0, 0], [1, 9, 12, 4], strides], "StridedSlice")
    yield Case(Op.STRIDED_SLICE, [IMAGE[0], [1, 0], [9, 12], [2, 1]], "StridedSlice")


EDGES = [*windows(), *resizes(), *others()]

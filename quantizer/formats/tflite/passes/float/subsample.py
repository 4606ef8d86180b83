"""Writes a strided 1x1 convolution as a subsampling and a stride of 1, since the GPU ignores a quantized one's stride.

The subsampling is a depthwise convolution by ones. A pool or a slice is smaller, but leaves XNNPACK.
"""

from collections.abc import Iterator

import numpy as np

from quantizer.core.plan import Plan, Step
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.weights import symmetric
from quantizer.targets.litert import LiteRT
from quantizer.targets.tflite import gpu_faults, versions
from tflite_schema.enums import Op, Padding
from tflite_schema.graph import Operator
from tflite_schema.tables import Record

NAME = "subsample"


def find(plan: Plan) -> Iterator[Step]:
    assert isinstance(plan.target, LiteRT)
    for layer, encoding in plan.changed():
        stays_convolution = not plan.target.patches(layer, encoding)
        if stays_convolution and plan.target.guards_gpu(encoding) and gpu_faults.is_strided_pointwise(layer.node):
            yield Step(NAME, layer)


def apply(draft: Draft, place: Place, step: Step) -> None:
    operator = draft.twin(place.operator)
    source, options = operator.inputs[0], operator.options
    assert source is not None and options is not None
    channels, picked = source.shape[3], draft.like(place.graph, operator.outputs[0], NAME)
    picked.shape = (*picked.shape[:3], channels)
    picked.shape_signature = picked.shape_signature and (*picked.shape_signature[:3], channels)
    picked.type, picked.quantization = source.type, source.quantization

    weight_type, bias_type = (np.int8, np.int32) if source.quantization else (np.float32, np.float32)
    ones = draft.constant(place.graph, "ones", np.ones((1, 1, 1, channels), weight_type))
    zeros = draft.constant(place.graph, "bias", np.zeros(channels, bias_type))
    strides = {name: options[name] for name in ("stride_h", "stride_w")}
    window = Record("DepthwiseConv2DOptions", padding=Padding.VALID, depth_multiplier=1, **strides)
    subsampling = Operator(Op.DEPTHWISE_CONV_2D, [source, ones, zeros], [picked], window)
    if source.quantization:
        ones.quantization, zeros.quantization = symmetric(np.ones(1, np.float32)), symmetric(source.quantization.scale)
        subsampling.version = versions.integer_version(subsampling, 8, 8)
    draft.put_before(operator, subsampling)
    operator.inputs[0], operator.options = picked, options.replace(stride_h=1, stride_w=1)

"""Types and ranks, as the `onnx` package infers them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_shapes

from quantizer.formats.onnx.file.protos import pb
from quantizer.formats.onnx.file.stored import Stored

#: The length tried for a dynamic axis other than the first. Most strides and windows fit it.
TRIAL_LENGTH = 64


def with_inferred_types(stored: Stored) -> Stored:
    """Return the model with `value_info` for each tensor whose type and shape can be worked out."""
    try:
        return replace(stored, proto=infer_shapes(stored.proto))
    except (InferenceError, ValidationError, ValueError):
        return stored


def shapes(stored: Stored) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the main graph's tensors whose rank is known, by name. An unknown length is -1."""
    graph = with_inferred_types(stored).proto.graph
    tensors = ((info.name, info.type.tensor_type) for info in (*graph.input, *graph.value_info, *graph.output))
    return {
        name: tuple(max(dim.dim_value, 0) or -1 for dim in tensor.shape.dim)
        for name, tensor in tensors
        if tensor.HasField("shape")
    }


def tried(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Fill in unknown lengths: 1 on the first axis, which is usually the batch, and `TRIAL_LENGTH` on any other."""
    return tuple(length if length > 0 else TRIAL_LENGTH if axis else 1 for axis, length in enumerate(shape))


def shapes_for(stored: Stored, inputs: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """Return the shapes that follow from those of the inputs, for the main graph's tensors that have no open length."""
    proto = pb.ModelProto()
    proto.CopyFrom(stored.proto)
    for info in proto.graph.input:
        for dim, length in zip(info.type.tensor_type.shape.dim, inputs.get(info.name, ()), strict=False):
            dim.dim_value = length
    with suppress(InferenceError, ValidationError, ValueError):
        proto = infer_shapes(proto, data_prop=True)
    graph = proto.graph
    tensors = ((info.name, info.type.tensor_type) for info in (*graph.input, *graph.value_info, *graph.output))
    return {
        name: tuple(dim.dim_value for dim in tensor.shape.dim)
        for name, tensor in tensors
        if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    }

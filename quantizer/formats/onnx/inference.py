"""Types and ranks, as the `onnx` package infers them. It is slow to import, so that waits until they are needed."""

from quantizer.formats.onnx.file.stored import Stored


def with_inferred_types(stored: Stored) -> Stored:
    """With `value_info` for each tensor whose type and shape can be worked out."""
    from onnx.checker import ValidationError
    from onnx.shape_inference import InferenceError, infer_shapes

    try:
        return Stored(infer_shapes(stored.proto), stored.blobs)
    except (InferenceError, ValidationError, ValueError):
        return stored


def ranks(stored: Stored) -> dict[str, int]:
    """Those that are known, of the main graph's tensors, by name."""
    graph = with_inferred_types(stored).proto.graph
    tensors = ((info.name, info.type.tensor_type) for info in (*graph.input, *graph.value_info, *graph.output))
    return {name: len(tensor.shape.dim) for name, tensor in tensors if tensor.HasField("shape")}

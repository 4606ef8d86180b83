"""Changes to an ONNX graph."""

"""Reading and writing ONNX files, with the weights left on disk."""

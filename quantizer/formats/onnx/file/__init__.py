"""Reads and writes ONNX files, with the weights left on disk."""

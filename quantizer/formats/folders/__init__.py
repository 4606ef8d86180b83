"""A folder of ONNX models with their settings, as Hugging Face's exporters write it."""

"""The reference interpreter for .tflite models."""

"""The .tflite adapter."""

"""Changes to a .tflite graph."""

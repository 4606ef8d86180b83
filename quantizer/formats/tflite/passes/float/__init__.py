"""Changes to a .tflite graph that keep its float outputs."""

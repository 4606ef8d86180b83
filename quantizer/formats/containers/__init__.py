"""Files that hold several .tflite models, and the one model that stands for them all."""

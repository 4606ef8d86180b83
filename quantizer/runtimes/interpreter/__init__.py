"""The reference interpreter: each .tflite operator defined in NumPy, and the loop that runs them."""

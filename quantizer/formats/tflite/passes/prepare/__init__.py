"""The passes before planning that only .tflite needs. Each `apply` returns a draft and the changed layers, or None."""

"""Facts about the operators, releases and files of the runtimes that load .tflite."""

"""The .tflite format: its tables as data, a graph of objects, a reader and a writer. Not a public API."""

from pathlib import Path


def pad_until_mapped(path):
    """Make a .tflite large enough to be memory-mapped, and its output to have its space reserved."""
    with Path(path).open("ab") as file:
        file.write(b"padding " * (17 << 17))

"""What the first bytes of a file say that it is."""

from typing import Any

_CONVERT = "convert it with tf.lite.TFLiteConverter first"
SAVED_MODEL = f"it is a TensorFlow SavedModel; {_CONVERT}"
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the model; run `git lfs pull` to fetch that",
    b"\x89HDF": f"it is a Keras (HDF5) file; {_CONVERT}",
    b"\x08\x01\x12": SAVED_MODEL,
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"\x80": "it looks like a pickle, such as a PyTorch checkpoint; export it to .tflite or ONNX first",
    b"GGUF": "it is a GGUF file, not a .tflite or ONNX model",
}


def is_onnx(content: Any) -> bool:
    """An ONNX file opens with its IR version, which has been 3 or more since the format's first release."""
    return len(content) > 2 and content[0] == 0x08 and 3 <= content[1] < 64


def what_it_is(head: bytes) -> str:
    """Return why a file that starts so is not a model that can be read."""
    if not head:
        return "it is empty"
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "it is a web page; download the raw file instead"
    if head.startswith(b"PK") and (b"metadata.json" in head or b"config.json" in head):
        return f"it is a Keras file; {_CONVERT}"
    if head.startswith(b"PK") or head[2:].startswith(b"\0\0PK"):
        return "it is a ZIP archive, such as a .keras file or a PyTorch checkpoint, with no .tflite model in it"
    if head[4:8] == b"ORTM":
        return (
            "it is in ONNX Runtime's .ort format; quantize the .onnx file that it was made from, and convert that again"
        )
    if len(head) < 8:
        return f"it is truncated, or not a model: it has only {len(head)} bytes"
    known = (cause for start, cause in _LOOKALIKES.items() if head.startswith(start))
    return next(known, "it is not a .tflite or ONNX model, or its first bytes are damaged")

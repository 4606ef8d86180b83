"""What the name and the type of an input or an output say that it holds."""

import re
from typing import Literal

from quantizer.core.model import Port

Kind = Literal[
    "picture", "waveform", "spectrogram", "tokens", "embeddings", "mask", "causal mask", "positions", "length",
    "sample rate", "zeros", "state", "uses cache", "encoded", "noise", "uniform",
]  # fmt: skip
CACHE_WORDS = {"kv", "cache", "past"}
_STATE_WORDS = {"state", "states", "hidden", "cell", "memory", "mem", "present", "h", "c", "hn", "cn", "hx", "cx"}
#: The first row that fits counts.
_OF_INTEGERS: tuple[tuple[set[str], Kind], ...] = (
    ({"type", "segment", "segments", "keep"}, "zeros"),  # `num_logits_to_keep` is 0 for all of them
    ({"pos", "position", "positions"}, "positions"),
    ({"len", "lens", "length", "lengths"}, "length"),
    ({"sr", "rate"}, "sample rate"),
    ({"tokens", "token", "ids", "idx"}, "tokens"),
)
_OF_ANY_TYPE: tuple[tuple[set[str], Kind], ...] = (
    ({"mask"}, "mask"),
    (CACHE_WORDS | _STATE_WORDS, "state"),
    ({"image", "images", "img", "pixel", "pixels", "picture", "photo", "rgb"}, "picture"),
    ({"mel", "logmel", "melspectrogram", "spectrogram", "spec", "mfcc", "fbank", "stft"}, "spectrogram"),
    ({"audio", "wav", "wave", "waveform", "pcm", "speech", "sound"}, "waveform"),
    ({"embeddings", "embeds"}, "embeddings"),
)


def words_of(port: Port) -> list[str]:
    """Return the words and numbers of its name, in lower case."""
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", port.name).lower())


def is_real(port: Port) -> bool:
    """Tell whether it stands for real numbers, as floats and quantized integers do."""
    return port.dtype.kind == "f" or port.quantization is not None


def named_kind(port: Port) -> Kind | None:
    """Return what its name says that it holds, if anything. Its shape and its readers may say otherwise."""
    words = set(words_of(port))
    if {"use", "cache"} <= words:
        return "uses cache"
    rows = _OF_ANY_TYPE if is_real(port) or "mask" in words else (*_OF_INTEGERS, *_OF_ANY_TYPE)
    return next((kind for names, kind in rows if words & names), None)

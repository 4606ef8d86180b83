"""How a layer can store its weights and do its arithmetic."""

from dataclasses import dataclass, replace
from typing import Literal

from quantizer.numerics.codecs import CODECS, Codec

#: "hybrid" is dynamic-range quantization: integer weights, and activations that are quantized as the model runs.
Scheme = Literal["hybrid", "weight-only", "float16", "int8", "int16x8", "unchanged"]
Granularity = Literal["channel", "tensor", "block"]
Rounding = Literal["auto", "nearest", "balanced", "calibrated"]
Rotation = Literal["auto", "hadamard", "none"]


@dataclass(frozen=True, slots=True)
class Encoding:
    """How a layer stores its weights and does its arithmetic. `bits` and what follows describe integer weights."""

    scheme: Scheme
    bits: int = 8
    granularity: Granularity = "channel"
    block_size: int = 0

    @property
    def has_integer_weights(self) -> bool:
        return self.scheme not in ("unchanged", "float16")

    @property
    def is_full_integer(self) -> bool:
        return self.scheme in ("int8", "int16x8")

    @property
    def codec(self) -> Codec:
        return CODECS[16 if self.scheme == "float16" else self.bits]

    @property
    def is_packed(self) -> bool:
        """Whether several codes share a byte."""
        return self.codec.per_byte > 1

    @property
    def wider(self) -> "Encoding":
        """The next width up from packed codes."""
        return replace(self, bits=2 * self.bits)

    def __str__(self) -> str:
        if not self.has_integer_weights:
            return self.scheme
        if self.is_full_integer:
            text = self.scheme if self.bits == 8 else f"{self.scheme}, int{self.bits} weights"
        else:
            text = f"int{self.bits} {self.scheme}"
        return (
            text
            + {"channel": "", "tensor": ", per tensor", "block": f", blocks of {self.block_size}"}[self.granularity]
        )


UNCHANGED = Encoding("unchanged")
FLOAT16 = Encoding("float16")


@dataclass(frozen=True, slots=True)
class Choice:
    """An encoding, and why it is not the one asked for or what it costs. Layers are counted by reason, so a reason
    names no layer."""

    encoding: Encoding
    reason: str = ""

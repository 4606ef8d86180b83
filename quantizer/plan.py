"""What each layer gets, and why. Plain data."""

from dataclasses import dataclass
from typing import Literal

Scheme = Literal["hybrid", "weight-only", "float16", "int8", "int16x8", "unchanged"]
Granularity = Literal["channel", "tensor", "block"]
Rounding = Literal["auto", "nearest", "balanced", "calibrated"]
Engine = Literal["reference", "litert"]
Version = tuple[int, ...]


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


@dataclass(frozen=True, slots=True)
class Target:
    """What has to load the file, and the types that it takes and gives."""

    runtime: Literal["litert", "micro"] = "litert"
    runtime_version: Version | None = None
    input_type: str = "float32"
    output_type: str = "float32"

    @property
    def has_integer_ends(self) -> bool:
        return self.input_type != "float32" or self.output_type != "float32"


@dataclass(frozen=True, slots=True)
class LayerPlan:
    """What was done to one layer, or why not. Bytes count its weights and their scales."""

    name: str
    operator: str
    encoding: Encoding
    reason: str
    rounding: str | None
    elements: int
    bytes_before: int
    bytes_after: int

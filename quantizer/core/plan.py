"""What each layer gets, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from quantizer.core.encoding import Encoding
from quantizer.core.layers import Layer, Weight
from quantizer.core.target import Target
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.ranges import Distribution


@dataclass(frozen=True, slots=True)
class Changes:
    """Everything that a rewrite needs. Layers that are not in `encodings` stay as they are."""

    encodings: Mapping[Layer, Encoding]
    weights: Mapping[Weight, Encoded]
    target: Target = field(default_factory=Target)
    activations: Mapping[str, Distribution] = field(default_factory=dict)  # by label, for full-integer layers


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

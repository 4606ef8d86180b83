"""A model's layers and weights, as every format describes them.

A tensor is known by its label: its name in the file, made unique. A rewrite keeps the labels of activations.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from quantizer.core.encoding import UNCHANGED, Encoding
from quantizer.numerics import Array


@dataclass(frozen=True, slots=True)
class CustomOperator:
    """What a recipe declares about an operator that the format does not describe."""

    name: str
    weight_inputs: tuple[int, ...]
    channel_axis: int = 0
    hybrid: bool = False  # whether its kernel takes int8 weights


@dataclass(slots=True, eq=False)
class Weight:
    """One stored weight. Layers that share it hold the same object, and it is encoded once for all of them.

    Its matrix view has a row for each output channel: `moveaxis(load(), channel_axis, 0).reshape(channels, -1)`.
    """

    name: str
    shape: tuple[int, ...]
    channel_axis: int
    stored_bytes: int  # what the file spends on it now, with its scales
    load: Callable[[], Array]  # its real values; for float weights a view of the file where possible
    kernel_axes: tuple[int, ...] = ()  # a convolution's spatial axes
    scales: Array | None = None  # the steps of its grid, if it is already quantized
    input_factors: Array | None = None  # what its layer's input is first multiplied by, for each column

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis]


@dataclass(frozen=True, slots=True)
class Operand:
    """What a layer multiplies its only weight by, for calibrated rounding."""

    label: str
    #: Its value as (groups, positions, columns): the matrix view's rows fall into that many equal runs, and each
    #: run is multiplied by its own (positions, columns) matrix.
    unfold: Callable[[Array], Array]
    groups: int = 1
    corrects_bias: bool = False  # whether the rewrite applies `Encoded.bias_shift`
    rescales_input: bool = False  # whether it applies `Encoded.input_factors`, if the layer is hybrid


@dataclass(slots=True, eq=False)
class Layer:
    """An operator that works on activations, with whatever computes its constant inputs."""

    name: str  # unique and stable, and the same in the rewritten model
    operator: str
    inputs: tuple[str, ...]  # labels of its inputs that are not constant
    outputs: tuple[str, ...]
    weights: tuple[Weight, ...] = ()
    aliases: tuple[str, ...] = ()  # other names that select it: its outputs' and weights' in the file
    encoding: Encoding = UNCHANGED  # as found; UNCHANGED is plain float, or no arithmetic on real values
    fixed: str = ""  # why its weights cannot be changed, if so
    is_depthwise: bool = False
    operand: Operand | None = None

    @property
    def elements(self) -> int:
        return sum(weight.size for weight in self.weights)

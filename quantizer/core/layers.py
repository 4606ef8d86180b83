"""A model's layers and weights, as every format describes them.

A tensor is known by its label: its name in the file, made unique. A rewrite keeps the labels of activations.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantizer.core.encoding import UNCHANGED, Encoding
from quantizer.numerics import Array
from quantizer.numerics.rotation import PLAIN, Basis

#: A constant this large is listed as a weight even where its operator has no quantized form, to say why it stays.
REPORTED_ELEMENTS = 1024
#: The values of `Layer.fixed` which say that this tool has no form for the layer.
NO_FORM, UNUSUAL_FORM = "no quantized form for this operator", "an unusual form of the operator"
UNDECLARED = "a custom operator, whose weights a recipe can declare"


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
    scales: Array | None = None  # if it is already quantized
    basis: Basis = PLAIN  # that its rows are stored in
    uses: Sequence["Use"] = field(default=(), repr=False)  # by every layer
    is_folded: bool = True  # whether it can be stored as its layers read it, with no operator between
    shares_zero_points: bool = False  # whether the file would keep its zero points for a larger weight anyway

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis]

    @property
    def columns(self) -> int:
        return self.size // self.channels

    def matrix(self, values: Array | None = None) -> Array:
        """The matrix view of its own values, or of others in its shape."""
        values = self.load().reshape(self.shape) if values is None else values
        return np.moveaxis(values, self.channel_axis, 0).reshape(self.channels, -1).astype(np.float32, copy=False)


@dataclass(slots=True, eq=False)
class Use:
    """An operator reading a weight. Each format adds where that is in its graph."""

    operator: str
    position: int
    shape: tuple[int, ...]  # as the operator reads it
    channel_axis: int
    weight: Weight = field(init=False)
    order: tuple[int, ...] = ()  # the weight's axes as the operator reads them, if the format can reorder them
    has_stored_layout: bool = True  # whether the operator reads the axes in the order in which they will be stored
    is_direct: bool = True  # whether it can read the stored codes, with their scales along its own output channels

    @property
    def columns(self) -> int:
        return math.prod(self.shape) // self.shape[self.channel_axis]


@dataclass(frozen=True, slots=True)
class Operand:
    """What a layer multiplies its only weight by, for calibrated rounding."""

    label: str
    #: Its value as (groups, positions, columns): the matrix view's rows fall into that many equal runs, and each
    #: run is multiplied by its own (positions, columns) matrix. Those that do the same compare equal.
    unfold: Callable[[Array], Array]
    groups: int = 1
    corrects_bias: bool = False  # whether the rewrite applies `Encoded.bias_shift`
    rescales_input: bool = False  # whether it applies the factors of `Encoded.basis`, if the layer is hybrid
    rotates_input: bool = False  # the same for its rotation
    is_linear: bool = False  # whether the layer's output is just that product and a bias, with its channels last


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
    looks_up_rows: bool = False  # whether it picks whole rows of its only weight's matrix view, as a last axis
    uses: Sequence[Use] = ()
    has_bias: bool = False
    bias: Callable[[], Array] | None = None  # the constants that are added to its products; it may be empty
    sized_by: tuple[str, ...] = ()  # labels of the tensors whose values can make its output any size
    #: Of an ONNX If: the labels that become its outputs where the condition is false, and where it is true.
    branches: tuple[tuple[str, ...], ...] = ()
    is_hidden: bool = False  # whether it runs inside an operator, such as BeamSearch, that lets no tensor be seen
    may_keep_state: bool = False  # between runs
    turn: int = 0  # orders a model's layers as they first run, where a format lists its subgraphs apart
    declared: CustomOperator | None = None
    node: Any = field(default=None, repr=False)  # the format's own operator, for the rules of that format's targets

    @property
    def elements(self) -> int:
        return sum(weight.size for weight in self.weights)


def readers_by_label(layers: Iterable[Layer]) -> defaultdict[str, list[Layer]]:
    readers: defaultdict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        for label in layer.inputs:
            readers[label].append(layer)
    return readers

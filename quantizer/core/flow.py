"""How channels flow through a model, in the few kinds of operation that every format's operators come down to."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from quantizer.core.layers import Layer
from quantizer.numerics import Array

#: - `linear`: each output channel is a weighted sum of input channels, plus a bias;
#: - `moves`: it picks or averages values within each channel, as pooling, resizing and reshaping do;
#: - `scales`: a positive factor passes through each channel, but an offset does not, as for PRELU and zero padding;
#: - `joins`: it lays its inputs' channels side by side, perhaps among channels of zeros;
#: - `slices`: it takes a run of its input's channels;
#: - `adds`, `multiplies`: two activations, element by element;
#: - `curve`: any other function of one element. A `hard swish` is one that the format can write out in steps.
Kind = Literal["linear", "moves", "scales", "joins", "slices", "adds", "multiplies", "curve", "hard swish"]
UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True, slots=True)
class Linear:
    weights: Callable[[], Array]  # as the operator reads them
    output_axis: int
    input_axis: int
    groups: int = 1
    bias: Callable[[], Array] | None = None  # None if the operator cannot have one; zeros if it has none
    pads: bool = False  # whether some outputs read zeros from beyond the input's edge
    #: For a dense layer among float operators, as in a transformer: whether a product beside it could take factors on
    #: its input, and on its output.
    open_ends: tuple[bool, bool] = (False, False)


@dataclass(frozen=True, slots=True, eq=False)
class Operation:
    layer: Layer
    kind: Kind
    inputs: tuple[str, ...]  # activations
    output: str  # a layer with several is an operation for each
    clamp: tuple[float, float] = UNBOUNDED  # applied to its result, like a fused RELU6
    function: Callable[[Array], Array] | None = None  # if it does the same to every element, before the clamp
    linear: Linear | None = None
    starts: tuple[int, ...] = ()  # the output channel at which each input of a join begins, or the reverse for a slice
    signs: tuple[int, ...] = (1, 1)  # of a sum's terms


@dataclass(frozen=True, slots=True)
class Flow:
    operations: Sequence[Operation]  # in the order they run
    shapes: Mapping[str, tuple[int, ...]]  # of every tensor that they read or write
    axis: int  # of the channels
    pinned: Collection[str]  # tensors that something else reads, or that are outputs
    has_hard_sigmoid: bool = False  # whether the format has it as one operator

    def channels(self, label: str) -> int:
        return self.shapes[label][self.axis]

    def positions(self, label: str) -> int:
        return max(math.prod(self.shapes[label]) // self.channels(label), 1)

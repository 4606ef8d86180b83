"""What a model format has to provide. Planning, rounding, search and reports are written against this alone.

A tensor is known by its label: its name in the file, made unique. A rewrite keeps the labels of activations.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from quantizer.numerics.encoded import Array, Encoded
from quantizer.plan import UNCHANGED, Choice, Encoding, Engine, Target

if TYPE_CHECKING:
    from quantizer.numerics.ranges import Distribution

#: Called with what is being done, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]
#: Called with a tensor's label and its real values, each time that it is computed. Must not change the array.
Tap = Callable[[str, Array], None]


def silent(task: str, done: int, total: int) -> None:
    """Progress that goes nowhere."""


@dataclass(frozen=True, slots=True)
class Port:
    """An input or output of a model."""

    name: str  # in the signature, or else the tensor's label
    label: str
    shape: tuple[int, ...]  # a shape that runs
    dynamic: tuple[bool, ...]  # which axes may have another length
    dtype: np.dtype[Any]
    quantization: tuple[float, int] | None = None  # scale and zero point


@dataclass(frozen=True, slots=True)
class EntryPoint:
    signature: str | None
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]  # in the model's order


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


@dataclass(frozen=True, slots=True)
class Changes:
    """Everything that a rewrite needs. Layers that are not in `encodings` stay as they are."""

    encodings: Mapping[Layer, Encoding]
    weights: Mapping[Weight, Encoded]
    target: Target = field(default_factory=Target)
    activations: Mapping[str, "Distribution"] = field(default_factory=dict)  # by label, for full-integer layers


@dataclass(frozen=True, slots=True)
class Rewritten:
    document: "Document"
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # what else the user should know, such as an upgraded opset
    overruled: Mapping[Layer, Choice] = field(default_factory=dict)  # layers that did not get what was planned


class Runner(Protocol):
    """Runs one entry point, on real values: it quantizes float arrays given for integer tensors that have a scale,
    and dequantizes what it returns."""

    def run(
        self, feeds: Mapping[str, Array], taps: Collection[str] = (), on_tap: Tap | None = None
    ) -> dict[str, Array]:
        """Inputs by port name to outputs by port name. A tap that is never computed is passed over."""

    def compute(self, label: str, given: Mapping[str, Array]) -> Array | None:
        """One tensor from others, by label, running only what lies between them, from a fresh state.

        None if `given` does not determine it.
        """

    def resume(self, known: Mapping[str, Array], label: str, value: Array) -> dict[str, Array] | None:
        """The outputs had the tensor `label` been `value`, in a run from a fresh state whose tapped tensors (the
        ports' among them) are `known`. None if that tensor cannot be replaced, as inside a loop."""

    def reset(self) -> None:
        """Forget the state of recurrent operators and variables."""

    def close(self) -> None: ...


class Document(Protocol):
    """A model of one format, open for reading. Nothing changes it: a rewrite gives another."""

    @property
    def format(self) -> str: ...

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def size(self) -> int:
        """Its bytes on disk, with any external data; for a rewritten one, what `save` would write."""

    @property
    def layers(self) -> Sequence[Layer]:
        """In the order they run, from every subgraph."""

    @property
    def entry_points(self) -> Sequence[EntryPoint]:
        """The first is the default."""

    @property
    def runtime(self) -> str:
        """The oldest runtime that loads it, such as "LiteRT 2.17" or "ONNX opset 13"."""

    def check(self, wanted: Collection[Encoding], target: Target) -> None:
        """Raise OptionError for an option that has no meaning in this format."""

    def choose(self, layer: Layer, wanted: Encoding, target: Target) -> Choice:
        """The nearest encoding that is right on the target. It only ever falls back: from 4 bits to 8, from block to
        channel to tensor, from hybrid to weight-only, and from anything to float16 or unchanged."""

    def cost(self, layer: Layer, encoding: Encoding) -> int:
        """About how many bytes the layer's weights would take, with their scales and the operators added for them.
        For UNCHANGED, what they take now."""

    def activations(self) -> Collection[str]:
        """The labels whose distributions a full-integer rewrite needs."""

    def rewrite(self, changes: Changes) -> Rewritten: ...

    def runner(self, entry: EntryPoint, engine: Engine = "reference", threads: int | None = None) -> Runner: ...

    def save(self, path: Path) -> None:
        """Write it whole or not at all."""

    def to_bytes(self) -> bytes: ...

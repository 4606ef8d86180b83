"""The view that each format gives of its graph, and the edits that the passes of `quantizer.graph` can ask of it.

Tensors and operators are the format's own objects. A tensor has a `label`, a `producer` and `consumers`. An operator,
which is a layer's `node`, has `inputs` and `outputs`.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from quantizer.core.layers import Layer
from quantizer.numerics import Array
from quantizer.numerics.ranges import QParams

if TYPE_CHECKING:
    from quantizer.core.flow import Flow

#: Which constant factors after a layer may go into its weights: none, those that vary by channel, or any.
Factors = Literal["none", "varying", "any"]
#: Ends the name of a tensor whose values a fold has changed.
FOLDED = "/folded"
#: Runs a model that has no inputs, and returns its outputs.
Evaluate = Callable[[Any], list[Array]]


@dataclass(frozen=True, slots=True)
class Preparing:
    """What the passes that prepare a model may do, and what they need from the layers above them."""

    kept: Collection[str]  # the names of layers that must not be folded away
    factors: Factors
    evaluate: Evaluate
    set_aside: Callable[[Iterable[Array]], list[Array]]  # the same arrays, in a mapped file once they are large
    fewest_unfused: float = 0  # the weights that a fused operator needs to be worth taking apart
    lacks_gelu: bool = False  # whether the target has no kernel for it

    @property
    def is_integer(self) -> bool:
        """Whether activations are to be integers, which alone makes every factor worth folding."""
        return self.factors == "any"


@dataclass(frozen=True, slots=True)
class Affine:
    """The function `x * scale + shift`, in float64. Each part is a scalar, or has a value for each channel."""

    scale: Array
    shift: Array


@dataclass(frozen=True, slots=True)
class ChannelAxis:
    """Where a layer's channels lie in a tensor to which its result was moved."""

    axis: int | None  # counted from the end. None if they are spread over several, or some are gone
    length: int
    #: Turns a value for each place on that axis into one for each of the layer's channels.
    to_channels: Callable[[Array], Array] = lambda values: values


@dataclass(frozen=True, slots=True)
class Foldable:
    """A layer whose weights and bias can take in the per-channel arithmetic that follows it."""

    channels: int
    weights: Callable[[], Array]
    spread: tuple[int, ...]  # the shape in which a factor for each channel broadcasts over `weights`
    bias: Callable[[], Array | None]  # for a layer that has one; None if it cannot be replaced
    #: Given an operator and the only reader of its result, says what the reader does, if the layer could do that too.
    follower: Callable[[Any, Any, ChannelAxis], Affine | None]
    #: Given the same, says where the channels go if the reader only moves values.
    mover: Callable[[Any, Any, ChannelAxis], ChannelAxis | None]
    axis: int  # of the channels in the layer's own result, counted from the end
    owns_weights: bool  # whether nothing else reads them, so that scaling them leaves no second copy
    is_float32: bool  # whether they are stored so
    bias_operator: str = ""  # for a layer that has no input for a bias, the operator that adds one after it
    may_gain_bias: Callable[[], bool] = lambda: True


@dataclass(frozen=True, slots=True)
class QatCodes:
    """The codes that a graph's fake quantization makes of stored float weights."""

    tensor: Any  # the quantizer's result
    key: Hashable  # equal for those that can share their bytes
    data: Callable[[], Array]  # as the file will store them


@dataclass(frozen=True, slots=True)
class RangeRule:
    """What one layer tells about the ranges that quantization-aware training (QAT) gave its activations."""

    #: It quantizes its sources, dequantizes its results, has a kernel that fixes their range, or passes a range on.
    kind: Literal["quantizes", "dequantizes", "fixes", "passes"]
    sources: Sequence[str]  # labels
    results: Sequence[str]
    qparams: QParams | None = None
    may_clip_first: bool = False  # whether clipping and rounding its sources is the same as doing so to its results
    keeps_range: bool = False  # whether its results lie within its sources' range


@dataclass(frozen=True, slots=True)
class Fold:
    """A layer that takes over the work and the output of the layers that follow it."""

    layer: Layer
    followers: Sequence[Layer]  # in order
    adder: Layer | None  # the one follower that stays, to add the bias
    weights: Array | None  # None for whichever of these stays as it is
    bias: Array | None
    #: Each operator between them that only moves values, which stays. The tensors before it change, and get new names.
    movers: Sequence[Layer] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Scaled:
    """A copy of a layer's input or output, multiplied by a factor for each channel, which is read instead."""

    source: str  # the tensor's label
    factors: Array
    #: The size of a Hadamard rotation on the layer's side of the product. Layers with one such object share one copy.
    group: int = 0


@dataclass(frozen=True, slots=True)
class Edits:
    """The changes that a pass wants made to a float graph. The layers that remain keep their names."""

    constants: dict[Any, Array] = field(default_factory=dict)  # by tensor, values to store instead of computing them
    codes: dict[Any, Array] = field(default_factory=dict)  # the same, for the tensor and data of a `QatCodes`
    folds: Sequence[Fold] = ()
    weights: dict[Layer, Array] = field(default_factory=dict)
    biases: dict[Layer, Array] = field(default_factory=dict)
    scaled: dict[Layer, Scaled] = field(default_factory=dict)
    #: Hard swishes to write as `x * gate(scaled copy of x)`, each with its gate's top: 1, or 6 to spare a division.
    written_out: dict[Layer, float] = field(default_factory=dict)
    unscaled: dict[Layer, Scaled] = field(default_factory=dict)  # a copy of its output, which others read
    record: bytes = b""  # to keep in the file's metadata


@dataclass(frozen=True, slots=True)
class Edited:
    """The graph that an edit gave, and what the user should be warned of."""

    view: "GraphView"
    warnings: Sequence[str]


#: A pass that prepares a graph returns the edited graph and the names of the layers that it changed, or None.
Change = tuple[Edited, list[str]] | None


class GraphView(Protocol):
    """One model's operators, described in the terms of the shared passes. Nothing changes it: an edit gives another."""

    @property
    def layers(self) -> Sequence[Layer]: ...

    @property
    def outputs(self) -> Collection[Any]:
        """The tensors that leave any of its subgraphs."""

    @property
    def implied_passes(self) -> Sequence[str]:
        """The names of the passes that were needed to read the graph, and that any edit therefore writes too."""

    @property
    def rescaling_record(self) -> bytes:
        """What `Edits.record` left in its metadata, if anything."""

    def reading(self) -> AbstractContextManager[None]:
        """Return a context in which damage to the file is raised as a ModelError that names it."""

    def foldable(self, layer: Layer) -> Foldable | None:
        """Describe a layer with float weights, or return None if nothing can be folded into it."""

    def computed_operands(self) -> Iterable[tuple[Layer, Any]]:
        """Yield each layer with each tensor that it needs as a weight or a bias, and that comes from constants."""

    def compute(self, tensors: Iterable[Any], evaluate: Evaluate) -> Iterable[tuple[Any, Array]]:
        """Yield those of these tensors that can be computed within the limits, each with its values."""

    def qat_codes(self, layer: Layer) -> Iterable[QatCodes]:
        """Yield the codes of the layer's fake-quantized constants."""

    def range_rule(self, layer: Layer) -> RangeRule | None:
        """Describe what the layer does to a range from QAT, or return None if none passes it."""

    def flow(self) -> "Flow":
        """Describe its operators, as far as factors on channels can pass through them."""

    def edited(self, edits: Edits) -> Edited:
        """Make the edits in a copy."""

    def run_own_pass(self, name: str, preparing: Preparing) -> Change:
        """Run a pass that is not shared. A format that has no such pass changes nothing."""

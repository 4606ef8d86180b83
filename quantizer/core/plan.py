"""What each layer gets, and why."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.core.layers import Layer, Weight
from quantizer.core.target import Target
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.ranges import QParams

#: The passes that prepare a model, in every format that has them.
AFFINE, COMPUTED_WEIGHTS, VARIABLES, ARGUMENTS = "fold affine", "fold weights", "fold variables", "move weights"
TRAINED_WEIGHTS, UNFUSING, GELU = "store trained codes", "unfuse", "write out GELU"
EQUALIZATION, HALF_RANGE = "equalize", "rescale for float16"
#: The key of the metadata that marks a model whose weights were fitted to generated samples.
FITTED_KEY = "fitted_to_generated_samples"


@dataclass(frozen=True, slots=True)
class Applied:
    """A float pass that was applied, and the names of the layers that it changed or removed, if it has any."""

    name: str
    layers: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Step:
    """One application of a float pass: a change to the graph that keeps its float outputs."""

    name: str  # the pass's
    layer: Layer | None = None  # None for the whole model
    value: Any = None  # whatever else the pass needs, such as factors or an opset


@dataclass(frozen=True, slots=True)
class IntegerInputs:
    """How a full-integer layer takes each of its inputs, by position."""

    qparams: dict[int, QParams] = field(default_factory=dict)  # activations, states, and constants to round to nearest
    weights: dict[int, Encoded] = field(default_factory=dict)  # may differ from the plan's, to suit its kernel and bias
    sparse: dict[int, int] = field(default_factory=dict)  # how many codes are stored, for weights that stay sparse
    mask_depth: float | None = None  # the magnitude that replaces an attention mask among its constants


@dataclass(frozen=True)
class Plan:
    """Everything that a rewrite does. Layers that are not in `choices` stay as they are.

    The pipeline gives the first five fields, and `Model.decide` the rest.
    """

    target: Target
    choices: Mapping[Layer, Choice] = field(default_factory=dict)
    weights: Mapping[Weight, Encoded] = field(default_factory=dict)
    #: By label, the state that an input or an output holds. Integer ones of the same state share their parameters.
    states: Mapping[str, str] = field(default_factory=dict)
    fitted: frozenset[Weight] = frozenset()  # those that were rounded to suit generated samples
    passes: tuple[Step, ...] = ()
    integer: dict[Layer, IntegerInputs] = field(default_factory=dict)
    activations: dict[str, QParams] = field(default_factory=dict)  # by label, those that are written as integers
    outputs: dict[str, QParams] = field(default_factory=dict)  # by label, the model's outputs that are integers
    #: Whether a float tensor is clamped from below and from above before it is quantized with these parameters.
    clamps: dict[tuple[str, QParams], tuple[bool, bool]] = field(default_factory=dict)
    unsigned: frozenset[Weight] = frozenset()  # those that a kernel multiplies safely only as unsigned codes
    warnings: tuple[str, ...] = ()

    @cached_property
    def is_integer(self) -> bool:
        return self.target.has_integer_ends or any(encoding.is_full_integer for _, encoding in self.changed())

    def changed(self) -> Iterator[tuple[Layer, Encoding]]:
        return ((layer, choice.encoding) for layer, choice in self.choices.items() if choice.encoding != UNCHANGED)

    def with_steps(self, *steps: Step) -> "Plan":
        return replace(self, passes=(*self.passes, *steps))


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

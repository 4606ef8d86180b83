"""What a model format has to provide. Planning, rounding, search and reports are written against this alone."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from quantizer.core.encoding import Choice, Encoding
from quantizer.core.layers import Layer
from quantizer.core.plan import TRAINED_WEIGHTS, Applied, Plan
from quantizer.core.target import Target
from quantizer.core.timing import Pace, Work
from quantizer.numerics import Array
from quantizer.numerics.ranges import Distribution

if TYPE_CHECKING:
    from quantizer.core.flow import Edits, Flow

#: Which constant factors after a layer may go into its weights: none, those that vary by channel, or any.
Factors = Literal["none", "varying", "any"]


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
class Releases:
    """The oldest release that runs a model in each numbering, if one is known, and what later ones get wrong in it."""

    tensorflow_lite: str | None
    ai_edge_litert: str | None
    faults: tuple[str, ...]

    def to_dict(self) -> dict[str, object]:
        return {**asdict(self), "faults": list(self.faults)}


@dataclass(frozen=True, slots=True)
class EntryPoint:
    signature: str | None
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]  # in the model's order


@dataclass(frozen=True, slots=True)
class Rewritten:
    model: "Model"
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # what else the user should know, such as an upgraded opset
    arena_bytes: int | None = None  # its working memory, on a target that sets that aside in advance


@dataclass(frozen=True, slots=True)
class Preparing:
    """What the passes that prepare a model may do, and what they need from the layers above them."""

    kept: Collection[str]  # the names of layers that must not be folded away
    factors: Factors
    evaluate: Callable[[Any], list[Array]]  # the outputs of a model that has no inputs
    set_aside: Callable[[Iterable[Array]], list[Array]]  # the same arrays, in a mapped file once they are large

    @property
    def is_integer(self) -> bool:
        """Whether activations are to be integers, which alone makes every factor worth folding."""
        return self.factors == "any"


@dataclass(frozen=True)
class Prepared:
    model: "Model"
    passes: tuple[Applied, ...] = ()
    warnings: tuple[str, ...] = ()

    @cached_property
    def trained(self) -> frozenset[str]:
        """The names of the layers whose fake-quantized weights are now stored as codes."""
        return frozenset(name for each in self.passes if each.name == TRAINED_WEIGHTS for name in each.layers)

    def then(self, model: "Model", name: str, layers: Iterable[str], warnings: Iterable[str]) -> "Prepared":
        """After one more pass. A pass that is applied again is listed once."""
        passes = {each.name: each.layers for each in self.passes}
        passes[name] = tuple(dict.fromkeys([*passes.get(name, ()), *layers]))
        return Prepared(model, tuple(Applied(*each) for each in passes.items()), (*self.warnings, *warnings))


class Model(Protocol):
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
        """The oldest runtime that loads it, such as "TensorFlow Lite 2.17 or ai-edge-litert 1.0" or "ONNX opset 13"."""

    @property
    def releases(self) -> Releases | None:
        """The same in detail, for a .tflite model."""

    def check(self) -> None:
        """Raise ModelError if it can be read but not quantized."""

    def prepared(self, preparing: Preparing) -> Prepared:
        """A float model with the same outputs and more that can be quantized, or itself if there is no such model.
        The layers that remain keep their names."""

    def flow(self) -> "Flow":
        """Its operators, as far as factors on channels can pass through them."""

    def rescaled(self, edits: "Edits") -> Rewritten:
        """The float model with those edits."""

    @property
    def rescaling_record(self) -> bytes:
        """What `Edits.record` left in its metadata, if anything."""

    def choose(self, layer: Layer, wanted: Encoding, target: Target) -> Choice:
        """The nearest encoding that is right on the target and that the rewrite can write. It only ever falls back:
        from fewer bits to more, from block to channel to tensor, from hybrid to weight-only, and from anything to
        float16 or unchanged."""

    def work(self, layer: Layer) -> Work:
        """In one run, on inputs of the shapes that its ports give."""

    def pace(self, target: Target) -> Pace:
        """How long it would take there, as it stands."""

    def activations(self) -> Collection[str]:
        """The labels whose distributions a full-integer plan needs."""

    def trained_ranges(self) -> Mapping[str, Distribution]:
        """For those of them whose quantization parameters the model's own fake quantization gives."""

    def decide(self, plan: Plan, distributions: Mapping[str, Distribution]) -> Plan:
        """Complete a plan: its activations' parameters, its float passes, and the layers that cannot have what was
        chosen, given the samples and their neighbours."""

    def rewrite(self, plan: Plan) -> Rewritten:
        """Carry out a complete plan. One that has only float passes gives a float model."""

    def excerpt(self, given: Mapping[str, Array], wanted: Sequence[str]) -> "Model | None":
        """Just the operators that lead from the tensors `given`, each with an example value, to those `wanted`.

        It keeps their labels, and its inputs are those given that it reads. None if they cannot run alone.
        """

    def save(self, path: Path) -> None:
        """Write it whole or not at all."""

    def to_bytes(self) -> bytes: ...

"""What a model format has to provide. Planning, rounding, search and reports are written against this alone."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from quantizer.core.encoding import Choice, Encoding
from quantizer.core.graph import GraphView
from quantizer.core.layers import Layer
from quantizer.core.plan import TRAINED_WEIGHTS, Applied, Plan
from quantizer.core.target import Target
from quantizer.core.timing import Pace, Phase, Work
from quantizer.numerics import Array
from quantizer.numerics.ranges import Distribution


@dataclass(frozen=True, slots=True)
class Port:
    """An input or output of a model."""

    name: str  # in the signature, or else the tensor's label
    label: str
    shape: tuple[int, ...]  # a shape that runs
    dynamic: tuple[bool, ...]  # which axes may have another length
    dtype: np.dtype[Any]
    quantization: tuple[float, int] | None = None  # scale and zero point

    @property
    def has_free_length(self) -> bool:
        """Whether an axis other than the batch may have another length. A lone axis is no batch."""
        return any(self.dynamic[1:] or self.dynamic)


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


@dataclass(frozen=True)
class Prepared:
    model: "Model"
    passes: tuple[Applied, ...] = ()
    warnings: tuple[str, ...] = ()

    @cached_property
    def qat_layers(self) -> frozenset[str]:
        """The names of the layers whose fake-quantized weights are now stored as codes."""
        return frozenset(name for each in self.passes if each.name == TRAINED_WEIGHTS for name in each.layers)

    def then(self, model: "Model", name: str, layers: Iterable[str], warnings: Iterable[str]) -> "Prepared":
        """Return the state after one more pass. A pass that is applied again is listed once."""
        passes = {each.name: each.layers for each in self.passes}
        passes[name] = tuple(dict.fromkeys([*passes.get(name, ()), *layers]))
        return Prepared(model, tuple(Applied(*each) for each in passes.items()), (*self.warnings, *warnings))


class ModelFile(Protocol):
    """A model as the bytes that are shipped, and what it takes to load them."""

    @property
    def format(self) -> str: ...

    @property
    def name(self) -> str:
        """What messages call the model."""

    @property
    def size(self) -> int:
        """Its bytes on disk, with any external data; for a rewritten one, what `save` would write."""

    @property
    def runtime(self) -> str:
        """The oldest runtime that loads it, such as "TensorFlow Lite 2.17 or ai-edge-litert 1.0" or "ONNX opset 13"."""

    @property
    def releases(self) -> Releases | None:
        """The oldest releases that run a .tflite model and the faults of later ones, or None for another format."""

    @property
    def is_fitted(self) -> bool:
        """Whether it says that its weights were fitted to generated samples, which must then not judge it."""

    def check(self) -> None:
        """Raise ModelError if the model can be read but not quantized."""

    def save(self, path: Path) -> None:
        """Write the file whole or not at all."""

    def to_bytes(self) -> bytes: ...


class LayerGraph(Protocol):
    """A model as layers that compute its outputs from its inputs."""

    @property
    def layers(self) -> Sequence[Layer]:
        """The layers of every subgraph, in the order they run."""

    @property
    def entry_points(self) -> Sequence[EntryPoint]:
        """The ways to call the model. The first is the default."""

    @property
    def views(self) -> Mapping[str, GraphView]:
        """The graphs that the passes of `quantizer.graph` may change: a bundle's by member, any other's under ""."""

    def with_views(self, views: Mapping[str, GraphView]) -> "Model":
        """Return the model with these graphs in the places of those of the same names, or itself if none differs."""

    def work(self, phase: Phase) -> dict[Layer, Work]:
        """Return what each layer does in one such call. Those that the call does not run are left out."""

    def pace(self, target: Target, phase: Phase) -> Pace:
        """Estimate how long one such call takes on the target."""

    def excerpt(self, given: Mapping[str, Array], wanted: Sequence[str]) -> "Model | None":
        """Return just the operators that lead from the tensors `given`, each with an example value, to those `wanted`.

        It keeps their labels, and its inputs are those given that it reads. None if they cannot run alone.
        """


class Lowering(Protocol):
    """The steps that turn a model and the encodings wanted for it into the format's own quantized operators."""

    def choose(self, layer: Layer, wanted: Encoding, target: Target) -> Choice:
        """Return the nearest encoding that is right on the target and that the rewrite can write.

        It only ever falls back: from fewer bits to more, from block to channel to tensor, from hybrid to weight-only,
        and from anything to float16 or unchanged.
        """

    def activations(self) -> Collection[str]:
        """Return the labels whose distributions a full-integer plan needs."""

    def decide(self, plan: Plan, distributions: Mapping[str, Distribution]) -> Plan:
        """Complete a plan: its activations' parameters, its float passes, and the layers that cannot have what was
        chosen, given the samples and their neighbours."""

    def rewrite(self, plan: Plan) -> Rewritten:
        """Carry out a complete plan. One that has only float passes gives a float model."""


class Model(ModelFile, LayerGraph, Lowering, Protocol):
    """A model of one format, open for reading. Nothing changes it: a rewrite gives another."""

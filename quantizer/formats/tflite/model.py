"""A .tflite model behind the interface that all formats share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.core.errors import ModelError
from quantizer.core.files import replacing, reserve
from quantizer.core.layers import CustomOperator, Layer
from quantizer.core.model import EntryPoint, Port, Rewritten
from quantizer.core.plan import Changes
from quantizer.core.target import Target
from quantizer.formats.tflite.constants import Constant, find_constants
from quantizer.formats.tflite.layers import Node, find_layers
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.plain_constants import store_constants
from quantizer.formats.tflite.passes.weights import encode_weights
from quantizer.targets.litert import LiteRT
from quantizer.targets.tflite import versions
from quantizer.targets.tflite.releases import spelled
from tflite_schema import graph as schema
from tflite_schema.graph import DTYPES, FormatError, Signature, Subgraph, Tensor, UniqueNames, printable
from tflite_schema.reader import read_model
from tflite_schema.writer import Image, lay_out

if TYPE_CHECKING:
    from quantizer.formats.tflite.passes.integer.choices import Chooser


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise ModelError(f"cannot read {name}: {error}") from error


def open_tflite(buffer: Any, name: str, custom_operators: Sequence[CustomOperator] = ()) -> "TfliteModel":
    declared = {custom.name: custom for custom in custom_operators}
    with _reading(name):
        return TfliteModel(read_model(buffer), name, declared, np.frombuffer(buffer, np.uint8))


class TfliteModel:
    format = "tflite"

    def __init__(
        self, model: schema.Model, name: str, declared: Mapping[str, CustomOperator], source: Any = None
    ) -> None:
        self.graph = model
        self.name = name
        self._declared = declared
        self._source = source

    @cached_property
    def constants(self) -> dict[Tensor, Constant]:
        return find_constants(self.graph)

    @cached_property
    def nodes(self) -> dict[Layer, Node]:
        with _reading(self.name):
            return find_layers(self.graph, self.constants, self._declared)

    @cached_property
    def layers(self) -> list[Layer]:
        return list(self.nodes)

    @cached_property
    def entry_points(self) -> list[EntryPoint]:
        first = self.graph.subgraphs[0]
        # The runtime's plain interface runs the first subgraph, so its signature leads.
        signatures = sorted(self.graph.signatures, key=lambda signature: signature.subgraph is not first)
        return [_entry_point(s.subgraph, s) for s in signatures] or [_entry_point(first, None)]

    @property
    def runtime(self) -> str:
        return f"LiteRT {spelled(versions.needed_release(self.graph))}"

    @cached_property
    def _image(self) -> Image:
        return lay_out(self.graph) if self._source is None else Image([self._source], len(self._source))

    @property
    def size(self) -> int:
        return self._image.size

    def check(self) -> None:
        """Whatever can be read can be quantized."""

    @cached_property
    def _choose_integer(self) -> "Chooser":
        from quantizer.formats.tflite.passes.integer.choices import Chooser

        return Chooser(self.graph, self.constants)

    def choose(self, layer: Layer, wanted: Encoding, target: Target) -> Choice:
        assert isinstance(target, LiteRT)
        if wanted.is_full_integer:
            return self._choose_integer(self.nodes[layer], layer, wanted, target)
        return target.choose(layer, wanted)

    def activations(self) -> Collection[str]:
        from quantizer.formats.tflite.passes.integer.rewrite import activation_labels

        return activation_labels(self.graph, self.constants)

    def rewrite(self, changes: Changes) -> Rewritten:
        target, encodings = changes.target, changes.encodings.values()
        assert isinstance(target, LiteRT)
        is_integer = target.has_integer_ends or any(encoding.is_full_integer for encoding in encodings)
        if not is_integer and target.folds_constants and all(encoding == UNCHANGED for encoding in encodings):
            return Rewritten(self)
        with _reading(self.name):
            model, warnings, overruled = self._run_passes(changes, is_integer)
        result = TfliteModel(model, f"the quantized {self.name}", self._declared)
        notes: list[str] = []
        if target.has_integer_ends:
            from quantizer.formats.tflite.passes.integer.ports import describe_ports

            doubts, notes = describe_ports(self.entry_points, result.entry_points, model, target)
            warnings += doubts
        doubts, advice = target.review(model, self.name, self._declared)
        return Rewritten(result, (*warnings, *doubts), (*notes, *advice), overruled)

    def _run_passes(self, changes: Changes, is_integer: bool) -> tuple[schema.Model, list[str], Mapping[Layer, Choice]]:
        draft, integer = Draft(self.graph), None
        if is_integer:
            from quantizer.formats.tflite.passes.integer.rewrite import IntegerRewrite

            integer = IntegerRewrite(self.graph, self.nodes, self.constants, changes)
            changes = integer.changes
        encode_weights(draft, self.nodes, self.constants, changes)
        if integer:
            integer.apply(draft)
        if not changes.target.folds_constants:
            store_constants(draft, self.nodes, self.constants, changes.encodings)
        return draft.finish(), draft.warnings, integer.overruled if integer else {}

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            reserve(file, self.size)
            self._image.write(file)

    def to_bytes(self) -> bytes:
        return self._image.to_bytes()


def _entry_point(graph: Subgraph, signature: Signature | None) -> EntryPoint:
    inputs = _ports(graph.inputs, signature.inputs if signature else [])
    return EntryPoint(
        signature.key if signature else None, inputs, _ports(graph.outputs, signature.outputs if signature else [])
    )


def _ports(tensors: list[Tensor], named: list[tuple[str, Tensor]]) -> tuple[Port, ...]:
    names: dict[Tensor, list[str]] = {}
    for name, tensor in reversed(named):
        names.setdefault(tensor, []).append(printable(name))
    unique, ports = UniqueNames(), []
    for tensor in tensors:
        name = names[tensor].pop() if names.get(tensor) else tensor.label
        signature = tensor.shape_signature if len(tensor.shape_signature or ()) == len(tensor.shape) else None
        quantization = None
        if tensor.quantization and tensor.type in DTYPES and DTYPES[tensor.type].kind in "iu":
            quantization = float(tensor.quantization.scale[0]), int(tensor.quantization.zero_point[:1].sum())
        dynamic = tuple(size < 0 for size in signature or tensor.shape)
        dtype = DTYPES.get(tensor.type, np.dtype(object))
        ports.append(Port(unique.claim(name or tensor.label), tensor.label, tensor.shape, dynamic, dtype, quantization))
    return tuple(ports)

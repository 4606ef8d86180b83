"""A .tflite model behind the interface that all formats share."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from quantizer.core.encoding import Choice, Encoding
from quantizer.core.files import replacing, reserve
from quantizer.core.graph import GraphView
from quantizer.core.layers import CustomOperator, Layer
from quantizer.core.model import EntryPoint, Port, Releases, Rewritten
from quantizer.core.plan import FITTED_KEY, Plan
from quantizer.core.target import Target
from quantizer.core.timing import Pace, Phase, Work
from quantizer.formats.data_files import DataFiles
from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.float_cost import float_cost_notes
from quantizer.formats.tflite.layers import reading
from quantizer.formats.tflite.passes import lowering
from quantizer.formats.tflite.passes.ports import describe_ports
from quantizer.formats.tflite.view import TfliteView
from quantizer.formats.tflite.work import arithmetic_of, stretch_of, stretched, work_of
from quantizer.numerics import Array
from quantizer.numerics.ranges import Distribution
from quantizer.targets.litert import LiteRT
from quantizer.targets.micro import Micro
from quantizer.targets.tflite import numbering, versions
from quantizer.targets.tflite.calls import operators_run_by
from tflite_schema import graph as schema
from tflite_schema.graph import DTYPES, Signature, Tensor, UniqueNames, printable
from tflite_schema.reader import read_model
from tflite_schema.writer import Image, lay_out

if TYPE_CHECKING:
    from quantizer.formats.tflite.passes.integer.choices import Chooser


def open_tflite(
    buffer: Any, name: str, custom_operators: Sequence[CustomOperator] = (), path: Path | None = None
) -> "TfliteModel":
    declared, files = {custom.name: custom for custom in custom_operators}, DataFiles(path)
    with reading(name):
        graph = read_model(buffer, files.open)
    view = TfliteView(graph, name, declared, TfliteModel)
    if files.opened:
        return TfliteModel(view, size=len(buffer) + sum(map(len, files.opened.values())))
    return TfliteModel(view, np.frombuffer(buffer, np.uint8))


def save_image(image: Image, path: Path) -> None:
    with replacing(path) as file:
        reserve(file, image.size)
        image.write(file)


class TfliteModel:
    """One .tflite model. The full-integer passes are imported when first needed, to keep other runs' start-up short."""

    format = "tflite"

    def __init__(self, view: TfliteView, source: Any = None, size: int = 0) -> None:
        """Wrap a graph whose file is `source`. With weights in other files it has none, and gives the `size` of all."""
        self.view, self.graph, self.name = view, view.graph, view.name
        self._source, self._size = source, size

    @property
    def constants(self) -> dict[Tensor, Constant]:
        return self.view.constants

    @property
    def layers(self) -> list[Layer]:
        return self.view.layers

    @property
    def views(self) -> dict[str, GraphView]:
        return {"": self.view}

    def with_views(self, views: Mapping[str, GraphView]) -> "TfliteModel":
        view = views.get("", self.view)
        assert isinstance(view, TfliteView)
        return self if view is self.view else TfliteModel(view)

    @cached_property
    def entry_points(self) -> list[EntryPoint]:
        first = self.graph.subgraphs[0]
        # The runtime's plain interface runs the first subgraph, so its signature leads.
        signatures = sorted(self.graph.signatures, key=lambda signature: signature.subgraph is not first)
        return [_entry_point(self.graph, s) for s in signatures] or [_entry_point(self.graph, None)]

    @cached_property
    def needs(self) -> versions.Needs:
        return versions.needs(self.graph)

    @property
    def runtime(self) -> str:
        return numbering.described(self.needs.release)

    @property
    def releases(self) -> Releases:
        return Releases(**numbering.oldest(self.needs.release), faults=tuple(map(str, self.needs.faults)))

    @cached_property
    def image(self) -> Image:
        return lay_out(self.graph) if self._source is None else Image([self._source], len(self._source))

    @property
    def size(self) -> int:
        return self._size or self.image.size

    @property
    def is_fitted(self) -> bool:
        return FITTED_KEY in dict(self.graph.metadata)

    def check(self) -> None:
        """Do nothing, since whatever can be read can be quantized."""

    @cached_property
    def _choose_integer(self) -> "Chooser":
        from quantizer.formats.tflite.passes.integer.choices import Chooser

        return Chooser(self.graph, self.constants)

    def choose(self, layer: Layer, wanted: Encoding, target: Target) -> Choice:
        target = target.of_member(self.graph.namespace)
        assert isinstance(target, LiteRT)
        if wanted.is_full_integer:
            return self._choose_integer(self.view.places[layer], layer, wanted, target)
        return target.choose(layer, wanted)

    def work(self, phase: Phase) -> dict[Layer, Work]:
        works = self._operator_work(phase)
        return {layer: works[layer.node] for layer in self.layers if layer.node in works}

    def pace(self, target: Target, phase: Phase) -> Pace:
        """It goes by operators rather than layers, so that whatever a rewrite added counts too."""
        target = target.of_member(self.graph.namespace)
        assert isinstance(target, LiteRT)
        works = self._operator_work(phase)
        slow = works.keys() & target.off_fast_path(self.graph)
        time = sum(target.rates.nanoseconds(work, arithmetic_of(each), each in slow) for each, work in works.items())
        return Pace(time, tuple(layer.name for layer in self.layers if layer.node in slow) if slow else ())

    def _operator_work(self, phase: Phase) -> dict[schema.Operator, Work]:
        entry = next((each for each in self.entry_points if each.signature == phase.signature), self.entry_points[0])
        named = (each.subgraph for each in self.graph.signatures if self.graph.qualified(each.key) == entry.signature)
        operators = operators_run_by(self.graph, next(named, self.graph.subgraphs[0]))
        constants, factor = self.constants, stretch_of(entry, phase)
        running = (each for each in operators if not (each.outputs and each.outputs[0] in constants))
        return {each: stretched(work_of(each, constants), factor) for each in running}

    def activations(self) -> Collection[str]:
        from quantizer.formats.tflite.passes.integer.lowering import activation_labels

        return activation_labels(self.graph, self.constants)

    def decide(self, plan: Plan, distributions: Mapping[str, Distribution]) -> Plan:
        plan = replace(plan, target=plan.target.of_member(self.graph.namespace))
        with reading(self.name):
            return lowering.decide(self.view, plan, distributions)

    def rewrite(self, plan: Plan) -> Rewritten:
        plan = replace(plan, target=(target := plan.target.of_member(self.graph.namespace)))
        assert isinstance(target, LiteRT)
        if not (plan.passes or plan.is_integer or any(plan.changed())):
            return Rewritten(self)
        with reading(self.name):
            draft = lowering.rewrite(self.view, plan)
            if plan.fitted and not self.is_fitted:
                draft.model.metadata = [*draft.model.metadata, (FITTED_KEY, np.frombuffer(b"true", np.uint8))]
            result = TfliteModel(self.view.of(draft.finish(), f"the quantized {self.name}"))
        ports = describe_ports(self, result, result.graph, target) if target.has_integer_ends else ([], [])
        warnings, notes = target.review(result.graph, self.name, self.view.declared)
        notes += float_cost_notes(result.graph, target) if isinstance(target, Micro) else []
        arena = target.arena_bytes(result.graph)
        return Rewritten(result, (*draft.warnings, *ports[0], *warnings), (*ports[1], *notes), arena)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return {tensor.label: tensor for tensor in self.graph.tensors()}

    def excerpt(self, given: Mapping[str, Array], wanted: Sequence[str]) -> "TfliteModel | None":
        from quantizer.formats.tflite.excerpt import excerpt

        part = excerpt(self.graph, given, [self._tensors[label] for label in wanted])
        return TfliteModel(self.view.of(part, f"a part of {self.name}")) if part else None

    def save(self, path: Path) -> None:
        save_image(self.image, path)

    def to_bytes(self) -> bytes:
        return self.image.to_bytes()


def _entry_point(model: schema.Model, signature: Signature | None) -> EntryPoint:
    """Describe a signature, or else the first subgraph, which in a bundle is called by its model's name."""
    graph = signature.subgraph if signature else model.subgraphs[0]
    return EntryPoint(
        model.qualified(signature.key) if signature else model.namespace or None,
        _ports(model, graph.inputs, signature.inputs if signature else []),
        _ports(model, graph.outputs, signature.outputs if signature else []),
    )


def _ports(model: schema.Model, tensors: list[Tensor], named: list[tuple[str, Tensor]]) -> tuple[Port, ...]:
    names: dict[Tensor, list[str]] = {}
    for name, tensor in reversed(named):
        names.setdefault(tensor, []).append(printable(name))
    unique, ports = UniqueNames(), []
    for tensor in tensors:
        name = (names[tensor].pop() if names.get(tensor) else "") or model.unqualified(tensor.label)
        signature = tensor.shape_signature if len(tensor.shape_signature or ()) == len(tensor.shape) else None
        quantization = None
        if tensor.quantization and tensor.type in DTYPES and DTYPES[tensor.type].kind in "iu":
            quantization = float(tensor.quantization.scale[0]), int(tensor.quantization.zero_point[:1].sum())
        dynamic = tuple(size < 0 for size in signature or tensor.shape)
        dtype = DTYPES.get(tensor.type, np.dtype(object))
        ports.append(Port(unique.claim(name), tensor.label, tensor.shape, dynamic, dtype, quantization))
    return tuple(ports)

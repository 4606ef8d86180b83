"""A .tflite model behind the interface that all formats share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from quantizer.core.encoding import Choice, Encoding
from quantizer.core.errors import ModelError
from quantizer.core.files import replacing, reserve
from quantizer.core.layers import CustomOperator, Layer
from quantizer.core.model import EntryPoint, Port, Prepared, Preparing, Releases, Rewritten
from quantizer.core.plan import Plan
from quantizer.core.target import Target
from quantizer.core.timing import Pace, Work
from quantizer.formats.data_files import DataFiles
from quantizer.formats.float_passes import FloatPass, Schedule, basis_steps
from quantizer.formats.rescaling import RECORD
from quantizer.formats.tflite.constants import Constant, find_constants
from quantizer.formats.tflite.float_cost import float_cost_notes
from quantizer.formats.tflite.layers import Place, find_layers
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.float import (
    batch_axis,
    clamp_to_add,
    convolution_to_dense,
    merge_rows,
    micro_guard,
    plain_constants,
    pool_to_mean,
    rotation,
    smoothing,
    square_to_mul,
    subsample,
    unfuse_activation,
)
from quantizer.formats.tflite.passes.ports import describe_ports
from quantizer.formats.tflite.passes.prepare import affine, arguments, computed, pairs, trained, variables
from quantizer.formats.tflite.passes.weights import WeightsPass
from quantizer.formats.tflite.work import arithmetic_of, work_of
from quantizer.formats.trained import with_stored_codes
from quantizer.numerics import Array
from quantizer.numerics.ranges import Distribution
from quantizer.targets.litert import LiteRT
from quantizer.targets.micro import Micro
from quantizer.targets.tflite import numbering, versions
from tflite_schema import graph as schema
from tflite_schema.graph import DTYPES, FormatError, Signature, Tensor, UniqueNames, printable
from tflite_schema.reader import read_model
from tflite_schema.writer import Image, lay_out

if TYPE_CHECKING:
    from quantizer.core.flow import Edits, Flow
    from quantizer.formats.tflite.passes.integer.choices import Chooser

_FLOAT_PASSES: tuple[FloatPass, ...] = (
    subsample,
    merge_rows,
    batch_axis,
    smoothing,
    rotation,
    unfuse_activation,
    square_to_mul,
    pool_to_mean,
    clamp_to_add,
    convolution_to_dense,
    plain_constants,
    micro_guard,
)
#: The levels of nested subgraphs that weights are moved through.
_MOST_LEVELS = 8


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise ModelError(f"cannot read {name}: {error}") from error


def open_tflite(
    buffer: Any, name: str, custom_operators: Sequence[CustomOperator] = (), path: Path | None = None
) -> "TfliteModel":
    declared, files = {custom.name: custom for custom in custom_operators}, DataFiles(path)
    with reading(name):
        graph = read_model(buffer, files.open)
    if files.opened:
        return TfliteModel(graph, name, declared, size=len(buffer) + sum(map(len, files.opened.values())))
    return TfliteModel(graph, name, declared, np.frombuffer(buffer, np.uint8))


def save_image(image: Image, path: Path) -> None:
    with replacing(path) as file:
        reserve(file, image.size)
        image.write(file)


class TfliteModel:
    """The full-integer passes are imported when first needed, which keeps them out of every other run's start-up."""

    format = "tflite"

    def __init__(
        self, model: schema.Model, name: str, declared: Mapping[str, CustomOperator], source: Any = None, size: int = 0
    ) -> None:
        """`source` is its file. One with weights in other files has none to copy, and gives the `size` of them all."""
        self.graph = model
        self.name = name
        self._declared = declared
        self._source, self._size = source, size
        self._names: dict[schema.Operator, str] = {}  # of the layers, as they were before the model was prepared

    @cached_property
    def constants(self) -> dict[Tensor, Constant]:
        return find_constants(self.graph)

    @cached_property
    def places(self) -> dict[Layer, Place]:
        with reading(self.name):
            places = find_layers(self.graph, self.constants, self._declared)
        for layer in places if self._names else ():
            layer.name = self._names.get(layer.node, layer.name)
        return places

    @cached_property
    def layers(self) -> list[Layer]:
        return list(self.places)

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

    def check(self) -> None:
        """Whatever can be read can be quantized."""

    def prepared(self, preparing: Preparing) -> Prepared:
        model, result, evaluate = self, Prepared(self), preparing.evaluate
        preparing = replace(preparing, evaluate=lambda part: evaluate(TfliteModel(part, self.name, {})))

        def changes(each: Any) -> bool:
            nonlocal model, result
            with reading(self.name):
                if change := each.apply(model, preparing):
                    draft, layers = change
                    model = model._edited(draft)
                    result = result.then(model, each.NAME, layers, draft.warnings)
            return bool(change)

        changes(variables)
        for _ in range(_MOST_LEVELS):
            changes(computed)
            if not changes(arguments):
                break
        for each in (trained, pairs, affine):
            changes(each)
        return result

    @cached_property
    def _choose_integer(self) -> "Chooser":
        from quantizer.formats.tflite.passes.integer.choices import Chooser

        return Chooser(self.graph, self.constants)

    def choose(self, layer: Layer, wanted: Encoding, target: Target) -> Choice:
        target = target.of_member(self.graph.namespace)
        assert isinstance(target, LiteRT)
        if wanted.is_full_integer:
            return self._choose_integer(self.places[layer], layer, wanted, target)
        return target.choose(layer, wanted)

    def work(self, layer: Layer) -> Work:
        return work_of(layer.node, self.constants)

    def pace(self, target: Target) -> Pace:
        """By its operators rather than its layers, so that whatever a rewrite added counts too."""
        target = target.of_member(self.graph.namespace)
        assert isinstance(target, LiteRT)
        constants, slow = self.constants, set(target.off_fast_path(self.graph))
        running = [each for each in self.graph.operators() if not (each.outputs and each.outputs[0] in constants)]
        time = sum(target.rates.nanoseconds(work_of(o, constants), arithmetic_of(o), o in slow) for o in running)
        names = (layer.name for layer in self.layers if layer.node in slow) if slow.intersection(running) else ()
        return Pace(time, tuple(names))

    def activations(self) -> Collection[str]:
        from quantizer.formats.tflite.passes.integer.lowering import activation_labels

        return activation_labels(self.graph, self.constants)

    def trained_ranges(self) -> Mapping[str, Distribution]:
        from quantizer.formats.tflite.trained import trained_ranges

        return trained_ranges(self.graph, self.constants, self.layers)

    def flow(self) -> "Flow":
        from quantizer.formats.tflite.flow import describe_flow

        with reading(self.name):
            return describe_flow(self.graph, self.places, self.constants)

    def rescaled(self, edits: "Edits") -> Rewritten:
        from quantizer.formats.tflite.passes import rescaling

        draft = Draft(self.graph, self.constants)
        rescaling.apply(draft, self.places, edits)
        return Rewritten(self._edited(draft), tuple(draft.warnings))

    @property
    def rescaling_record(self) -> bytes:
        data = dict(self.graph.metadata).get(RECORD)
        return b"" if data is None else data.tobytes()

    def _edited(self, draft: Draft) -> "TfliteModel":
        """The float model that the draft has become, whose layers keep their names."""
        model = TfliteModel(draft.finish(), self.name, self._declared)
        model._names = {draft.twin(layer.node): layer.name for layer in self.layers}
        return model

    def decide(self, plan: Plan, distributions: Mapping[str, Distribution]) -> Plan:
        plan = replace(plan, target=plan.target.of_member(self.graph.namespace))
        if plan.is_integer:
            from quantizer.formats.tflite.passes.integer.lowering import decide

            plan = with_stored_codes(plan, lowest=-127)  # Arm's kernels overflow on -128 times -128
            with reading(self.name):
                plan = decide(self.graph, self.places, self.constants, plan, distributions)
        # Reshaping comes first, so that smoothing's MUL stays right before its layer.
        finders = (
            subsample.find,
            merge_rows.find,
            basis_steps,
            unfuse_activation.find,
            square_to_mul.find,
            clamp_to_add.find,
            convolution_to_dense.find,
            plain_constants.find,
            partial(micro_guard.find, model=self.graph),
            partial(batch_axis.find, layers=self.layers),
        )
        return plan.with_steps(*(step for find in finders for step in find(plan)))

    def rewrite(self, plan: Plan) -> Rewritten:
        plan = replace(plan, target=(target := plan.target.of_member(self.graph.namespace)))
        assert isinstance(target, LiteRT)
        if not (plan.passes or plan.is_integer or any(plan.changed())):
            return Rewritten(self)
        draft = Draft(self.graph, self.constants)
        with reading(self.name):
            self._run_passes(draft, plan)
            result = TfliteModel(draft.finish(), f"the quantized {self.name}", self._declared)
        ports = describe_ports(self, result, result.graph, target) if target.has_integer_ends else ([], [])
        warnings, notes = target.review(result.graph, self.name, self._declared)
        notes += float_cost_notes(result.graph, target) if isinstance(target, Micro) else []
        arena = target.arena_bytes(result.graph)
        return Rewritten(result, (*draft.warnings, *ports[0], *warnings), (*ports[1], *notes), arena)

    def _run_passes(self, draft: Draft, plan: Plan) -> None:
        schedule, weights = Schedule(_FLOAT_PASSES, plan, draft, self.places), WeightsPass(draft, plan)
        for layer, encoding in plan.changed():
            if layer.weights and not encoding.is_full_integer:
                weights.apply(layer, self.places[layer], encoding)
                if not plan.is_integer:
                    schedule.apply(layer)
        if plan.is_integer:
            from quantizer.formats.tflite.passes.integer.emit import Emitter

            integer = {self.places[layer].operator: (layer, self.places[layer]) for layer in plan.integer}
            for subgraph in self.graph.subgraphs:
                Emitter(draft, subgraph, plan).run(integer, schedule)
            for layer, _ in plan.changed():  # a float layer has only now been given its input in float
                schedule.apply(layer)
        schedule.apply_rest()

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return {tensor.label: tensor for tensor in self.graph.tensors()}

    def excerpt(self, given: Mapping[str, Array], wanted: Sequence[str]) -> "TfliteModel | None":
        from quantizer.formats.tflite.excerpt import excerpt

        part = excerpt(self.graph, given, [self._tensors[label] for label in wanted])
        return TfliteModel(part, f"a part of {self.name}", self._declared) if part else None

    def save(self, path: Path) -> None:
        save_image(self.image, path)

    def to_bytes(self) -> bytes:
        return self.image.to_bytes()


def _entry_point(model: schema.Model, signature: Signature | None) -> EntryPoint:
    """In a bundle, a model without signatures is called by its own name."""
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

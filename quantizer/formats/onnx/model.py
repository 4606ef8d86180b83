"""An ONNX model behind the interface that all formats share."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from quantizer.core.encoding import FLOAT16, UNCHANGED, Choice, Encoding
from quantizer.core.errors import ModelError, OptionError, OutputError
from quantizer.core.files import is_stream, replacing
from quantizer.core.graph import GraphView
from quantizer.core.layers import CustomOperator, Layer
from quantizer.core.model import EntryPoint, Port, Rewritten
from quantizer.core.plan import FITTED_KEY, Plan, Step
from quantizer.core.target import Target, Version, step_down
from quantizer.core.timing import Pace, Phase, Work
from quantizer.formats.onnx.excerpt import find_excerpt
from quantizer.formats.onnx.file import writer
from quantizer.formats.onnx.file.protos import DTYPES, MICROSOFT, Damaged, Type, opset_of, pb
from quantizer.formats.onnx.file.reader import read
from quantizer.formats.onnx.file.stored import Blob
from quantizer.formats.onnx.graph import ModelGraph, Value
from quantizer.formats.onnx.inference import shapes_for, tried
from quantizer.formats.onnx.layers import INT8, Layers, Place
from quantizer.formats.onnx.operators import WEIGHTS
from quantizer.formats.onnx.passes import lowering, qdq
from quantizer.formats.onnx.passes.float import inlining
from quantizer.formats.onnx.passes.float.opset import NAME as UPGRADE
from quantizer.formats.onnx.passes.float.opset import upgraded
from quantizer.formats.onnx.view import OnnxView, reading
from quantizer.formats.onnx.weights.coded import MATMUL_NBITS
from quantizer.formats.onnx.weights.sites import Use
from quantizer.formats.onnx.work import layer_work
from quantizer.graph.qat_weights import symmetric_codes, with_stored_codes
from quantizer.numerics import Array
from quantizer.numerics.ranges import Distribution
from quantizer.targets.onnxruntime import (
    BLOCKS_SINCE,
    BYTE_MAX_SINCE,
    KERNEL_BLOCKS,
    NEWEST_OPSET,
    PER_CHANNEL_OPSET,
    OnnxRuntime,
    dotted,
    is_dense,
    is_in_rows,
    is_multiplied,
    needed_opset,
    oldest_release,
)
from tflite_schema.graph import printable

OLDEST_OPSET = 9
_TOO_LARGE = Choice(UNCHANGED, "so large that ONNX Runtime would decode it on every run")
_COMPILED = f"{MICROSOFT}.EPContext"


def open_onnx(
    content: Any, name: str, path: Path | None, custom_operators: Sequence[CustomOperator] = (), namespace: str = ""
) -> "OnnxModel":
    if custom_operators:
        raise OptionError("a recipe's custom operators are for .tflite models, and have no meaning for ONNX")
    with reading(name):
        view = OnnxView(replace(read(content, path), namespace=namespace), name)
        model = OnnxModel(view, None if hasattr(content, "SerializeToString") else content)
        _ = model.graph  # so that a broken graph is refused now
    return model


class OnnxModel:
    format = "onnx"
    releases = None

    def __init__(self, view: OnnxView, source: Any = None) -> None:
        self.view, self.stored, self.name = view, view.stored, view.name
        self._source = source
        self._works: dict[tuple[tuple[int, ...], ...], dict[Layer, Work]] = {}  # by the inputs' shapes
        self._origin: tuple[OnnxModel, dict[Layer, Encoding]] | None = None  # what a rewrite made it from
        self._upgrades: dict[int, tuple[Layers, dict[Layer, Place]] | None] = {}

    @property
    def graph(self) -> ModelGraph:
        return self.view.graph

    @property
    def layers(self) -> list[Layer]:
        return self.view.layers

    @property
    def views(self) -> dict[str, GraphView]:
        return {"": self.view}

    def with_views(self, views: Mapping[str, GraphView]) -> "OnnxModel":
        view = views.get("", self.view)
        assert isinstance(view, OnnxView)
        return self if view is self.view else OnnxModel(view)

    @cached_property
    def entry_points(self) -> list[EntryPoint]:
        graph = self.graph.main
        inputs = zip(graph.inputs, graph.proto.input, strict=True)
        outputs = dict(zip(graph.outputs, graph.proto.output, strict=True))
        fed = tuple(_port(value, info) for value, info in inputs if value.tensor is None)
        return [
            EntryPoint(self.stored.namespace or None, fed, tuple(_port(value, info) for value, info in outputs.items()))
        ]

    @property
    def runtime(self) -> str:
        domains = sorted({node.proto.domain for node in self.graph.nodes} - {"", "ai.onnx"})
        extra = f" with {', '.join(ascii(domain)[1:-1] for domain in domains)}" if domains else ""
        if any(node.operator == MATMUL_NBITS for node in self.graph.nodes):
            extra += f", on ONNX Runtime {dotted(self.release)}"
        return f"ONNX opset {opset_of(self.stored.proto)}{extra}"

    @property
    def release(self) -> Version:
        """The oldest release of ONNX Runtime that takes its opset, its IR version and its MatMulNBits nodes."""
        needs = [oldest_release(opset_of(self.stored.proto), self.stored.proto.ir_version)]
        for node in (node for node in self.graph.nodes if node.operator == MATMUL_NBITS):
            needs.append(BLOCKS_SINCE.get(node.attribute("bits", 4), ()))
            if (codes := node.input(1)) and codes.comes_from("Max"):
                needs.append(BYTE_MAX_SINCE)
        return max(needs)

    @cached_property
    def size(self) -> int:
        if self._source is None:
            return writer.size(self.stored)
        return len(self._source) + sum(file.stat().st_size for file in self.stored.data_files)

    @property
    def is_fitted(self) -> bool:
        return any(each.key == FITTED_KEY for each in self.stored.proto.metadata_props)

    def check(self) -> None:
        if 0 < self.graph.opset < OLDEST_OPSET:
            raise ModelError(
                f"cannot quantize {self.name}: it has opset {self.graph.opset}, and {OLDEST_OPSET} is the oldest "
                "supported; export it again, or upgrade it with onnx.version_converter"
            )
        if self.stored.proto.training_info:
            raise ModelError(f"cannot quantize {self.name}: it holds training graphs; export it for inference")

    def choose(self, layer: Layer, wanted: Encoding, target: Target) -> Choice:
        place = self.view.index.places[layer]
        if layer.fixed:
            return self._with_own_codes(layer, wanted, target)
        if place.uses:
            assert isinstance(target, OnnxRuntime)
            choice = step_down(wanted, lambda each: target.objection(layer, each) or self._obstacle(place, each))
            decoded = (use.decoded_bytes for use in place.uses if _is_decoded_whole(use, choice.encoding))
            return _TOO_LARGE if max(decoded, default=0) > target.max_folded_bytes else choice
        return Choice(INT8 if wanted.scheme == "int8" and place in self._integer_places else UNCHANGED)

    def _with_own_codes(self, layer: Layer, wanted: Encoding, target: Target) -> Choice:
        """Choose for a layer whose weights are already codes, which can still have its activations quantized."""
        own, place = replace(layer.encoding, scheme="int8", bits=8), self.view.index.places[layer]
        is_decoded = layer.encoding.scheme == "weight-only" and place.node.operator in WEIGHTS
        is_able = wanted.scheme == "int8" and is_decoded and all(x.constant.source.is_replaceable for x in place.uses)
        if is_able and not (target.objection(layer, own) or self._obstacle(place, own)):
            is_able = symmetric_codes(layer.weights[0]) is not None
            return Choice(own) if is_able else Choice(UNCHANGED, layer.fixed)
        return Choice(UNCHANGED, layer.fixed)

    def _obstacle(self, place: Place, encoding: Encoding) -> Choice | None:
        """Return what in this model keeps the rewrite from an encoding that the runtime has."""
        node, use = place.node, place.uses[0]
        if encoding == FLOAT16 and all(x.constant.source.type in (Type.FLOAT16, Type.BFLOAT16) for x in place.uses):
            return Choice(UNCHANGED, "already 16 bits")
        reason = qdq.obstacle(place) if encoding.is_full_integer else None
        is_on_the_left = encoding.scheme == "hybrid" and node.operator == "MatMul" and use.position == 0
        if is_on_the_left and self.view.rank(node.reads[1]) < 2:
            reason = "multiplies what may be a vector"
        if encoding.scheme == "hybrid" and node.operator == "LSTM" and use.constant.type != Type.FLOAT:
            reason = "does not compute in float32"
        if is_multiplied(encoding) and self.graph.opset > NEWEST_OPSET:
            reason = f"ONNX Runtime has no QuantizeLinear past opset {NEWEST_OPSET}"
        if reason is None and self._at_opset(opset := needed_opset(encoding)) is None:
            reason = f"the model cannot be upgraded to opset {opset}"
        return None if reason is None else Choice(replace(encoding, scheme="weight-only"), reason)

    @cached_property
    def _integer_places(self) -> set[Place]:
        def is_able(layer: Layer, place: Place) -> bool:
            if not place.uses:
                return layer.encoding == UNCHANGED
            return self.choose(layer, Encoding("int8", granularity="tensor"), OnnxRuntime()).encoding.is_full_integer

        return set(
            qdq.integer_layers(place for layer, place in self.view.index.places.items() if is_able(layer, place))
        )

    def activations(self) -> Collection[str]:
        return sorted({label for place in self._integer_places for label in qdq.needed_labels(place)})

    def decide(self, plan: Plan, distributions: Mapping[str, Distribution]) -> Plan:
        plan = lowering.decide(self.view.index.places, with_stored_codes(plan, lowest=-128), distributions)
        if any(plan.changed()) and self.stored.proto.functions:
            plan = plan.with_steps(Step(inlining.NAME))
        opset = max((needed_opset(encoding) for layer, encoding in plan.changed() if layer.weights), default=0)
        target = plan.target
        assert isinstance(target, OnnxRuntime)
        if any(target.decodes_each_run(use, encoding) for layer, encoding in plan.changed() for use in layer.uses):
            opset = max(opset, PER_CHANNEL_OPSET) if self._at_opset(PER_CHANNEL_OPSET) else opset
        return plan.with_steps(Step(UPGRADE, value=opset)) if opset > self.graph.opset else plan

    def rewrite(self, plan: Plan) -> Rewritten:
        if not (plan.passes or any(plan.changed())):
            return Rewritten(self, self._warnings)
        opset = max((step.value for step in plan.passes if step.name == UPGRADE), default=0)
        found = self._at_opset(opset)
        if found is None:
            raise ModelError(f"{self.name} cannot be upgraded to opset {opset}; use --scheme weight-only")
        # The graph that was found is already inlined and upgraded.
        stored, warnings = lowering.rewrite(*found, replace(plan, passes=tuple(s for s in plan.passes if s.layer)))
        if plan.fitted and not self.is_fitted:
            stored.proto.metadata_props.add(key=FITTED_KEY, value="true")
        notes = []
        if opset:
            notes.append(f"upgraded from opset {self.graph.opset} to {opset}, which its quantized operators need")
        if self.stored.proto.functions:
            notes.append("its local functions were inlined, so that each call has its own layers")
        result = OnnxModel(OnnxView(stored, f"the quantized {self.name}"))
        result._origin = self, dict(plan.changed())
        if plan.target.runtime_version and (needed := result.release) > plan.target.runtime_version:
            warnings.append(f"the model already needs ONNX Runtime {dotted(needed)}")
        return Rewritten(result, (*self._warnings, *warnings), tuple(notes))

    @cached_property
    def _warnings(self) -> tuple[str, ...]:
        if not (missed := self.view.index.with_computed_weights()):
            return ()
        return (
            f"{len(missed)} layer(s), such as {missed[0].name}, keep float weights that the graph computes from other "
            "constants, with an operator that is not folded here or into more values than the file stores",
        )

    def _at_opset(self, opset: int) -> tuple[Layers, dict[Layer, Place]] | None:
        """Return the model in that opset or a later one, and where this one's layers are in it."""
        if opset <= self.graph.opset:
            return self.view.index, self.view.index.places
        if opset not in self._upgrades:
            self._upgrades[opset] = _upgrade(self.view.index, opset)
        return self._upgrades[opset]

    def work(self, phase: Phase) -> dict[Layer, Work]:
        inputs = self.entry_points[0].inputs
        fed = tuple(phase.shapes.get(port.name, port.shape) for port in inputs)
        if fed not in self._works:
            given = {self.graph.values[port.label].name: shape for port, shape in zip(inputs, fed, strict=True)}
            tokens = (math.prod(shape) for port, shape in zip(inputs, fed, strict=True) if port.dtype.kind == "i")
            shapes = {self.stored.qualified(name): x for name, x in shapes_for(self.graph.stored, given).items()}
            self._works[fed] = layer_work(self.layers, shapes, next(tokens, 1))
        return self._works[fed]

    def pace(self, target: Target, phase: Phase) -> Pace:
        """A quantized model is estimated from its plan, since shape inference stops at the runtime's own operators."""
        original, changed = self._origin or (self, {})
        return Pace(sum(target.time(x, changed.get(x, x.encoding), work) for x, work in original.work(phase).items()))

    def excerpt(self, given: Mapping[str, Array], wanted: Sequence[str]) -> "OnnxModel | None":
        examples = {self.graph.values[label]: example for label, example in given.items()}
        part = find_excerpt(examples, [self.graph.values[label] for label in wanted])
        if part is None:
            return None
        return OnnxModel(OnnxView(part.with_labels_kept(part.stored(self.graph, examples)), f"a part of {self.name}"))

    @property
    def _whole_file(self) -> writer.Chunks | None:
        if self._source is None or self.stored.data_files:
            return None
        return [Blob.of(np.frombuffer(self._source, np.uint8))]

    def save(self, path: Path) -> None:
        for node in self.graph.nodes:
            if node.operator == _COMPILED and not node.attribute("embed_mode", 1):
                _check_beside(os.fsdecode(node.attribute("ep_cache_context", b"")), path)
        if chunks := self._whole_file:
            with replacing(path) as file:
                writer.write(chunks, file)
        else:
            writer.save(self.stored, path)

    def to_bytes(self) -> bytes:
        chunks = self._whole_file or writer.inline(self.stored)
        if writer.length(chunks) > writer.MAX_INLINE_BYTES:
            raise OutputError("an ONNX model past 2 GiB needs a second file for its weights; save it to a path instead")
        return writer.joined(chunks)


def _is_decoded_whole(use: Use, encoding: Encoding) -> bool:
    """Tell whether the rewrite would turn the whole weight into one float tensor for this operator."""
    if encoding.scheme not in ("weight-only", "float16"):
        return False
    if not (use.is_lookup and use.is_direct):
        return not is_dense(use)
    return is_in_rows(encoding) and bool(use.channel_axis or use.columns % KERNEL_BLOCKS[0])


def _check_beside(name: str, path: Path) -> None:
    """Refuse a path from which the model would not find the file that holds its compiled part."""
    if name and not is_stream(path) and not os.path.exists(path.parent / name):  # noqa: PTH110 (it never raises)
        raise OutputError(
            f"cannot write {path}: its EPContext node loads '{printable(name)}' from the model's folder; "
            "write the model beside that file, or copy the file there first"
        )


def _upgrade(layers: Layers, opset: int) -> tuple[Layers, dict[Layer, Place]] | None:
    stored = upgraded(layers.model, opset)
    try:
        later = Layers(ModelGraph(stored)) if stored else None
    except Damaged:
        later = None
    if later is None:
        return None
    by_output = {layer.outputs: (layer, place) for layer, place in later.places.items()}
    places = {}
    for layer in layers.places:
        twin, place = by_output.get(layer.outputs, (None, None))
        if twin and place and [w.shape for w in twin.weights] == [w.shape for w in layer.weights]:
            places[layer] = place
        elif layer.weights or qdq.may_follow(layers.places[layer].node):
            return None
    return later, places


def _port(value: Value, info: pb.ValueInfoProto) -> Port:
    tensor = info.type.tensor_type
    dynamic = tuple(dim.dim_value < 1 for dim in tensor.shape.dim)
    shape = tried(tuple(dim.dim_value for dim in tensor.shape.dim))
    return Port(value.port, value.label, shape, dynamic, DTYPES.get(tensor.elem_type, np.dtype(object)))

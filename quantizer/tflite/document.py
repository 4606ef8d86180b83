"""A .tflite model behind the interface that all formats share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from quantizer.adapter import Changes, CustomOperator, EntryPoint, Layer, Port, Rewritten, Runner
from quantizer.errors import ModelError, OptionError
from quantizer.files import replacing
from quantizer.plan import UNCHANGED, Choice, Encoding, Engine, Target
from quantizer.tflite import targets, versions
from quantizer.tflite.constants import Constant, find_constants
from quantizer.tflite.draft import Draft
from quantizer.tflite.integer.choices import Chooser, integer_cost
from quantizer.tflite.integer.ports import describe_ports
from quantizer.tflite.integer.rewrite import IntegerRewrite, activation_labels, needs_integer_rewrite
from quantizer.tflite.layers import Node, find_layers
from quantizer.tflite.micro import firmware
from quantizer.tflite.micro import support as micro
from quantizer.tflite.operators import Weights
from quantizer.tflite.releases import spelled
from quantizer.tflite.weights_pass import encode_weights
from tflite_schema.graph import DTYPES, FormatError, Model, Signature, Subgraph, Tensor, UniqueNames, printable
from tflite_schema.reader import read_model
from tflite_schema.writer import Image, lay_out


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise ModelError(f"cannot read {name}: {error}") from error


def open_tflite(buffer: Any, name: str, custom_operators: Sequence[CustomOperator] = ()) -> "TfliteDocument":
    declared = {
        custom.name: Weights(custom.weight_inputs, custom.channel_axis, hybrid=("channel", "tensor") * custom.hybrid)
        for custom in custom_operators
    }
    with _reading(name):
        return TfliteDocument(read_model(buffer), name, declared, np.frombuffer(buffer, np.uint8))


class TfliteDocument:
    format = "tflite"

    def __init__(self, model: Model, name: str, declared: Mapping[str, Weights], source: Any = None) -> None:
        self.model = model
        self.name = name
        self._declared = declared
        self._source = source

    @cached_property
    def constants(self) -> dict[Tensor, Constant]:
        return find_constants(self.model)

    @cached_property
    def nodes(self) -> dict[Layer, Node]:
        with _reading(self.name):
            return find_layers(self.model, self.constants, self._declared)

    @cached_property
    def layers(self) -> list[Layer]:
        return list(self.nodes)

    @cached_property
    def entry_points(self) -> list[EntryPoint]:
        first = self.model.subgraphs[0]
        # The runtime's plain interface runs the first subgraph, so its signature leads.
        signatures = sorted(self.model.signatures, key=lambda signature: signature.subgraph is not first)
        return [_entry_point(s.subgraph, s) for s in signatures] or [_entry_point(first, None)]

    @property
    def runtime(self) -> str:
        return f"LiteRT {spelled(versions.needed_release(self.model))}"

    @cached_property
    def _image(self) -> Image:
        return lay_out(self.model) if self._source is None else Image([self._source], len(self._source))

    @property
    def size(self) -> int:
        return self._image.size

    @cached_property
    def _costs(self) -> targets.Costs:
        return targets.Costs(self.layers)

    def check(self, wanted: Collection[Encoding], target: Target) -> None:
        if any(encoding.granularity == "block" and encoding.block_size % 32 for encoding in wanted):
            raise OptionError("--block-size must be a multiple of 32 for a .tflite model")
        if any(encoding.granularity == "block" and encoding.bits != 4 for encoding in wanted):
            raise OptionError("--granularity block needs --bits 4 for a .tflite model")
        if target.runtime == "micro" and any(encoding.scheme in ("hybrid", "float16") for encoding in wanted):
            raise OptionError("TFLite Micro runs neither hybrid nor float16 layers; use --scheme int8 or int16x8")

    @cached_property
    def _choose_integer(self) -> Chooser:
        return Chooser(self.model, self.constants)

    def choose(self, layer: Layer, wanted: Encoding, target: Target) -> Choice:
        node = self.nodes[layer]
        if wanted.is_full_integer:
            return self._choose_integer(node, layer, wanted, target)
        if target.runtime == "micro":
            return micro.choose_float(node, wanted, target)
        return targets.choose(node, wanted, target)

    def cost(self, layer: Layer, encoding: Encoding) -> int:
        node = self.nodes[layer]
        return integer_cost(node, encoding) if encoding.is_full_integer else self._costs(node, encoding)

    def activations(self) -> Collection[str]:
        return activation_labels(self.model, self.constants)

    def rewrite(self, changes: Changes) -> Rewritten:
        target, is_integer = changes.target, needs_integer_rewrite(changes)
        is_micro = target.runtime == "micro"
        if not is_integer and not is_micro and all(encoding == UNCHANGED for encoding in changes.encodings.values()):
            return Rewritten(self)
        with _reading(self.name):
            draft = Draft(self.model)
            integer = IntegerRewrite(self.model, self.nodes, self.constants, changes) if is_integer else None
            changes = integer.changes if integer else changes
            encode_weights(draft, self.nodes, self.constants, changes)
            if integer:
                integer.apply(draft)
            if is_micro:
                micro.store_constants(draft, self.nodes, self.constants, changes.encodings)
            model = draft.finish()
        result = TfliteDocument(model, f"the quantized {self.name}", self._declared)
        warnings, notes = describe_ports(self.entry_points, result.entry_points, model, target) if integer else ([], [])
        if is_micro:
            micro.refuse_obstacles(model, self.name, self._declared)
            notes += firmware.notes(model)
        elif target.runtime_version and (needed := versions.needed_release(model)) > target.runtime_version:
            warnings.append(f"the model already needs runtime {spelled(needed)}, not {spelled(target.runtime_version)}")
        return Rewritten(result, (*draft.warnings, *warnings), tuple(notes), integer.overruled if integer else {})

    def runner(self, entry: EntryPoint, engine: Engine = "reference", threads: int | None = None) -> Runner:
        from quantizer.tflite.runner import make_runner

        return make_runner(self.model, entry, engine, threads, self.name)

    def save(self, path: Path) -> None:
        with replacing(path) as file:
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

"""Keeps a model within what TFLite Micro loads and gets right."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable
from dataclasses import replace
from typing import ClassVar

from quantizer.core.encoding import FLOAT16, UNCHANGED, Choice, Encoding
from quantizer.core.errors import ModelError, OptionError
from quantizer.core.layers import Layer
from quantizer.core.timing import Rates
from quantizer.targets.litert import LiteRT
from quantizer.targets.rates import MICRO
from quantizer.targets.tflite import arena, cmsis, firmware, versions
from quantizer.targets.tflite.operators import FLOAT, facts_for, is_plain_lstm
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import BITS, Model, Operator

_FOREIGN_TYPES = (TensorType.FLOAT16, TensorType.FLOAT64, TensorType.COMPLEX64, TensorType.STRING)
_REAL_ONLY = (Op.FLOOR_DIV, Op.FLOOR_MOD, Op.SUM, Op.MEAN)
_MAX_JOINED = 10
_NAMED = 3  # layers named for each obstacle
#: Its DEQUANTIZE takes only int8, and ignores every scale but the first.
BESIDE_FLOAT = Encoding("weight-only", 8, "tensor")


class Micro(LiteRT):
    name: ClassVar[str] = "micro"
    default_scheme = "int8"
    folds_constants = False
    is_timed_here = False
    may_meet_gpu = False
    has_xnnpack = False
    has_gelu: ClassVar[bool] = False
    release = None  # it has no numbered releases
    rates: ClassVar[Rates] = MICRO
    fast_path = "the integer kernels"

    @property
    def may_raise_to_float(self) -> bool:
        return self.allow_float

    @property
    def ways_to_accuracy(self) -> list[str]:
        way = "--allow-float would let layers stay float, at a cost in arena and time"
        return [way] * (not self.allow_float) + self.wider_ends

    @property
    def wider_ends(self) -> list[str]:
        ends = {"input": self.input_type, "output": self.output_type}
        flags = " and ".join(f"--{end}-type int16" for end, kind in ends.items() if kind in ("int8", "uint8"))
        return [f"{flags} would round less at its ends"] * bool(flags)

    def check(self, wanted: Collection[Encoding]) -> None:
        super().check(wanted)
        if any(encoding.scheme in ("hybrid", "float16") for encoding in wanted):
            raise OptionError("TFLite Micro runs neither hybrid nor float16 layers; use --scheme int8 or int16x8")

    def runs_on_cpu(self, operator: Operator, width: int) -> bool:
        """Tell whether TFLite Micro's own kernels would run the operator, with activations of that width."""
        return True

    def choose(self, layer: Layer, wanted: Encoding) -> Choice:
        """Choose an encoding. A layer with no kernel of the wanted width takes the other width, rather than float."""
        if wanted.is_full_integer and (reason := self.missing_kernel(layer, versions.width_of(wanted))):
            other = replace(wanted, scheme="int16x8" if wanted.scheme == "int8" else "int8")
            prefers_float = self.allow_float and other.scheme == "int8"
            if not prefers_float and not self.missing_kernel(layer, versions.width_of(other)):
                return Choice(super().choose(layer, other).encoding, reason)
        return super().choose(layer, wanted)

    def objection(self, layer: Layer, encoding: Encoding) -> Choice | None:
        if encoding == FLOAT16:
            return Choice(UNCHANGED, "TFLite Micro has no float16")
        if not encoding.is_full_integer and encoding not in (UNCHANGED, BESIDE_FLOAT):
            return Choice(BESIDE_FLOAT, "TFLite Micro takes only int8 with one scale beside float arithmetic")
        if encoding.bits == 2 and layer.uses:
            return Choice(encoding.wider, "TFLite Micro has no int2 kernels")
        found = super().objection(layer, encoding)
        if found or not (layer.uses and self.runs_on_cpu(layer.node, versions.width_of(encoding))):
            return found
        if encoding.is_packed and encoding.granularity == "channel" and layer.node.code == Op.FULLY_CONNECTED:
            reason = f"TFLite Micro takes one scale for int{encoding.bits} rows"
            return Choice(replace(encoding, granularity="tensor"), reason)
        return cmsis.objection(layer.node, encoding)

    def missing_kernel(self, layer: Layer, width: int) -> str:
        code = layer.node.code
        if code in (Op.LSTM, Op.UNIDIRECTIONAL_SEQUENCE_LSTM) and not is_plain_lstm(layer.node):
            return "TFLite Micro runs only the plain LSTM"
        if (reason := super().missing_kernel(layer, width)) or not self.runs_on_cpu(layer.node, width):
            return reason
        if width not in (facts_for(code).micro or ()):
            return f"TFLite Micro has no int{width} kernel"
        is_mixed = width == 16 and code == Op.BATCH_MATMUL and layer.uses
        return "TFLite Micro has no int16 kernel with int8 weights" if is_mixed else cmsis.fault(layer.node, width)

    def is_slow(self, layer: Layer, encoding: Encoding) -> bool:
        return not encoding.is_full_integer

    def off_fast_path(self, model: Model) -> list[Operator]:
        return float_operators(model)

    def arena_bytes(self, model: Model) -> int:
        return arena.arena_bytes(model)

    def review(self, model: Model, name: str, declared: Container[str]) -> tuple[list[str], list[str]]:
        operators = list(model.operators())
        notes = self.review_cpu(operators, name, declared)
        size = f"TFLite Micro arena: about {self.arena_bytes(model):,} bytes with the reference kernels"
        is_open = any(o.code == Op.CUSTOM and o.kind != arena.DETECTION for o in operators)
        return [], [firmware.resolver_note(operators), size + ", and what its custom ones ask for" * is_open, *notes]

    def review_cpu(self, operators: Collection[Operator], name: str, declared: Container[str]) -> list[str]:
        """Return notes on the operators that TFLite Micro runs itself. Raises ModelError if it cannot."""
        if obstacles := places((o, "" if o.kind in declared else _obstacle(o)) for o in operators):
            raise ModelError(
                f"TFLite Micro cannot run {name}: {'; '.join(obstacles)}. Replace these in the source model, "
                f"or leave out --target {self.name}"
            )
        stopping = places((o, "with this many axes" * cmsis.stops_on(o)) for o in operators)
        notes = [f"CMSIS-NN stops on {place}, so build with the reference kernel there." for place in stopping]
        if self.runtime_version:
            notes.append("--runtime-version has no effect here, since TFLite Micro has no numbered releases.")
        return notes


def float_operators(model: Model) -> list[Operator]:
    """Return the operators that compute on float activations, which conversions do not count as."""
    return [
        operator
        for operator in model.operators()
        if operator.code not in (Op.QUANTIZE, Op.DEQUANTIZE, Op.SHAPE)
        and any(t and t.type == TensorType.FLOAT32 and t.data is None for t in (*operator.inputs, *operator.outputs))
    ]


def places(findings: Iterable[tuple[Operator, str]]) -> list[str]:
    """Describe each kind of operator that has a finding, with its first few layers."""
    labels: dict[str, list[str]] = defaultdict(list)
    for operator, finding in findings:
        if finding:
            labels[f"{operator.kind} {finding}"] += [f"'{tensor.label}'" for tensor in operator.outputs[:1]]
    return [
        f"{what} ({', '.join(some[:_NAMED])}{f' and {len(some) - _NAMED} more' * (len(some) > _NAMED)})"
        for what, some in labels.items()
    ]


def _obstacle(operator: Operator) -> str:
    facts = facts_for(operator.code)
    if operator.code == Op.CUSTOM:
        return "" if operator.kind in firmware.CUSTOM_METHODS else "is a custom operator that no recipe declares"
    if facts.micro is None:
        return "has no kernel"
    for position in facts.micro_stored:
        if (tensor := operator.input(position)) and tensor.data is None:
            return f"needs its input {position} to be a constant"
    if operator.code == Op.CONCATENATION and len(operator.inputs) > _MAX_JOINED:
        return f"takes at most {_MAX_JOINED} inputs"
    if operator.code == Op.UNIDIRECTIONAL_SEQUENCE_LSTM and not is_plain_lstm(operator):
        return "takes no peephole, projection, layer normalization or coupled gates"
    if operator.code in (Op.GATHER, Op.GATHER_ND) and (ids := operator.input(1)) and ids.type != TensorType.INT32:
        return "takes only int32 indices"
    if operator.code == Op.SVDF and operator.input(3) is None:
        return "needs a bias in float"
    if operator.code in (Op.ARG_MAX, Op.ARG_MIN) and any(t.type != TensorType.INT32 for t in operator.outputs):
        return "gives only int32"
    if operator.code == Op.STRIDED_SLICE and any(map(operator.option, ("ellipsis_mask", "new_axis_mask", "offset"))):
        return "takes no ellipsis, new axis or offset"
    if (
        operator.code == Op.SPACE_TO_BATCH_ND
        and (pads := operator.input(2))
        and (pads.data is None or pads.data[:].any())
    ):
        return "pads with whatever the arena holds, so it needs a PAD before it instead"
    return _type_obstacle(operator, facts.micro)


def _type_obstacle(operator: Operator, widths: tuple[int, ...]) -> str:
    tensors = [tensor for tensor in (*operator.inputs, *operator.outputs) if tensor is not None]
    if strange := next((t for t in tensors if t.type in _FOREIGN_TYPES), None):
        return f"does not take {strange.type_name}"
    if any(tensor.sparsity is not None or tensor.blocks for tensor in tensors):
        return "takes no sparse or blockwise weights"
    if operator.outputs and operator.outputs[0].type in (TensorType.INT32, TensorType.INT64):
        result = operator.outputs[0]
        if operator.code in _REAL_ONLY or (operator.code == Op.CAST and result.type == TensorType.INT64):
            return f"has no {result.type_name} kernel"
        if operator.option("fused_activation_function") and operator.code == Op.ADD:
            return f"ignores its activation on {result.type_name}"
    live = [tensor for tensor in tensors if tensor.data is None and not tensor.is_variable]
    if operator.code in (Op.QUANTIZE, Op.DEQUANTIZE):
        if any(t.type == TensorType.INT4 or (t.quantization and len(t.quantization.scale) > 1) for t in tensors):
            return "takes neither int4 nor a scale for each channel"
        types = [tensor.type for tensor in tensors]
        return "cannot make uint8 from float" if types == [TensorType.FLOAT32, TensorType.UINT8] else ""
    for tensor in live if facts_for(operator.code).integer else ():
        width = FLOAT if tensor.type == TensorType.FLOAT32 else BITS.get(tensor.type) if tensor.quantization else None
        if width and (width not in widths or tensor.type == TensorType.UINT8):
            return f"has no {tensor.type_name} kernel"
    return ""

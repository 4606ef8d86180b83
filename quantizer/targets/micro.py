"""Keeping a model within what TFLite Micro loads and gets right."""

from collections import defaultdict
from collections.abc import Collection, Container
from dataclasses import replace

from quantizer.core.encoding import FLOAT16, UNCHANGED, Choice, Encoding
from quantizer.core.errors import ModelError, OptionError
from quantizer.core.layers import Layer
from quantizer.targets.litert import LiteRT
from quantizer.targets.tflite import arena, firmware
from quantizer.targets.tflite.operators import FLOAT, facts_for
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import BITS, Model, Operator

_FOREIGN_TYPES = (TensorType.FLOAT16, TensorType.FLOAT64, TensorType.COMPLEX64, TensorType.STRING)
_REAL_ONLY = (Op.FLOOR_DIV, Op.FLOOR_MOD, Op.SUM, Op.MEAN)
_MAX_JOINED = 10
_NAMED = 3  # layers named for each obstacle
_LSTM_EXTRAS = (9, 10, 11, 16, 20, 21, 22, 23)
#: Its DEQUANTIZE takes only int8, and ignores every scale but the first.
_BESIDE_FLOAT = Encoding("weight-only", 8, "tensor")


class Micro(LiteRT):
    default_scheme = "int8"
    folds_constants = False
    is_timed_here = False
    may_meet_gpu = False
    has_xnnpack = False
    release = None  # it has no numbered releases

    def check(self, wanted: Collection[Encoding]) -> None:
        super().check(wanted)
        if any(encoding.scheme in ("hybrid", "float16") for encoding in wanted):
            raise OptionError("TFLite Micro runs neither hybrid nor float16 layers; use --scheme int8 or int16x8")

    def objection(self, layer: Layer, encoding: Encoding) -> Choice | None:
        if encoding == FLOAT16:
            return Choice(UNCHANGED, "TFLite Micro has no float16")
        if not encoding.is_full_integer and encoding not in (UNCHANGED, _BESIDE_FLOAT):
            return Choice(_BESIDE_FLOAT, "TFLite Micro takes only int8 with one scale beside float arithmetic")
        if found := super().objection(layer, encoding):
            return found
        if encoding.is_packed and encoding.granularity == "channel" and layer.node.code == Op.FULLY_CONNECTED:
            reason = f"TFLite Micro takes one scale for int{encoding.bits} rows"
            return Choice(replace(encoding, granularity="tensor"), reason)
        return None

    def missing_kernel(self, layer: Layer, width: int) -> str:
        code = layer.node.code
        if code in (Op.LSTM, Op.UNIDIRECTIONAL_SEQUENCE_LSTM) and not _is_plain_lstm(layer.node):
            return "TFLite Micro runs only the plain LSTM"
        if reason := super().missing_kernel(layer, width):
            return reason
        if width not in (facts_for(code).micro or ()):
            return f"TFLite Micro has no int{width} kernel"
        is_mixed = width == 16 and code == Op.BATCH_MATMUL and layer.uses
        return "TFLite Micro has no int16 kernel with int8 weights" if is_mixed else ""

    def review(self, model: Model, name: str, declared: Container[str]) -> tuple[list[str], list[str]]:
        _refuse_obstacles(model, name, declared)
        return [], firmware.notes(model)

    def arena_bytes(self, model: Model) -> int:
        return arena.arena_bytes(model)


def _is_plain_lstm(operator: Operator) -> bool:
    return operator.input(1) is not None and not any(map(operator.input, _LSTM_EXTRAS))


def _refuse_obstacles(model: Model, name: str, declared: Container[str]) -> None:
    places: dict[str, list[str]] = defaultdict(list)
    for operator in model.operators():
        if operator.kind not in declared and (obstacle := _obstacle(operator)):
            places[f"{operator.kind} {obstacle}"] += [f"'{tensor.label}'" for tensor in operator.outputs[:1]]
    if places:
        lines = [
            f"{what} ({', '.join(labels[:_NAMED])}{f' and {len(labels) - _NAMED} more' * (len(labels) > _NAMED)})"
            for what, labels in places.items()
        ]
        raise ModelError(
            f"TFLite Micro cannot run {name}: {'; '.join(lines)}. Replace these in the source model, "
            "or leave out --target micro"
        )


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
    if operator.code == Op.UNIDIRECTIONAL_SEQUENCE_LSTM and not _is_plain_lstm(operator):
        return "takes no peephole, projection, layer normalization or coupled gates"
    if operator.code in (Op.GATHER, Op.GATHER_ND) and (ids := operator.input(1)) and ids.type != TensorType.INT32:
        return "takes only int32 indices"
    if operator.code == Op.SVDF and operator.input(3) is None:
        return "needs a bias in float"
    if operator.code in (Op.ARG_MAX, Op.ARG_MIN) and any(t.type != TensorType.INT32 for t in operator.outputs):
        return "gives only int32"
    if operator.code == Op.STRIDED_SLICE and any(map(operator.option, ("ellipsis_mask", "new_axis_mask", "offset"))):
        return "takes no ellipsis, new axis or offset"
    if operator.code == Op.SPACE_TO_BATCH_ND and (pads := operator.input(2)) and (pads.data is None or pads.data.any()):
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

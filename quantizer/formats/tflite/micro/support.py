"""Keeping a model within what TFLite Micro loads and gets right."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace

import numpy as np

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.core.errors import ModelError
from quantizer.core.layers import Layer
from quantizer.core.target import Target
from quantizer.formats.tflite import targets
from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.layers import Node
from quantizer.formats.tflite.operators import FLOAT, facts_for
from quantizer.formats.tflite.passes.draft import Draft
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import BITS, Model, Operator, Tensor

#: The custom operators that come with TFLite Micro, and the resolver's method for each.
CUSTOM_METHODS = {
    "CIRCULAR_BUFFER": "CircularBuffer",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
    "TFLM_DECODE": "Decode",
    "ethos-u": "EthosU",
    **{
        f"Signal{name}": name
        for name in """Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction
            FilterBankSquareRoot Framer Irfft OverlapAdd PCAN Rfft Stacker Window""".split()  # noqa: SIM905
    },
}
_FOREIGN_TYPES = (TensorType.FLOAT16, TensorType.FLOAT64, TensorType.COMPLEX64, TensorType.STRING)
_REAL_ONLY = (Op.FLOOR_DIV, Op.FLOOR_MOD, Op.SUM, Op.MEAN)
_MAX_JOINED = 10
_NAMED = 3  # layers named for each obstacle
_LSTM_EXTRAS = (9, 10, 11, 16, 20, 21, 22, 23)


def choose_float(node: Node, wanted: Encoding, target: Target) -> Choice:
    """For a layer that computes in float. DEQUANTIZE there takes int8 alone, and ignores every scale but the first."""
    if not wanted.has_integer_weights:
        return Choice(UNCHANGED, "" if wanted == UNCHANGED else "TFLite Micro has no float16")
    encoding = Encoding("weight-only", 8, "tensor")
    reason = "" if wanted == encoding else "TFLite Micro takes only int8 with one scale beside float arithmetic"
    choice = targets.choose(node, encoding, replace(target, runtime_version=None))
    return Choice(choice.encoding, reason or choice.reason)


def store_constants(
    draft: Draft, nodes: Mapping[Layer, Node], constants: Mapping[Tensor, Constant], encodings: Mapping[Layer, Encoding]
) -> None:
    """Give float layers plain float32 in place of float16, sparse and hybrid constants."""
    stored: dict[Tensor, Tensor] = {}
    for layer, node in nodes.items():
        twin = draft.twin(node.operator)
        is_hybrid = layer.encoding.scheme == "hybrid" and not encodings.get(layer, UNCHANGED).is_full_integer
        hybrid = [use.tensor for use in node.uses if is_hybrid]
        for position, tensor in enumerate(node.operator.inputs):
            if tensor is None or tensor not in constants or twin.inputs[position] is not draft.twin(tensor):
                continue
            constant = constants[tensor]
            is_plain = not constant.steps and constant.root.sparsity is None
            is_kept = constant.root.data is None or constant.is_fake_quantized
            if (tensor in hybrid or (tensor.type == TensorType.FLOAT32 and not is_plain)) and not is_kept:
                if tensor not in stored:
                    values = Tensor.constant(constant.root.name, constant.values().astype(np.float32))
                    stored[tensor] = draft.succeed(draft.twin(tensor), values)
                twin.inputs[position] = stored[tensor]


def refuse_obstacles(model: Model, name: str, declared: Container[str]) -> None:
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
        return "" if operator.kind in CUSTOM_METHODS else "is a custom operator that no recipe declares"
    if facts.micro is None:
        return "has no kernel"
    for position in facts.micro_stored:
        if (tensor := operator.input(position)) and tensor.data is None:
            return f"needs its input {position} to be a constant"
    if operator.code == Op.CONCATENATION and len(operator.inputs) > _MAX_JOINED:
        return f"takes at most {_MAX_JOINED} inputs"
    if operator.code == Op.UNIDIRECTIONAL_SEQUENCE_LSTM and (
        not operator.input(1) or any(map(operator.input, _LSTM_EXTRAS))
    ):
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

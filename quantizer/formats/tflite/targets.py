"""Which weight encodings LiteRT gets right on each layer, and what they cost in the file."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from quantizer.core.encoding import FLOAT16, UNCHANGED, Choice, Encoding
from quantizer.core.layers import Layer, Weight
from quantizer.core.target import Target, Version
from quantizer.formats.tflite import versions
from quantizer.formats.tflite.layers import Node
from quantizer.formats.tflite.releases import first_release, spelled
from quantizer.formats.tflite.sites import Use
from tflite_schema.enums import Op, TensorType

# Typical bytes of tables, vectors and alignment.
_QUANTIZATION_BYTES = 32
_OPERATOR_BYTES = 104  # with its output tensor
_CONSTANT_BYTES = 72
_MAX_BROADCAST_RANK = 4
_OFF_XNNPACK = "runs outside XNNPACK, so it is slower"


def choose(node: Node, wanted: Encoding, target: Target) -> Choice:
    """Step down from `wanted` until the runtime is right. The first objection is the reason."""
    encoding, reason = wanted, ""
    while fallback := _objection(node, encoding) or _too_new(node, encoding, target.runtime_version):
        encoding, reason = fallback.encoding, reason or fallback.reason
    if encoding.bits == 4 and node.operator.code not in (Op.GATHER, Op.EMBEDDING_LOOKUP):
        is_delegated = encoding.scheme == "hybrid" and node.operator.code == Op.FULLY_CONNECTED
        reason = "; ".join(filter(None, [reason, "" if is_delegated else _OFF_XNNPACK]))
    return Choice(encoding, reason)


def gathers_rows(node: Node, encoding: Encoding, runtime: Version | None) -> bool:
    """Whether the layer gathers codes and dequantizes only those."""
    if node.operator.code != Op.GATHER or not node.uses[0].has_stored_layout:
        return False
    if encoding == FLOAT16:
        return runtime is None or runtime >= versions.FLOAT16_GATHER_SINCE
    return encoding.granularity == "tensor" or node.uses[0].is_direct


def halves_bias(node: Node) -> bool:
    """XNNPACK in LiteRT 2.19 misreads a convolution with float16 weights unless its bias is float16 too."""
    bias = node.operator.input(node.facts.bias) if node.facts and node.facts.needs_bias and node.facts.bias else None
    return bias is not None and bias.data is not None


@cache
def _fallbacks(encoding: Encoding) -> tuple[Encoding, Encoding, Encoding]:
    scheme, bits = encoding.scheme, encoding.bits
    return replace(encoding, scheme="weight-only"), Encoding(scheme, bits, "channel"), Encoding(scheme, bits, "tensor")


def _objection(node: Node, encoding: Encoding) -> Choice | None:
    if not encoding.has_integer_weights or node.facts is None:
        return None
    operator, facts, use = node.operator, node.facts, node.uses[0]
    weight_only, per_channel, per_tensor = _fallbacks(encoding)
    columns = use.tensor.size // use.tensor.shape[use.channel_axis]

    if encoding.granularity == "block":
        if encoding.scheme != "hybrid" or "block" not in facts.hybrid or encoding.bits != 4 or not use.site.is_folded:
            return Choice(per_channel, "blocks work only in int4 hybrid FULLY_CONNECTED and EMBEDDING_LOOKUP")
        if columns % encoding.block_size or use.tensor.shape[0] < 4 or len(use.tensor.shape) != 2:
            return Choice(per_channel, "blocks need 4 rows or more, and a size that divides them")
        if operator.option("fused_activation_function") not in FUSED_ACTIVATIONS:
            return Choice(per_channel, "its fused activation cannot follow blocks")
    if encoding.granularity == "channel" and any(len(each.tensor.shape) == 1 for each in node.uses):
        return Choice(per_tensor, "" if len(node.uses) > 1 else "a vector takes one scale")
    if operator.code == Op.GATHER:
        is_wide = len(operator.outputs[0].shape) > _MAX_BROADCAST_RANK
        if encoding.granularity == "channel" and (operator.option("batch_dims") or is_wide):
            return Choice(per_tensor, "this GATHER cannot look up a scale for each row")
        if encoding.bits == 4 and (use.channel_axis or columns % 2 or operator.option("batch_dims")):
            return Choice(replace(encoding, bits=8), "int4 tables need whole rows of an even length")
        return Choice(weight_only) if encoding.scheme == "hybrid" else None
    if encoding.scheme != "hybrid":
        return None

    if not facts.hybrid:
        return Choice(weight_only, "no hybrid kernel")
    if not all(each.has_stored_layout and (each.is_direct or encoding.granularity == "tensor") for each in node.uses):
        return Choice(weight_only, "shares a weight that is stored along another axis")
    if len(node.uses) < sum(operator.input(position) is not None for position in facts.inputs):
        return Choice(weight_only, "some of its matrices are not constant")
    if encoding.granularity == "tensor" and versions.is_grouped(operator):
        return Choice(weight_only, "hybrid grouped convolution needs a scale for each channel")
    if operator.option("diagonal_recurrent_tensors"):
        return Choice(weight_only, "diagonal recurrent weights are safe only in float")
    if operator.code == Op.BIDIRECTIONAL_SEQUENCE_RNN and operator.option("time_major"):
        return Choice(weight_only, "the hybrid kernel is wrong for time-major sequences")
    if encoding.granularity == "channel" and "channel" not in facts.hybrid:
        return Choice(per_tensor, "")
    if encoding.bits == 4 and not facts.hybrid_int4:
        return Choice(replace(encoding, bits=8), "no int4 hybrid kernel")
    if encoding.bits == 4 and encoding.granularity == "tensor":
        return Choice(replace(encoding, bits=8), "int4 hybrid kernels need a scale for each channel")
    if encoding.bits == 4 and columns % 2 and operator.code != Op.CONV_2D:
        return Choice(replace(encoding, bits=8), "int4 needs rows of an even length")
    return None


#: The operator that stands in for each fused activation, which the built-in blockwise kernel would drop.
FUSED_ACTIVATIONS = {0: None, 1: Op.RELU, 2: Op.RELU_N1_TO_1, 3: Op.RELU6}


def needed_release(node: Node, encoding: Encoding, runtime: Version | None) -> Version:
    if encoding == UNCHANGED:
        return ()
    if encoding.scheme == "hybrid":
        return versions.hybrid_release(node.operator, encoding)
    by_rows = gathers_rows(node, encoding, runtime)
    if encoding == FLOAT16:
        return versions.FLOAT16_GATHER_SINCE if by_rows else first_release(Op.DEQUANTIZE, 3)
    per_channel = encoding.granularity == "channel" and not by_rows
    return first_release(Op.DEQUANTIZE, 6 if encoding.bits == 4 else 5 if per_channel else 2)


def _too_new(node: Node, encoding: Encoding, runtime: Version | None) -> Choice | None:
    if runtime is None or (needed := needed_release(node, encoding, runtime)) <= runtime:
        return None
    if encoding.granularity == "block":
        older, what = replace(encoding, granularity="channel", block_size=0), "int4 in blocks"
    elif encoding.bits == 4:
        older, what = replace(encoding, bits=8), "int4"
    elif encoding == FLOAT16:
        older, what = UNCHANGED, "float16"
    else:
        older, what = replace(encoding, granularity="tensor"), f"per-channel {encoding.scheme}"
        if needed_release(node, older, runtime) > runtime:
            older = replace(encoding, scheme="weight-only") if encoding.scheme == "hybrid" else UNCHANGED
            what = encoding.scheme
    return Choice(older, f"{what} needs runtime {spelled(needed)}")


class Costs:
    """Estimates the bytes of a layer's weights, with the tables and operators around them."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        # Weights with as many channels share one vector of zero points. The largest of them pays for it.
        weights = (weight for layer in layers if not layer.fixed for weight in layer.weights)
        self._payers: dict[int, Weight] = {w.channels: w for w in sorted(weights, key=lambda weight: weight.size)}

    def __call__(self, node: Node, encoding: Encoding) -> int:
        if encoding == UNCHANGED:
            return round(sum(self._as_found(use) for use in node.uses) + self._dequantized_bias(node))
        total = sum(self._stored(use, encoding) / len(use.site.uses) for use in node.uses)
        if gathers_rows(node, encoding, None):
            total += _OPERATOR_BYTES * (4 if encoding.has_integer_weights and encoding.granularity == "channel" else 1)
        elif encoding.scheme != "hybrid":
            total += _OPERATOR_BYTES * len(node.uses)
        if encoding == FLOAT16:
            halving = _OPERATOR_BYTES - 2 * node.uses[0].site.weight.channels if halves_bias(node) else 0
            return round(total + halving + self._dequantized_bias(node))
        if node.facts and node.facts.bias is not None:
            bias, channels = node.operator.input(node.facts.bias), node.uses[0].site.weight.channels
            if bias is None and node.facts.needs_bias and encoding.scheme == "hybrid":
                total += 4 * channels + _CONSTANT_BYTES
            elif self._dequantized_bias(node):
                total += 2 * channels
        return round(total)

    def _stored(self, use: Use, encoding: Encoding) -> int:
        weight = use.site.weight
        restored = 0 if use.site.is_folded else _OPERATOR_BYTES
        if encoding == FLOAT16:
            return 2 * weight.size + restored
        if encoding.granularity == "block":
            scales = 2 * weight.size // encoding.block_size + _CONSTANT_BYTES
        elif encoding.granularity == "channel" or (encoding.scheme == "hybrid" and weight.channel_axis == 3):
            pays = self._payers.get(weight.channels) is weight and use.operator.code != Op.GATHER
            scales = weight.channels * (12 if pays else 4)
        else:
            scales = 4
        return -(-weight.size * encoding.bits // 8) + scales + _QUANTIZATION_BYTES + restored

    def _as_found(self, use: Use) -> float:
        steps = use.constant.steps if use.site.is_folded else ()
        around = sum(_OPERATOR_BYTES + len(step.outputs[0].name) for step in steps)
        return (use.site.weight.stored_bytes + around) / len(use.site.uses)

    def _dequantized_bias(self, node: Node) -> int:
        bias = None if node.facts is None or node.facts.bias is None else node.operator.input(node.facts.bias)
        widen = bias.producer if bias else None
        source = widen.input(0) if widen and widen.code == Op.DEQUANTIZE else None
        return _OPERATOR_BYTES + len(bias.name) if bias and source and source.type == TensorType.FLOAT16 else 0

"""Which weight encodings LiteRT gets right on a layer that computes in float or is hybrid."""

from dataclasses import replace
from functools import cache

from quantizer.core.encoding import FLOAT16, UNCHANGED, Choice, Encoding
from quantizer.core.layers import Layer
from quantizer.core.target import Version
from quantizer.targets.tflite import versions
from quantizer.targets.tflite.numbering import spelled
from quantizer.targets.tflite.operators import weight_facts
from quantizer.targets.tflite.releases import first_release
from tflite_schema.enums import Op

_MAX_BROADCAST_RANK = 4


def gathers_rows(layer: Layer, encoding: Encoding, runtime: Version | None) -> bool:
    """Tell whether the layer gathers codes and dequantizes only those."""
    if layer.node.code != Op.GATHER or not layer.uses[0].has_stored_layout:
        return False
    if encoding == FLOAT16:
        return runtime is None or runtime >= versions.FLOAT16_GATHER_SINCE
    return encoding.granularity == "tensor" or layer.uses[0].is_direct


def halves_bias(layer: Layer) -> bool:
    """Tell whether the bias must be float16 beside float16 weights, or ai-edge-litert 1.2's XNNPACK misreads it."""
    facts = weight_facts(layer.node.code)
    bias = layer.node.input(facts.bias) if facts and facts.needs_bias and facts.bias else None
    return bias is not None and bias.data is not None


@cache
def _fallbacks(encoding: Encoding) -> tuple[Encoding, Encoding, Encoding]:
    scheme, bits = encoding.scheme, encoding.bits
    return replace(encoding, scheme="weight-only"), Encoding(scheme, bits, "channel"), Encoding(scheme, bits, "tensor")


def whole_bytes(encoding: Encoding) -> str:
    """Return the rows that packed codes fill without splitting a byte."""
    count = encoding.codec.per_byte
    return "rows of an even length" if count == 2 else f"rows whose length divides by {count}"


def objection(layer: Layer, encoding: Encoding) -> Choice | None:
    operator, facts = layer.node, weight_facts(layer.node.code, layer.declared)
    if not encoding.has_integer_weights or facts is None:
        return None
    weight_only, per_channel, per_tensor = _fallbacks(encoding)
    use, codes = layer.uses[0], f"int{encoding.bits}"
    columns, splits_bytes = use.columns, use.columns % encoding.codec.per_byte

    if encoding.granularity == "block":
        if (
            encoding.scheme != "hybrid"
            or "block" not in facts.hybrid
            or not encoding.is_packed
            or not use.weight.is_folded
        ):
            return Choice(per_channel, "blocks work only in int4 hybrid FULLY_CONNECTED and EMBEDDING_LOOKUP")
        if columns % encoding.block_size or use.shape[0] < 4 or len(use.shape) != 2:
            return Choice(per_channel, "blocks need 4 rows or more, and a size that divides them")
        if encoding.bits not in facts.block_bits:
            return Choice(encoding.wider, f"this operator misreads {codes} in blocks")
        if operator.option("fused_activation_function") not in FUSED_ACTIVATIONS:
            return Choice(per_channel, "its fused activation cannot follow blocks")
    if encoding.granularity == "channel" and any(len(each.shape) == 1 for each in layer.uses):
        return Choice(per_tensor, "" if len(layer.uses) > 1 else "a vector takes one scale")
    if operator.code == Op.GATHER:
        is_wide = len(operator.outputs[0].shape) > _MAX_BROADCAST_RANK
        if encoding.granularity == "channel" and (operator.option("batch_dims") or is_wide):
            return Choice(per_tensor, "this GATHER cannot look up a scale for each row")
        if encoding.is_packed and (use.channel_axis or splits_bytes or operator.option("batch_dims")):
            return Choice(encoding.wider, f"{codes} tables need whole {whole_bytes(encoding)}")
        if encoding.bits not in versions.GATHER:
            return Choice(encoding.wider, f"no {codes} GATHER kernel")
        return Choice(weight_only) if encoding.scheme == "hybrid" else None
    if encoding.scheme != "hybrid":
        return None

    if not facts.hybrid:
        return Choice(weight_only, "no hybrid kernel")
    if not all(each.has_stored_layout and (each.is_direct or encoding.granularity == "tensor") for each in layer.uses):
        return Choice(weight_only, "shares a weight that is stored along another axis")
    if len(layer.uses) < sum(operator.input(position) is not None for position in facts.inputs):
        return Choice(weight_only, "some of its matrices are not constant")
    if encoding.granularity == "tensor" and versions.is_grouped(operator):
        return Choice(weight_only, "hybrid grouped convolution needs a scale for each channel")
    if operator.option("diagonal_recurrent_tensors"):
        return Choice(weight_only, "diagonal recurrent weights are safe only in float")
    if operator.code == Op.BIDIRECTIONAL_SEQUENCE_RNN and operator.option("time_major"):
        return Choice(weight_only, "the hybrid kernel is wrong for time-major sequences")
    if encoding.granularity == "channel" and "channel" not in facts.hybrid:
        return Choice(per_tensor, "")
    if encoding.bits not in facts.hybrid_bits:
        return Choice(encoding.wider, f"no {codes} hybrid kernel")
    if encoding.is_packed and encoding.granularity == "tensor":
        return Choice(replace(encoding, bits=8), f"{codes} hybrid kernels need a scale for each channel")
    if splits_bytes and operator.code != Op.CONV_2D:
        return Choice(encoding.wider, f"{codes} needs {whole_bytes(encoding)}")
    return None


#: The operator that stands in for each fused activation, which the built-in blockwise kernel would drop.
FUSED_ACTIVATIONS = {0: None, 1: Op.RELU, 2: Op.RELU_N1_TO_1, 3: Op.RELU6}


def needed_release(layer: Layer, encoding: Encoding, runtime: Version | None) -> Version:
    if encoding == UNCHANGED:
        return ()
    if encoding.scheme == "hybrid":
        return versions.hybrid_release(layer.node, encoding)
    by_rows = gathers_rows(layer, encoding, runtime)
    if encoding == FLOAT16:
        return versions.FLOAT16_GATHER_SINCE if by_rows else first_release(Op.DEQUANTIZE, 3)
    per_channel = encoding.granularity == "channel" and not by_rows
    return first_release(Op.DEQUANTIZE, versions.PACKED_DEQUANTIZE.get(encoding.bits, 5 if per_channel else 2))


def too_new(layer: Layer, encoding: Encoding, runtime: Version | None) -> Choice | None:
    if runtime is None or (needed := needed_release(layer, encoding, runtime)) <= runtime:
        return None
    if encoding.granularity == "block" and encoding.bits == 4:
        older, what = replace(encoding, granularity="channel", block_size=0), "int4 in blocks"
    elif encoding.is_packed:
        older, what = encoding.wider, f"int{encoding.bits}"
    elif encoding == FLOAT16:
        older, what = UNCHANGED, "float16"
    else:
        older, what = replace(encoding, granularity="tensor"), f"per-channel {encoding.scheme}"
        if needed_release(layer, older, runtime) > runtime:
            older = replace(encoding, scheme="weight-only") if encoding.scheme == "hybrid" else UNCHANGED
            what = encoding.scheme
    return Choice(older, f"{what} needs runtime {spelled(needed)}")

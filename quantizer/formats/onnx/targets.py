"""Which encodings ONNX Runtime gets right and runs well on each layer, and what they cost in the file."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from quantizer.core.encoding import FLOAT16, UNCHANGED, Choice, Encoding
from quantizer.core.errors import OptionError
from quantizer.core.target import Target
from quantizer.formats.onnx.file.protos import Type
from quantizer.formats.onnx.graph import Value
from quantizer.formats.onnx.layers import Place
from quantizer.formats.onnx.operators import BIAS, CONVOLUTIONS, PRODUCTS
from quantizer.formats.onnx.passes.storage import KERNEL_BLOCKS, padded_columns
from quantizer.formats.onnx.sites import Use

INTEGER_OPSET = 10
PER_CHANNEL_OPSET = 13
_LONGEST_SUM = 2**31 // (255 * 127)
_NODE_BYTES = 45  # typical, with its names
_TENSOR_BYTES = 20


@dataclass(frozen=True, slots=True)
class Facts:
    """Questions about the whole model, which are slow to answer and seldom asked."""

    reaches_opset: Callable[[int], bool]
    rank: Callable[[Value], int | None]


def check(wanted: Collection[Encoding], target: Target) -> None:
    refused = {
        "--scheme int16x8": any(encoding.scheme == "int16x8" for encoding in wanted),
        "--target micro": target.runtime == "micro",
        "--runtime-version": target.runtime_version is not None,
        f"--input-type {target.input_type}": target.input_type != "float32",
        f"--output-type {target.output_type}": target.output_type != "float32",
    }
    for option, is_given in refused.items():
        if is_given:
            raise OptionError(f"{option} is for .tflite models, and has no meaning for ONNX; leave it out")
    if any(encoding.granularity == "block" and encoding.block_size not in KERNEL_BLOCKS for encoding in wanted):
        raise OptionError(f"--block-size must be one of {', '.join(map(str, KERNEL_BLOCKS))} for an ONNX model")


def choose(place: Place, wanted: Encoding, facts: Facts) -> Choice:
    """Step down from `wanted` until the runtime is right. The first objection is the reason."""
    encoding, reason = wanted, ""
    while fallback := _objection(place, encoding, facts):
        encoding, reason = fallback.encoding, reason or fallback.reason
    return Choice(encoding, reason)


def needed_opset(encoding: Encoding) -> int:
    if encoding.scheme == "int8":
        return PER_CHANNEL_OPSET if encoding.granularity == "channel" else INTEGER_OPSET
    return INTEGER_OPSET if encoding.scheme == "hybrid" and not _is_in_rows(encoding) else 0


def takes_blocks(use: Use, encoding: Encoding) -> bool:
    """Whether the layer becomes a MatMulNBits."""
    return use.is_dense and _is_in_rows(encoding) and (encoding.bits == 4 or encoding.scheme == "hybrid")


def _is_in_rows(encoding: Encoding) -> bool:
    return encoding.has_integer_weights and (encoding.bits == 4 or encoding.granularity == "block")


def _objection(place: Place, encoding: Encoding, facts: Facts) -> Choice | None:
    if encoding == FLOAT16 and all(use.constant.source.type in (Type.FLOAT16, Type.BFLOAT16) for use in place.uses):
        return Choice(UNCHANGED, "already 16 bits")
    if not encoding.has_integer_weights:
        return None
    per_channel = replace(encoding, granularity="channel", block_size=0)
    weights = [use.site.weight for use in place.uses]
    if encoding.granularity == "block" and any(w.size // w.channels % encoding.block_size for w in weights):
        return Choice(per_channel, "the block size does not divide its rows")
    if encoding.scheme == "weight-only":
        return None
    if encoding.scheme == "int8" and _is_in_rows(encoding):
        return Choice(replace(per_channel, bits=8), "full-integer kernels take 8 bits, without blocks")
    reason = _why_float(place, encoding, facts)
    if reason is None and not facts.reaches_opset(opset := needed_opset(encoding)):
        reason = f"the model cannot be upgraded to opset {opset}"
    return None if reason is None else Choice(replace(encoding, scheme="weight-only"), reason)


def _why_float(place: Place, encoding: Encoding, facts: Facts) -> str | None:
    """Why the layer has to compute in float, if so."""
    node, use = place.node, place.uses[0]
    if node.operator == "Gather":
        return ""
    if node.operator in CONVOLUTIONS and encoding.scheme == "hybrid":
        return "hybrid convolution is slower than float"
    if node.operator not in (*PRODUCTS, "Conv") or len(place.uses) > 1 or len(node.reads) < 2:
        return "no integer kernel"
    if not use.shares_channels and encoding.granularity != "tensor":
        return "shares a weight that is scaled along another axis"
    if use.constant.size // use.constant.shape[use.channel_axis] > _LONGEST_SUM:
        return "its sums could overflow 32 bits"
    if encoding.scheme == "int8":
        return _why_not_qdq(place)
    if _is_in_rows(encoding):
        return None if takes_blocks(use, encoding) else "MatMulNBits takes only a matrix on the right"
    if node.operator == "MatMul" and use.position == 0 and (facts.rank(node.reads[1]) or 0) < 2:
        return "multiplies what may be a vector"
    return None


def _why_not_qdq(place: Place) -> str | None:
    node, use = place.node, place.uses[0]
    if node.graph.owner:
        return "full-integer layers are not made inside If, Loop and Scan"
    if use.constant.type != Type.FLOAT:
        return "does not compute in float32"
    is_dense = use.position == 1 and len(use.order) == 2 and node.attribute("alpha", 1.0) == 1
    if (node.operator in PRODUCTS and not is_dense) or (node.input(BIAS) and place.bias is None):
        return "no full-integer kernel for this form of the operator"
    return None


def cost(place: Place, encoding: Encoding) -> int:
    if encoding == UNCHANGED:
        return round(sum(use.site.weight.stored_bytes / len(use.site.uses) for use in place.uses))
    stored = sum(_stored_bytes(use, encoding) / len(use.site.uses) for use in place.uses)
    return round(stored + _NODE_BYTES * _added_nodes(place, encoding))


def _stored_bytes(use: Use, encoding: Encoding) -> int:
    weight = use.site.weight
    if encoding == FLOAT16:
        return 2 * weight.size
    columns = weight.size // weight.channels
    if encoding.granularity == "block":
        scales = 2 * weight.size // encoding.block_size
    else:
        scales = 4 * weight.channels if encoding.granularity == "channel" else 4
        columns = padded_columns(columns, takes_blocks(use, encoding)) if encoding.bits == 4 else columns
    bias_scales = scales if encoding.scheme == "int8" and use.node.input(BIAS) else 0
    return weight.channels * columns * encoding.bits // 8 + scales + bias_scales + _TENSOR_BYTES


def _added_nodes(place: Place, encoding: Encoding) -> int:
    if not place.uses:
        return 3
    if encoding == FLOAT16:
        return len(place.uses)
    if takes_blocks(place.uses[0], encoding):
        return 4
    return {"hybrid": 11, "int8": 6}.get(encoding.scheme, 5 if _is_in_rows(encoding) else 2) * len(place.uses)

"""Which encodings ONNX Runtime gets right and runs well on each layer, and what they cost in the file."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar

from quantizer.core.encoding import FLOAT16, UNCHANGED, Choice, Encoding
from quantizer.core.errors import OptionError
from quantizer.core.layers import Layer, Use
from quantizer.core.target import Target, Version
from quantizer.numerics.codecs import Codec
from quantizer.targets.rates import ONNX_RUNTIME

CONVOLUTIONS = ("Conv", "ConvTranspose")
PRODUCTS = ("MatMul", "Gemm")
#: The block sizes that MatMulNBits has kernels for.
KERNEL_BLOCKS = (16, 32, 64, 128, 256)
#: The default WebGPU backend of onnxruntime-web is silently wrong on longer ones, so they are written as several.
LONGEST_KERNEL_BLOCK = 32
#: By bits, the oldest release on which MatMulNBits was seen to be right.
BLOCKS_SINCE: dict[int, Version] = {4: (1, 17), 8: (1, 23), 2: (1, 24)}
#: The first release and opset in which Max takes bytes, as `Rows.hybrid_codes` needs.
BYTE_MAX_SINCE, BYTE_MAX_OPSET = (1, 24), 12
#: The newest opset and IR version that each release was seen to load.
_LOADED = {
    (1, 15): (19, 9), (1, 17): (20, 9), (1, 18): (21, 10), (1, 21): (22, 10), (1, 23): (23, 11), (1, 24): (25, 13),
    (1, 25): (26, 13), (1, 32): (28, 14),
}  # fmt: skip
INTEGER_OPSET = 10
PER_CHANNEL_OPSET = 13
#: ONNX Runtime 1.32 loads the next one too, but has no QuantizeLinear kernel for it.
NEWEST_OPSET = 27
_LONGEST_SUM = 2**31 // (255 * 127)
_NODE_BYTES = 45  # typical, with its names
_TENSOR_BYTES = 20


@dataclass(frozen=True)
class OnnxRuntime(Target):
    #: From 1.27 a computed constant that is larger than this is not folded, but computed again on every run.
    max_folded_bytes: int = 1 << 30

    format = "onnx"
    rates = ONNX_RUNTIME
    fast_path = "ONNX Runtime's fast kernels"
    is_timed_here: ClassVar[bool] = True
    fewest_nodes_unshaped: ClassVar[float] = math.inf  # of a graph that loads sooner with its added shapes hidden
    gathers_words: ClassVar[bool] = False  # whether a table that is not made of 32-bit words has to be decoded whole

    def check(self, wanted: Collection[Encoding]) -> None:
        refused = {
            "--scheme int16x8": any(encoding.scheme == "int16x8" for encoding in wanted),
            f"--input-type {self.input_type}": self.input_type != "float32",
            f"--output-type {self.output_type}": self.output_type != "float32",
        }
        for option, is_given in refused.items():
            if is_given:
                raise OptionError(f"{option} is for .tflite models, and has no meaning for ONNX; leave it out")
        if self.runtime_version and (self.runtime_version[0] != 1 or len(self.runtime_version) > 2):
            raise OptionError("for an ONNX model, --runtime-version is a release of ONNX Runtime, such as 1.22")
        if any(encoding.granularity == "block" and encoding.block_size not in KERNEL_BLOCKS for encoding in wanted):
            raise OptionError(f"--block-size must be one of {', '.join(map(str, KERNEL_BLOCKS))} for an ONNX model")

    def objection(self, layer: Layer, encoding: Encoding) -> Choice | None:
        if not encoding.has_integer_weights:
            return None
        if encoding.scheme == "int16x8":
            # A budget asks for it as the next step up from int8. The runtime would emulate it, more slowly than float.
            return Choice(replace(encoding, scheme="hybrid"), "no kernels for 16-bit activations")
        per_channel = replace(encoding, granularity="channel", block_size=0)
        if encoding.granularity == "block" and any(weight.columns % encoding.block_size for weight in layer.weights):
            return Choice(per_channel, "the block size does not divide its rows")
        if encoding.scheme == "int8" and is_in_rows(encoding):
            return Choice(replace(per_channel, bits=8), "full-integer kernels take 8 bits, without blocks")
        if self.is_slow(layer, encoding) and self.is_before(since := BLOCKS_SINCE[encoding.bits]):
            lack = f"MatMulNBits takes {encoding.bits} bits only from ONNX Runtime {dotted(since)}"
            return Choice(encoding.wider if encoding.is_packed else per_channel, lack)
        reason = None if encoding.scheme == "weight-only" else _why_float(layer, encoding)
        return None if reason is None else Choice(replace(encoding, scheme="weight-only"), reason)

    def is_before(self, release: Version) -> bool:
        """Tell whether the user named an older release than this."""
        return self.runtime_version is not None and self.runtime_version < release

    def truncates_scales(self, layer: Layer, encoding: Encoding) -> bool:
        """Tell whether the kernel truncates scales, as MatMulNBits does on Arm for int4 codes and 8-bit activations."""
        return encoding.bits == 4 and encoding.scheme == "hybrid" and self.is_slow(layer, encoding)

    def decodes_each_run(self, use: Use, encoding: Encoding) -> bool:
        """Tell whether a weight-only weight stays as codes in memory, behind a DequantizeLinear."""
        return False

    def is_slow(self, layer: Layer, encoding: Encoding) -> bool:
        return any(takes_blocks(use, encoding) for use in layer.uses)

    def paired_axes(self, layer: Layer, use: Use, encoding: Encoding) -> tuple[int, ...] | None:
        """Return the weight's axes along which its kernel adds products in pairs, which are none if it pairs nothing.

        None if it has no kernel for signed codes that these could describe.

        Found by giving the AVX2 kernels every pair of weights in turn, as the tests do.
        """
        if not is_multiplied(encoding) or use.position == 0:
            return None
        if use.operator == "LSTM":
            return None if any(each.shape[2] % 2 for each in layer.uses) else (use.order[0], use.order[2])
        if use.operator == "Conv":
            if layer.is_depthwise and use.shape[0] == layer.node.attribute("group", 1):
                return ()
            axes = (*range(2, len(use.shape)), 1)
        elif len(use.shape) > 2 and use.shape[-2] % 2:  # each matrix of a stack would start its pairs afresh
            return None
        else:
            axes = tuple(axis for axis in range(len(use.shape)) if axis != use.channel_axis)
        return tuple(use.order[axis] for axis in axes) if use.is_direct else None

    def size(self, layer: Layer, encoding: Encoding) -> int:
        if encoding == UNCHANGED:
            return round(sum(use.weight.stored_bytes / len(use.weight.uses) for use in layer.uses))
        stored = sum(_stored_bytes(layer, use, encoding) / len(use.weight.uses) for use in layer.uses)
        return round(stored + _NODE_BYTES * _added_nodes(layer, encoding))


def oldest_release(opset: int, ir_version: int) -> Version:
    """Return the oldest release that loads a file of these versions, as far as releases are known."""
    return next((x for x, newest in _LOADED.items() if opset <= newest[0] and ir_version <= newest[1]), max(_LOADED))


def dotted(release: Version) -> str:
    return ".".join(map(str, release))


def is_multiplied(encoding: Encoding) -> bool:
    """Tell whether a kernel multiplies the codes as they are stored, by 8-bit activations."""
    return encoding.scheme in ("hybrid", "int8") and not is_in_rows(encoding)


def is_dense(use: Use) -> bool:
    """Tell whether the weight is a matrix on the right of a product, scaled along its output channels."""
    return use.operator in PRODUCTS and use.position == 1 and len(use.shape) == 2 and use.is_direct


def padded_columns(columns: int, has_kernel: bool, codec: Codec) -> int:
    unit = KERNEL_BLOCKS[0] if has_kernel else codec.per_byte
    return -(-columns // unit) * unit


def needed_opset(encoding: Encoding) -> int:
    if encoding.scheme == "int8":
        return PER_CHANNEL_OPSET if encoding.granularity == "channel" else INTEGER_OPSET
    if encoding.scheme == "hybrid":
        return BYTE_MAX_OPSET if is_in_rows(encoding) else INTEGER_OPSET
    return 0


def takes_blocks(use: Use, encoding: Encoding) -> bool:
    """Tell whether the layer becomes a MatMulNBits."""
    return is_dense(use) and is_in_rows(encoding) and (encoding.is_packed or encoding.scheme == "hybrid")


def is_in_rows(encoding: Encoding) -> bool:
    """Tell whether the codes are stored in MatMulNBits' layout."""
    return encoding.has_integer_weights and (encoding.is_packed or encoding.granularity == "block")


def _why_float(layer: Layer, encoding: Encoding) -> str | None:
    """Return why the layer has to compute in float, if so."""
    use = layer.uses[0]
    if use.operator == "Gather" or "Embed" in use.operator:
        return ""
    if use.operator in CONVOLUTIONS and encoding.scheme == "hybrid":
        return "hybrid convolution is slower than float"
    if use.operator == "LSTM" and encoding.scheme == "hybrid" and not is_in_rows(encoding):
        is_plain = all(len(each.shape) == 3 and len(each.weight.uses) == 1 for each in layer.uses)
        has_kernel = is_plain and len(layer.weights) == 2 and not layer.node.attribute("layout", 0)
        return None if has_kernel else "no integer kernel for this form"
    if use.operator not in (*PRODUCTS, "Conv") or len(layer.uses) > 1:
        return "no integer kernel"
    if not use.is_direct and encoding.granularity != "tensor":
        return "shares a weight that is scaled along another axis"
    if use.columns > _LONGEST_SUM:
        return "its sums could overflow 32 bits"
    if is_in_rows(encoding) and not takes_blocks(use, encoding):
        return "MatMulNBits takes only a matrix on the right"
    return None


def _stored_bytes(layer: Layer, use: Use, encoding: Encoding) -> int:
    weight = use.weight
    if encoding == FLOAT16:
        return 2 * weight.size
    columns = weight.columns
    if encoding.granularity == "block":
        scales = 2 * weight.size // encoding.block_size
    else:
        scales = 4 * weight.channels if encoding.granularity == "channel" else 4
        scales //= 2 if encoding.scheme == "hybrid" and encoding.bits == 4 else 1  # float16 holds bfloat16 values
        columns = (
            padded_columns(columns, takes_blocks(use, encoding), encoding.codec) if encoding.is_packed else columns
        )
    if use.operator == "LSTM" and encoding.scheme == "hybrid":  # scales and zero points, for each direction
        scales = 5 * use.shape[0] * scales // 4
    bias_scales = scales if encoding.scheme == "int8" and layer.has_bias else 0
    return encoding.codec.size(weight.channels * columns) + scales + bias_scales + _TENSOR_BYTES


def _added_nodes(layer: Layer, encoding: Encoding) -> int:
    if not layer.uses:
        return 3
    if encoding == FLOAT16:
        return len(layer.uses)
    if layer.operator == "LSTM" and encoding.scheme == "hybrid":
        return 4
    if takes_blocks(layer.uses[0], encoding):
        return 4 + (encoding.scheme == "hybrid")
    return {"hybrid": 11, "int8": 6}.get(encoding.scheme, 5 if is_in_rows(encoding) else 2) * len(layer.uses)

"""Estimates of the bytes that a layer's weights take in a .tflite file, with the tables and operators around them."""

from quantizer.core.encoding import FLOAT16, UNCHANGED, Encoding
from quantizer.core.layers import Layer, Use
from quantizer.targets.tflite import gpu_faults
from quantizer.targets.tflite.operators import weight_facts
from quantizer.targets.tflite.weights import gathers_rows, halves_bias
from tflite_schema.enums import Op, TensorType

# Typical bytes of tables, vectors and alignment.
_QUANTIZATION_BYTES = 32
_OPERATOR_BYTES = 104  # with its output tensor
_CONSTANT_BYTES = 72


def size(layer: Layer, encoding: Encoding) -> int:
    facts = weight_facts(layer.node.code)
    position = facts.bias if facts else None
    if encoding.is_full_integer:
        return round(sum(_in_integers(layer, use, encoding, position is not None) for use in layer.uses))
    widened_bias = 0 if position is None else _widened_bias(layer, position)
    if encoding == UNCHANGED:
        return round(sum(_as_found(layer, use) for use in layer.uses) + widened_bias)
    total = sum(_stored(use, encoding) / len(use.weight.uses) for use in layer.uses)
    channels = layer.weights[0].channels
    if gathers_rows(layer, encoding, None):
        total += _OPERATOR_BYTES * (4 if encoding.has_integer_weights and encoding.granularity == "channel" else 1)
    elif encoding.scheme != "hybrid":
        total += _OPERATOR_BYTES * len(layer.uses)
    if encoding == FLOAT16:
        total += (_OPERATOR_BYTES - 2 * channels if halves_bias(layer) else 0) + widened_bias
    elif facts and facts.needs_bias and not layer.has_bias and encoding.scheme == "hybrid":
        total += 4 * channels + _CONSTANT_BYTES
    elif widened_bias:
        total += 2 * channels
    return round(total)


def gpu_guard(layer: Layer) -> int:
    """Return the bytes of the operator that subsamples or reshapes the layer's input, if the GPU needs one."""
    if layer.uses and gpu_faults.is_strided_pointwise(layer.node):
        return _OPERATOR_BYTES + 2 * (_CONSTANT_BYTES + 4 * layer.uses[0].shape[3])
    return _OPERATOR_BYTES + _CONSTANT_BYTES if gpu_faults.merges_rows(layer.node) else 0


def _in_integers(layer: Layer, use: Use, encoding: Encoding, takes_bias: bool) -> float:
    """Return a full-integer weight's bytes, with what the bias takes beyond a float one."""
    weight, is_wide = use.weight, encoding.scheme == "int16x8"
    bits = 16 if is_wide and layer.node.code in (Op.GATHER, Op.EMBEDDING_LOOKUP) else encoding.bits
    scales = _QUANTIZATION_BYTES + (4 * weight.channels if encoding.granularity == "channel" else 4)
    return (weight.size * bits / 8 + scales) / len(weight.uses) + takes_bias * (scales + 4 * weight.channels * is_wide)


def _stored(use: Use, encoding: Encoding) -> int:
    weight = use.weight
    codes = encoding.codec.size(weight.size) + (0 if weight.is_folded else _OPERATOR_BYTES)
    if encoding == FLOAT16:
        return codes
    if encoding.granularity == "block":
        scales = 2 * weight.size // encoding.block_size + _CONSTANT_BYTES
    elif encoding.granularity == "channel" or (encoding.scheme == "hybrid" and weight.channel_axis == 3):
        scales = weight.channels * (4 if weight.shares_zero_points or use.operator == Op.GATHER.name else 12)
    else:
        scales = 4
    return codes + scales + _QUANTIZATION_BYTES


def _as_found(layer: Layer, use: Use) -> float:
    """Return a weight's bytes as found, with the operators that lead to the layer if folding would remove them."""
    total, tensor = use.weight.stored_bytes, layer.node.inputs[use.position]
    while use.weight.is_folded and tensor.producer:
        total, tensor = total + _OPERATOR_BYTES + len(tensor.name), tensor.producer.inputs[0]
    return total / len(use.weight.uses)


def _widened_bias(layer: Layer, position: int) -> int:
    """Return the bytes of the DEQUANTIZE behind a float16 bias."""
    bias = layer.node.input(position)
    source = bias.producer.input(0) if bias and bias.producer and bias.producer.code == Op.DEQUANTIZE else None
    return _OPERATOR_BYTES + len(bias.name) if source and source.type == TensorType.FLOAT16 else 0

"""Operator versions, and the runtime that a model needs."""

import re

import numpy as np

from quantizer.core.encoding import Encoding
from quantizer.core.target import Version
from quantizer.targets.tflite.operators import facts_for, weight_facts
from quantizer.targets.tflite.releases import OLDEST, first_release, spelled
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Model, Operator, Tensor

METADATA_NAME = "min_runtime_version"
#: The converter gives these no operator version. Each is the oldest release on which the kernel was seen to be right.
HYBRID_SINCE: dict[int, Version] = {4: (2, 19)}  # by the weights' bits
BLOCKS_SINCE: Version = (2, 21)
FLOAT16_GATHER_SINCE: Version = (2, 20)
#: The version of DEQUANTIZE for codes of fewer than 8 bits, by bits.
PACKED_DEQUANTIZE = {4: 6}
#: By the bits of the activations and of the weights.
PER_CHANNEL_DENSE_SINCE: dict[tuple[int, int], Version] = {(8, 8): (2, 14), (8, 4): (2, 19), (16, 8): (2, 19)}


def is_grouped(operator: Operator) -> bool:
    source, weights = operator.input(0), operator.input(1)
    if operator.code != Op.CONV_2D or source is None or weights is None:
        return False
    return len(source.shape) == 4 and source.shape[3:] != weights.shape[3:]


def hybrid_version(operator: Operator, encoding: Encoding) -> int:
    """The operator's version with hybrid weights. Activations are asymmetric unless the granularity is `tensor`."""
    is_updated = encoding.granularity != "tensor"
    match operator.code:
        case Op.FULLY_CONNECTED if is_updated:
            return 12
        case Op.FULLY_CONNECTED:
            return 6 if len(operator.inputs) == 2 else 5 if operator.option("keep_num_dims") else 3
        case Op.CONV_2D:
            return 6 if is_grouped(operator) else 5 if is_updated else 2
        case Op.DEPTHWISE_CONV_2D:
            return 6
        case Op.TRANSPOSE_CONV:
            return 4 if operator.option("fused_activation_function") else 3 if operator.input(3) else 2
        case Op.BATCH_MATMUL:
            return 4 if is_updated else 1
        case Op.EMBEDDING_LOOKUP:
            return 4 if is_updated or encoding.is_packed else 1
        case Op.LSTM:
            return 4 if is_updated else 3
        case Op.SVDF:
            return 4 if is_updated else 2
        case Op.CUSTOM:
            return operator.version
    return 3 if is_updated else 2


def hybrid_release(operator: Operator, encoding: Encoding) -> Version:
    facts = weight_facts(operator.code)
    return max(
        first_release(operator.code, hybrid_version(operator, encoding)),
        facts.hybrid_since if facts else (),
        facts.channel_since if facts and encoding.granularity == "channel" else (),
        HYBRID_SINCE.get(encoding.bits, ()),
        BLOCKS_SINCE if encoding.granularity == "block" else (),
    )


def integer_version(operator: Operator, width: int, bits: int = 8) -> int:
    """The operator's version with activations of that width, and weights of that many bits if it has any."""
    facts = facts_for(operator.code).integer
    assert facts is not None
    version = facts.packed.get(bits) or facts.version(width)
    match operator.code:
        case Op.FULLY_CONNECTED:  # its present version is ignored, since that may be a hybrid one
            return max(version, 6 if len(operator.inputs) == 2 else 5 if operator.option("keep_num_dims") else 1)
        case Op.CONV_2D | Op.DEPTHWISE_CONV_2D | Op.BATCH_MATMUL | Op.SVDF:
            return max(version, 6 if is_grouped(operator) else 1)
        case Op.TRANSPOSE_CONV:
            return max(version, 4 if operator.option("fused_activation_function") else 3 if operator.input(3) else 1)
    return max(version, operator.version)


def integer_release(operator: Operator, encoding: Encoding) -> Version:
    facts, width = facts_for(operator.code).integer, width_of(encoding)
    assert facts is not None
    code = Op.MUL if operator.code == Op.SQUARE else operator.code
    is_per_channel_dense = code == Op.FULLY_CONNECTED and encoding.granularity == "channel"
    return max(
        first_release(code, integer_version(operator, width, encoding.bits)),
        facts.since(width),
        PER_CHANNEL_DENSE_SINCE[width, encoding.bits] if is_per_channel_dense else (),
    )


def width_of(encoding: Encoding) -> int:
    """The bits of a full-integer encoding's activations."""
    return 8 if encoding.scheme == "int8" else 16


def dequantize_version(source: Tensor) -> int:
    if source.type == TensorType.INT8:
        return 5 if source.quantization and len(source.quantization.scale) > 1 else 2
    versions: dict[int, int] = {TensorType.INT4: 6, TensorType.FLOAT16: 3, TensorType.INT16: 3}
    return versions.get(source.type, 1)


def needed_release(model: Model) -> Version:
    """The newer of what the model says that it needs and what its operators' versions do."""
    data = dict(model.metadata).get(METADATA_NAME)
    stated = re.match(rb"(\d{1,4})\.(\d{1,4})", b"" if data is None else data[:16].tobytes())
    kinds = {(operator.code, operator.version) for operator in model.operators()}
    return max(OLDEST, tuple(map(int, stated.groups())) if stated else (), *(first_release(*kind) for kind in kinds))


def state_release(model: Model, at_least: Version = ()) -> None:
    """Make the model's metadata name the runtime that it needs."""
    text = spelled((*max(needed_release(model), at_least), 0))
    entry = METADATA_NAME, np.frombuffer(text.encode().ljust(16, b"\0"), np.uint8)
    if METADATA_NAME in dict(model.metadata):
        model.metadata = [entry if old[0] == METADATA_NAME else old for old in model.metadata]
    else:
        model.metadata.append(entry)

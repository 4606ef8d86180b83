"""Operator versions, and the runtime that a model needs."""

import re
from dataclasses import dataclass

import numpy as np

from quantizer.core.encoding import Encoding, Scheme
from quantizer.core.target import Version
from quantizer.targets.tflite.faults import Fault, faults_of
from quantizer.targets.tflite.numbering import LITERT, NEWEST, OLDEST, tflite_release
from quantizer.targets.tflite.operators import facts_for, weight_facts
from quantizer.targets.tflite.releases import first_release
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Model, Operator, Tensor

METADATA_NAME = "min_runtime_version"
#: The converter gives these no operator version. Each is the oldest release on which the kernel was seen to be right.
_INT2_SINCE = LITERT["2.1.6"]  # earlier ones load it, but each fails on some shapes
HYBRID_SINCE: dict[int, Version] = {4: LITERT["1.1.0"], 2: _INT2_SINCE}  # by the weights' bits
BLOCKS_SINCE = LITERT["2.1.0"]  # 1.4 runs them, but 2.0 is silently wrong on some machines
FLOAT16_GATHER_SINCE = LITERT["1.3.0"]
WIDENING_SINCE = LITERT["2.1.3"]  # QUANTIZE from int8 to int16
_INT16_BY_WEIGHTS_SINCE = LITERT["2.1.4"]  # BATCH_MATMUL
_DEEP_SUB_SINCE: Version = (2, 8)  # in integers, on more than 4 axes
#: The version of DEQUANTIZE for codes of fewer than 8 bits, by bits.
PACKED_DEQUANTIZE = {4: 6, 2: 7}
#: The version of GATHER for a table of codes, by bits.
GATHER = {8: 2, 4: 7}
#: By the bits of the activations and of the weights.
PER_CHANNEL_DENSE_SINCE: dict[tuple[int, int], Version] = {
    (8, 8): (2, 10),
    (8, 4): LITERT["1.1.0"],
    (8, 2): _INT2_SINCE,
    (16, 8): LITERT["1.1.0"],
}
#: By the operator, and the types of its first input and its output.
_OTHER_KERNELS: dict[tuple[int, int, int], Version] = {
    (Op.QUANTIZE, TensorType.INT8, TensorType.INT16): WIDENING_SINCE,
    (Op.GATHER, TensorType.FLOAT16, TensorType.FLOAT16): FLOAT16_GATHER_SINCE,
}
_STATED_AHEAD = (2, 23)  # what the converter writes for operators that 2.22 already has
_PLAIN_TYPES = frozenset((TensorType.FLOAT32, TensorType.INT32))
_BITS: dict[int, int] = {TensorType.INT8: 8, TensorType.INT4: 4, TensorType.INT2: 2}
_SCHEMES: dict[int, Scheme] = {TensorType.INT8: "int8", TensorType.INT16: "int16x8"}


def is_grouped(operator: Operator) -> bool:
    source, weights = operator.input(0), operator.input(1)
    if operator.code != Op.CONV_2D or source is None or weights is None:
        return False
    return len(source.shape) == 4 and source.shape[3:] != weights.shape[3:]


def hybrid_version(operator: Operator, encoding: Encoding) -> int:
    """Return the operator's version with hybrid weights.

    Activations are asymmetric unless the granularity is `tensor`.
    """
    is_updated = encoding.granularity != "tensor"
    match operator.code:
        case Op.FULLY_CONNECTED if encoding.bits == 2:
            return 14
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
            return 5 if encoding.bits == 2 else 4 if is_updated or encoding.is_packed else 1
        case Op.LSTM:
            return 4 if is_updated else 3
        case Op.SVDF:
            return 4 if is_updated else 2
        case Op.CUSTOM:
            return operator.version
    return 3 if is_updated else 2


def hybrid_release(operator: Operator, encoding: Encoding) -> Version:
    return max(first_release(operator.code, hybrid_version(operator, encoding)), _hybrid_kernel(operator, encoding))


def _hybrid_kernel(operator: Operator, encoding: Encoding) -> Version:
    facts = weight_facts(operator.code)
    return max(
        facts.hybrid_since if facts else (),
        facts.channel_since if facts and encoding.granularity == "channel" else (),
        HYBRID_SINCE.get(encoding.bits, ()),
        BLOCKS_SINCE if encoding.granularity == "block" else (),
    )


def integer_version(operator: Operator, width: int, bits: int = 8) -> int:
    """Return the operator's version with activations of that width, and weights of that many bits if it has any."""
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


def integer_release(operator: Operator, encoding: Encoding, has_weights: bool) -> Version:
    code = Op.MUL if operator.code == Op.SQUARE else operator.code
    version = integer_version(operator, width_of(encoding), encoding.bits)
    return max(first_release(code, version), _integer_kernel(operator, encoding, has_weights))


def _integer_kernel(operator: Operator, encoding: Encoding, has_weights: bool) -> Version:
    facts, width = facts_for(operator.code).integer, width_of(encoding)
    assert facts is not None
    match operator.code:
        case Op.FULLY_CONNECTED if encoding.granularity == "channel":
            return PER_CHANNEL_DENSE_SINCE.get((width, encoding.bits), ())
        case Op.BATCH_MATMUL if width == 16 and has_weights:
            return _INT16_BY_WEIGHTS_SINCE
        case Op.SUB if any(len(tensor.shape) > 4 for tensor in operator.outputs):
            return _DEEP_SUB_SINCE
    return facts.since(width)


def width_of(encoding: Encoding) -> int:
    """Return the bits of a full-integer encoding's activations."""
    return 8 if encoding.scheme == "int8" else 16


def dequantize_version(source: Tensor) -> int:
    if source.type == TensorType.INT8:
        return 5 if source.quantization and len(source.quantization.scale) > 1 else 2
    if source.type in _BITS:
        return PACKED_DEQUANTIZE[_BITS[source.type]]
    return 3 if source.type in (TensorType.FLOAT16, TensorType.INT16) else 1


def stored_encoding(operator: Operator) -> tuple[Encoding | None, bool]:
    """Return the integer kernel that a finished operator runs on, if any, and whether it has constant weights."""
    facts = facts_for(operator.code)
    weights = next(filter(None, map(operator.input, facts.weights.inputs)), None) if facts.weights else None
    bits = _BITS.get(weights.type) if weights and (weights.data is not None or weights.blocks) else None
    source = operator.input(facts.weights.activation if facts.weights else 0)
    ends = [tensor for tensor in (source, *operator.outputs[:1]) if tensor]
    scheme = next((_SCHEMES[end.type] for end in ends if end.quantization and end.type in _SCHEMES), None)
    if scheme and not (facts.integer and facts.integer.version(width_of(Encoding(scheme)))):
        return None, False
    if weights is None or bits is None:
        return (Encoding(scheme, granularity="tensor") if scheme else None), False
    if scheme is None and not (facts.weights and facts.weights.hybrid and ends and ends[-1].type == TensorType.FLOAT32):
        return None, True
    scales = len(weights.quantization.scale) if weights.quantization else 1
    return Encoding(
        scheme or "hybrid", bits, "block" if weights.blocks else "channel" if scales > 1 else "tensor"
    ), True


def _kernel_release(operator: Operator, encoding: Encoding | None, has_weights: bool) -> Version:
    """Return what a finished model's operator needs beyond its version."""
    if encoding:
        return (
            _integer_kernel(operator, encoding, has_weights)
            if encoding.is_full_integer
            else _hybrid_kernel(operator, encoding)
        )
    if operator.code in (Op.QUANTIZE, Op.GATHER) and (source := operator.input(0)) and operator.outputs:
        kernel = operator.code, source.type, operator.outputs[0].type
        return _OTHER_KERNELS.get(kernel, ())
    return ()


@dataclass(frozen=True, slots=True)
class Needs:
    """The oldest release that runs a model, and the faults that later ones have in its kernels."""

    release: Version
    faults: tuple[Fault, ...]


def needs(model: Model) -> Needs:
    """Return what a model needs, from its operators' versions, their kernels, and what the model itself says."""
    operators = list(model.operators())
    kinds = {(operator.code, operator.version) for operator in operators}
    release, found = max(OLDEST, *(first_release(*kind) for kind in kinds), ()), set[Fault]()
    for operator in operators:
        if any(tensor and tensor.type not in _PLAIN_TYPES for tensor in operator.inputs):
            encoding, has_weights = stored_encoding(operator)
            release = max(release, _kernel_release(operator, encoding, has_weights))
            found.update(faults_of(operator, encoding, has_weights) if encoding else ())
    faults = sorted(found, key=lambda fault: fault.first)
    release = _clear_of(faults, release)
    # The file counts in TensorFlow Lite's releases, so it says something more only if it names a later one.
    if (stated := _stated_release(model)) > tflite_release(release):
        release = _clear_of(faults, stated)
    return Needs(release, tuple(fault for fault in faults if fault.first > release))


def _clear_of(faults: list[Fault], release: Version) -> Version:
    for fault in faults:
        release = fault.fixed if fault.covers(release) else release
    return release


def _stated_release(model: Model) -> Version:
    data = dict(model.metadata).get(METADATA_NAME)
    found = re.match(rb"(\d{1,4})\.(\d{1,4})", b"" if data is None else data[:16].tobytes())
    stated = tuple(map(int, found.groups())) if found else ()
    return NEWEST if stated == _STATED_AHEAD else stated


def state_release(model: Model) -> None:
    """Make the model's metadata name the runtime that it needs."""
    major, minor = tflite_release(needs(model).release)
    entry = METADATA_NAME, np.frombuffer(f"{major}.{minor}.0".encode().ljust(16, b"\0"), np.uint8)
    if METADATA_NAME in dict(model.metadata):
        model.metadata = [entry if old[0] == METADATA_NAME else old for old in model.metadata]
    else:
        model.metadata.append(entry)

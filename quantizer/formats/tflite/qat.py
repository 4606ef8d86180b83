"""Describes the fake quantization that QUANTIZE, DEQUANTIZE and FAKE_QUANT operators spell."""

from collections.abc import Hashable, Iterator, Mapping
from functools import partial

import numpy as np

from quantizer.core.graph import QatCodes, RangeRule
from quantizer.formats.tflite.constants import FAKE_QUANTIZERS, Constant, is_activation, stored_qparams
from quantizer.formats.tflite.layers import Layers
from quantizer.numerics import Array
from quantizer.numerics.codecs import CODECS
from quantizer.numerics.fake_quant import FakeQuant, round_half_away
from quantizer.targets.tflite.operators import facts_for
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import BITS, DTYPES, Operator, Quantization, Tensor
from tflite_schema.pages import release

_CLAMPS = (Op.RELU, Op.RELU6, Op.RELU_N1_TO_1, Op.RELU_0_TO_1, Op.MINIMUM, Op.MAXIMUM)
_CODES = (TensorType.INT8, TensorType.UINT8, TensorType.INT16, TensorType.INT4)


def range_rule(operator: Operator, constants: Mapping[Tensor, Constant]) -> RangeRule | None:
    if not operator.outputs:
        return None
    sources = [tensor.label for tensor in operator.inputs if tensor and is_activation(tensor, constants)]
    results = [tensor.label for tensor in operator.outputs if is_activation(tensor, constants)]
    facts, code = facts_for(operator.code).integer, operator.code
    if code == Op.DEQUANTIZE and results and (qparams := stored_qparams(operator.input(0))):
        return RangeRule("dequantizes", sources, results[:1], qparams)
    if code == Op.QUANTIZE and sources and (qparams := stored_qparams(operator.outputs[0])):
        return RangeRule("quantizes", sources[:1], results, qparams)
    if facts and facts.fixed:
        return RangeRule("fixes", sources, results, facts.fixed)
    if code in _CLAMPS and len(sources) == 1:
        # Against a constant, a result may lie outside its source's range, so only what follows can give it one.
        is_bound = code in (Op.MINIMUM, Op.MAXIMUM)
        return RangeRule("passes", sources, results, may_clip_first=True, keeps_range=not is_bound)
    if code == Op.MEAN or (facts and facts.rule in ("selects", "shares")):
        has_constant = any(x and x in constants and x.type == operator.outputs[0].type for x in operator.inputs)
        selects = facts is not None and facts.rule == "selects"
        return RangeRule("passes", sources, results, may_clip_first=selects, keeps_range=not has_constant)
    return None


def qat_codes(reader: Operator, layers: Layers) -> Iterator[QatCodes]:
    constants = layers.constants
    for read in (constants[tensor] for tensor in reader.inputs if tensor and tensor in constants):
        if operator := next((step for step in read.steps if step.code in FAKE_QUANTIZERS), None):
            given, result, codes = operator.input(0), operator.outputs[0], codes_tensor(operator)
            if given and given.type == TensorType.FLOAT32 and result not in layers.outputs and codes:
                parts = operator, constants[given], codes
                yield QatCodes(result, _key(*parts), partial(_data, *parts))


def fake_quant_of(operator: Operator) -> FakeQuant | None:
    """Return how a FAKE_QUANT rounds, or None unless 8 bits hold its codes."""
    low, high, bits = (operator.option(name) for name in ("min", "max", "num_bits"))
    if not 1 < bits <= 8 or not 1e-30 < high - low < 1e30:
        return None
    return FakeQuant.spanning(low, high, bits, operator.option("narrow_range"))


def one_scale(scale: float | np.float32, zero_point: int) -> Quantization:
    return Quantization(np.array([scale], np.float32), np.array([zero_point], np.int64))


def codes_tensor(operator: Operator) -> Tensor | None:
    """Return the tensor that will hold a fake quantizer's codes, still without them."""
    result = operator.outputs[0]
    if operator.code == Op.FAKE_QUANT:
        fake = fake_quant_of(operator)
        zero_point = fake.zero_point - _middle(fake) if fake else 0
        return Tensor("", result.shape, TensorType.INT8, None, one_scale(fake.scale, zero_point)) if fake else None
    found = result.quantization
    if result.type not in _CODES or found is None or not (found.scale > 0).all():
        return None
    count = len(found.scale)
    fits = len(found.zero_point) in (1, count) and (count == 1 or result.shape[found.axis :][:1] == (count,))
    return Tensor("", result.shape, result.type, None, found) if fits and found.axis >= 0 else None


def _middle(fake: FakeQuant) -> int:
    """Return the offset that makes a FAKE_QUANT's codes signed."""
    return (fake.highest + 1) // 2


def _key(operator: Operator, constant: Constant, codes: Tensor) -> Hashable:
    found = codes.quantization
    assert found is not None
    rounding = tuple(sorted((operator.options or {}).items())), found.scale.tobytes(), found.zero_point.tobytes()
    origin = id(constant.root.data) if constant.root.type == TensorType.FLOAT32 else constant.root
    return origin, constant.root.shape, constant.moves, codes.type, found.axis, rounding


def _data(operator: Operator, constant: Constant, described: Tensor) -> Array:
    stored, found, bits = constant.values(), described.quantization, BITS[described.type]
    values = np.nan_to_num(stored.astype(np.float32))
    release(stored)
    assert found is not None
    if operator.code == Op.FAKE_QUANT and (fake := fake_quant_of(operator)):
        codes = fake.codes(values) - _middle(fake)
    else:
        along = [-1 if axis == found.axis and len(found.scale) > 1 else 1 for axis in range(values.ndim)]
        lowest = 0 if described.type == TensorType.UINT8 else -(1 << bits - 1)
        zero_points = found.zero_point.astype(np.float32).reshape(along)
        codes = (round_half_away(values / found.scale.reshape(along)) + zero_points).clip(lowest, lowest + 2**bits - 1)
    if described.type == TensorType.INT4:
        return CODECS[4].pack(codes)
    return np.asarray(codes, DTYPES[described.type], "C").reshape(-1).view(np.uint8)

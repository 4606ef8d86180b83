"""Storing the codes that a QUANTIZE or a FAKE_QUANT makes of float constants."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from quantizer.core.model import Preparing
from quantizer.core.plan import TRAINED_WEIGHTS
from quantizer.formats.tflite.constants import FAKE_QUANTIZERS, Constant
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.prepare.source import Source, outputs_of, store_instead
from quantizer.numerics import Array
from quantizer.numerics.codecs import CODECS
from quantizer.numerics.fake_quant import FakeQuant, round_half_away
from quantizer.targets.tflite import versions
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import BITS, DTYPES, Operator, Quantization, Tensor
from tflite_schema.pages import release

NAME = TRAINED_WEIGHTS
_CODES = (TensorType.INT8, TensorType.UINT8, TensorType.INT16, TensorType.INT4)


def apply(source: Source, preparing: Preparing) -> tuple[Draft, list[str]] | None:
    constants, readers = source.constants, defaultdict(list)
    for layer, place in source.places.items():
        for constant in (constants[tensor] for tensor in place.operator.inputs if tensor and tensor in constants):
            if constant.is_fake_quantized:
                readers[next(step for step in constant.steps if step.code in FAKE_QUANTIZERS)].append(layer.name)
    if not readers:
        return None
    outputs = outputs_of(source.graph)
    alike: dict[object, list[tuple[Operator, Constant, Tensor]]] = defaultdict(list)  # signatures share weights
    for operator, names in readers.items():
        given, result = operator.input(0), operator.outputs[0]
        is_free = result not in outputs and not any(name in preparing.kept for name in names)
        if given and given.type == TensorType.FLOAT32 and is_free and (codes := _described(operator)):
            alike[_key(operator, constants[given], codes)].append((operator, constants[given], codes))
    if not alike:
        return None
    draft = Draft(source.graph, constants)
    for group, data in zip(alike.values(), preparing.set_aside(_data(*x[0]) for x in alike.values()), strict=True):
        for operator, constant, codes in group:
            stored, twin = replace(codes, name=constant.root.name, data=data), draft.twin(operator)
            if operator.code == Op.QUANTIZE:
                store_instead(draft, operator.outputs[0], stored)
            else:
                twin.code, twin.options, twin.version = Op.DEQUANTIZE, None, versions.dequantize_version(stored)
                twin.inputs = [draft.succeed(draft.twin(constant.root), stored)]
    return draft, [name for group in alike.values() for operator, _, _ in group for name in readers[operator]]


def fake_quant_of(operator: Operator) -> FakeQuant | None:
    """None unless 8 bits hold its codes."""
    low, high, bits = (operator.option(name) for name in ("min", "max", "num_bits"))
    if not 1 < bits <= 8 or not 1e-30 < high - low < 1e30:
        return None
    return FakeQuant.spanning(low, high, bits, operator.option("narrow_range"))


def one_scale(scale: float | np.float32, zero_point: int) -> Quantization:
    return Quantization(np.array([scale], np.float32), np.array([zero_point], np.int64))


def _described(operator: Operator) -> Tensor | None:
    """The tensor that will hold the codes, without them."""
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
    """What makes its codes signed."""
    return (fake.highest + 1) // 2


def _key(operator: Operator, constant: Constant, codes: Tensor) -> object:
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

"""Writes the fake quantization of activations as an int8 QUANTIZE and DEQUANTIZE, which integer layers absorb."""

from dataclasses import replace

import numpy as np

from quantizer.core.graph import Preparing
from quantizer.formats.tflite.layers import Layers, Place
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.qat import fake_quant_of, one_scale
from quantizer.graph.preparing import INT8_PAIRS
from quantizer.numerics.fake_quant import FakeQuant
from quantizer.targets.tflite import versions
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator, Tensor

NAME = INT8_PAIRS


def apply(layers: Layers, preparing: Preparing) -> tuple[Draft, list[str]] | None:
    if not preparing.is_integer:
        return None
    outputs = layers.outputs
    found = {layer: place for layer, place in layers.places.items() if _is_other_form(place.operator, outputs)}
    if not found:
        return None
    draft = Draft(layers.graph, layers.constants)
    for place in found.values():
        if place.operator.code == Op.FAKE_QUANT and (fake := fake_quant_of(place.operator)):
            _spell_out(draft, place, fake)
        else:
            _make_signed(draft, place.operator.outputs[0])
    return draft, [layer.name for layer in found]


def _is_other_form(operator: Operator, outputs: set[Tensor]) -> bool:
    given = operator.input(0)
    if given is None or given.type != TensorType.FLOAT32 or len(operator.outputs) != 1:
        return False
    if operator.code == Op.FAKE_QUANT:
        return fake_quant_of(operator) is not None
    codes = operator.outputs[0]
    is_unsigned = operator.code == Op.QUANTIZE and codes.type == TensorType.UINT8 and codes.quantization is not None
    return is_unsigned and codes not in outputs and all(reader.code == Op.DEQUANTIZE for reader in codes.consumers)


def _make_signed(draft: Draft, codes: Tensor) -> None:
    twin, old = draft.twin(codes), codes.quantization
    assert old is not None
    twin.type, twin.quantization = TensorType.INT8, replace(old, zero_point=old.zero_point - 128)
    for reader in map(draft.twin, codes.consumers):
        reader.version = versions.dequantize_version(twin)


def _spell_out(draft: Draft, place: Place, fake: FakeQuant) -> None:
    """Write a FAKE_QUANT as a pair. Its lowest code becomes int8's, so a narrower range needs only a MINIMUM."""
    operator = draft.twin(place.operator)
    values, codes = operator.inputs[0], draft.like(place.graph, operator.outputs[0], "int8")
    codes.type, codes.quantization = TensorType.INT8, one_scale(fake.scale, fake.zero_point - fake.lowest - 128)
    if fake.highest - fake.lowest < 255:
        bound = draft.constant(place.graph, "bound", np.asarray(fake.real(fake.highest)))
        bounded = draft.like(place.graph, codes, "bounded")
        draft.put_before(operator, Operator(Op.MINIMUM, [values, bound], [bounded]))
        values = bounded
    draft.put_before(operator, Operator(Op.QUANTIZE, [values], [codes]))
    operator.code, operator.inputs, operator.options = Op.DEQUANTIZE, [codes], None
    operator.version = versions.dequantize_version(codes)

"""Every row of the operator table, on the runtimes that it speaks of."""

import numpy as np
import pytest

from quantizer import QuantizerError
from quantizer.formats.tflite.operators import OPERATORS, facts_for
from support import litert
from support.integer import graph_of, only, qparams, quantize, worst_snr
from support.integer_cases import CASES
from tflite_schema.enums import Op, TensorType

REAL = [c for c in CASES if any(getattr(x, "array", np.zeros(0, int)).dtype == np.float32 for x in c.inputs)]
INTEGER = [case for case in REAL if facts_for(case.code).integer]
TYPES = {"int8": TensorType.INT8, "int16x8": TensorType.INT16}
FORMS = [("int8", 8), ("int16x8", 8), ("int8", 4)]


def built(case):
    return case.model([output.shape for output in case.expected()])


def least_snr(case, scheme, bits):
    if bits == 4:
        return 14
    if case.code == Op.AVERAGE_POOL_2D and scheme == "int8":
        return 25  # means of noise are small, and have to stay on their inputs' grid
    # int8 weights bound an int16 layer, and so do the 10-bit weights of bilinear interpolation.
    return 34 if scheme == "int8" or facts_for(case.code).weights or case.code == Op.RESIZE_BILINEAR else 65


def forms_of(case):
    return [form for form in FORMS if form[1] == 8 or facts_for(case.code).integer.int4]


def test_at_least_sixty_operators_have_an_integer_form_and_each_has_a_case():
    rows = {code for code, facts in OPERATORS.items() if facts.integer}
    assert len(rows) >= 60
    assert rows == {case.code for case in INTEGER}


@pytest.mark.parametrize("case", INTEGER, ids=repr)
def test_litert_and_the_reference_interpreter_are_right(case):
    model, data = built(case), [case.feeds]
    for scheme, bits in forms_of(case):
        result = quantize(model, data, scheme=scheme, bits=bits, rounding="nearest")
        (layer,) = result.plan
        if not layer.encoding.is_full_integer:
            assert scheme == "int16x8" or layer.reason == "its divisor could round to zero"
            continue
        assert any(tensor and tensor.type == TYPES[scheme] for tensor in graph_of(result).tensors)
        assert worst_snr(model, result, data) > least_snr(case, scheme, bits)
        assert result.snr_db > least_snr(case, scheme, bits)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_micro_is_right_or_the_operator_is_named(case):
    model, data = built(case), [case.feeds]
    for scheme, bits in forms_of(case) if facts_for(case.code).integer else FORMS[:1]:
        try:
            result = quantize(model, data, scheme=scheme, bits=bits, rounding="nearest", target="micro")
        except QuantizerError as error:
            assert f"TFLite Micro cannot run the model: {case.code.name} " in str(error)
            return
        assert worst_snr(model, result, data, ["micro"]) > least_snr(case, scheme, bits)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (Op.SOFTMAX, (1 / 256, -128)),
        (Op.LOGISTIC, (1 / 256, -128)),
        (Op.TANH, (1 / 128, 0)),
        (Op.LOG_SOFTMAX, (1 / 16, 127)),
        (Op.L2_NORMALIZATION, (1 / 128, 0)),
    ],
)
def test_fixed_outputs_follow_the_specification(code, expected):
    case = next(case for case in INTEGER if case.code == code)
    assert qparams(only(quantize(built(case), [case.feeds]), code).outputs[0]) == expected


@pytest.mark.parametrize(("scheme", "bias_type"), [("int8", TensorType.INT32), ("int16x8", TensorType.INT64)])
def test_weights_are_symmetric_per_channel_and_the_bias_has_the_product_of_the_scales(scheme, bias_type):
    case = next(case for case in INTEGER if case.code == Op.DEPTHWISE_CONV_2D)
    source, weights, bias = only(quantize(built(case), [case.feeds], scheme=scheme), case.code).inputs
    assert (weights.type, weights.quantization.axis, len(weights.quantization.scale)) == (TensorType.INT8, 3, 4)
    assert not weights.quantization.zero_point.any() and weights.data.view(np.int8).min() >= -127
    assert bias.type == bias_type
    np.testing.assert_allclose(bias.quantization.scale, weights.quantization.scale * qparams(source)[0], rtol=1e-6)


def test_an_old_runtime_version_gets_only_what_it_has():
    case = next(case for case in INTEGER if case.code == Op.FULLY_CONNECTED)
    result = quantize(built(case), [case.feeds], runtime_version="2.5")
    assert len(only(result, case.code).inputs[1].quantization.scale) == 1
    case = next(case for case in INTEGER if case.code == Op.SQRT)
    result = quantize(built(case), [case.feeds], runtime_version="2.14")
    assert result.plan[0].reason == "int8 needs runtime 2.21"
    assert litert.agreement(built(case), result.to_bytes(), case.feeds) > 100

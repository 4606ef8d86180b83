"""Every row of the operator table, on the runtimes that it speaks of."""

import numpy as np
import pytest

from quantizer import QuantizerError
from quantizer.targets.tflite import xnnpack
from quantizer.targets.tflite.operators import OPERATORS, facts_for
from support import litert
from support.integer import graph_of, only, qparams, quantize, worst_snr
from support.integer_cases import CASES
from tflite_schema.enums import Op, TensorType

REAL = [c for c in CASES if any(getattr(x, "array", np.zeros(0, int)).dtype == np.float32 for x in c.inputs)]
INTEGER = [case for case in REAL if facts_for(case.code).integer]
TYPES = {"int8": TensorType.INT8, "int16x8": TensorType.INT16}
FLOAT_IF_FREE = {*xnnpack.NO_INT8_FORM, Op.BATCH_MATMUL}
FORMS = [("int8", 8), ("int16x8", 8), ("int8", 4)]


def built(case):
    return case.model([output.shape for output in case.expected()])


# Rounding an operator's input and output leaves about 45 dB in int8 and 90 dB in int16, and each bit is worth 6 dB.
# These floors, for int8 and int16, are just under what the least exact of the cases give.
USUAL_SNR, WEIGHTED_SNR, INT4_SNR = (40, 79), (38, 42), 18
LOWER_SNR = {
    Op.AVERAGE_POOL_2D: (34, 76),  # means of noise are small, and have to keep their input's scale
    Op.RESIZE_BILINEAR: (39, 45),  # it interpolates with 10-bit weights
    # These magnify their input's error, or have an output that is mostly far below its peak.
    Op.EXP: (37, 70),
    Op.LOG: (37, 67),
    Op.RSQRT: (40, 73),
    Op.MUL: (35, 79),
    Op.PRELU: (35, 79),
    Op.PADV2: (37, 79),
    Op.SQUARED_DIFFERENCE: (39, 79),
}


def has_weights(case):
    return bool(facts_for(case.code).weights) and any(getattr(x, "role", "") == "constant" for x in case.inputs)


def least_snr(case, scheme, bits):
    if bits == 4:
        return INT4_SNR
    return (WEIGHTED_SNR if has_weights(case) else LOWER_SNR.get(case.code, USUAL_SNR))[scheme == "int16x8"]


def is_grouped(case):
    return case.code == Op.CONV_2D and case.feeds[0].shape[3] != case.inputs[1].array.shape[3]


def becomes_integer(case, scheme, target):
    """As docs/operators.md promises."""
    facts, width = facts_for(case.code), 8 if scheme == "int8" else 16
    if case not in INTEGER or not facts.integer.version(width):
        return False
    if case.code == Op.DIV and case.inputs[1].role == "input" and case.inputs[1].array.min() < 0:
        return False  # the divisor could round to zero
    if target == "micro" and case.code == Op.BATCH_MATMUL and width == 16:
        return case.inputs[1].role != "constant"  # it has no kernel for int16 times int8
    if target == "micro" and case.code == Op.CONV_2D and width == 16:
        return not is_grouped(case)  # CMSIS-NN is wrong there
    return target == "litert" or width in facts.micro


def micro_lacks(case):
    """Whether TFLite Micro has no kernel for the operator, or one that cannot do this case."""
    given, result = case.options.get, case.outputs[0][0]
    match case.code:
        case Op.FLOOR_DIV | Op.FLOOR_MOD | Op.SUM | Op.MEAN:
            return result != np.float32
        case Op.ARG_MAX | Op.ARG_MIN:
            return result == np.int64
        case Op.CAST:
            return not {np.dtype(result).name, case.feeds[0].dtype.name}.isdisjoint({"int64", "float16", "complex64"})
        case Op.GATHER:
            return getattr(case.inputs[1], "array", np.int32(0)).dtype == np.int64
        case Op.STRIDED_SLICE:
            return any(map(given, ("ellipsis_mask", "new_axis_mask", "offset")))
        case Op.UNIDIRECTIONAL_SEQUENCE_LSTM:
            return case.inputs[1] is None or case.inputs[9] is not None or case.inputs[16] is not None
        case Op.SPACE_TO_BATCH_ND | Op.FILL:
            return True  # each case pads, or is given its shape at run time
    return facts_for(case.code).micro is None


def check(case, scheme, bits, target):
    model, data = built(case), [case.feeds]
    # A rule and an integer output keep to the forms that XNNPACK does not take, which would otherwise be avoided.
    options = {"recipe": {"rules": [{"match": "*", "bits": bits}]}, "rounding": "nearest", "target": target}
    if (scheme, target) == ("int8", "litert") and becomes_integer(case, scheme, target) and case.code in FLOAT_IF_FREE:
        options["output_type"] = "int8"
    result = quantize(model, data, scheme=scheme, **options)
    snr = worst_snr(model, result, data, ["micro"] if target == "micro" else litert.REQUIRED)
    (layer,) = result.plan
    if target == "micro" and (is_grouped(case) or not becomes_integer(case, scheme, target)):
        scheme, bits = "int8", 8  # it falls back to plain int8 before float
    if not becomes_integer(case, scheme, target):
        assert not layer.encoding.is_full_integer
        assert snr > (WEIGHTED_SNR[0] if layer.encoding.has_integer_weights else 130)
        return
    assert layer.encoding.scheme == scheme, layer.reason
    types = {tensor.type for tensor in graph_of(result).tensors if tensor}
    assert TYPES[scheme] in types
    if bits == 4:  # packed rows have to be of even length
        assert (TensorType.INT4 in types) == (case.code != Op.FULLY_CONNECTED or case.feeds[0].shape[-1] % 2 == 0)
    assert min(snr, result.snr_db) > least_snr(case, scheme, bits)


def forms_of(case):
    return [form for form in FORMS if form[1] == 8 or (4 in facts_for(case.code).integer.packed)]


def test_at_least_sixty_operators_have_an_integer_form_and_each_has_a_case():
    rows = {code for code, facts in OPERATORS.items() if facts.integer}
    assert len(rows) >= 60
    assert rows == {case.code for case in INTEGER}


@pytest.mark.parametrize("case", INTEGER, ids=repr)
def test_litert_and_the_reference_interpreter_are_right(case):
    for scheme, bits in forms_of(case):
        check(case, scheme, bits, "litert")


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_micro_is_right_or_the_operator_is_named(case):
    for scheme, bits in forms_of(case) if facts_for(case.code).integer else FORMS[:1]:
        if case.code == Op.FAKE_QUANT:  # it is rewritten as operators that TFLite Micro has
            result = quantize(built(case), [case.feeds], scheme=scheme, bits=bits, target="micro")
            assert worst_snr(built(case), result, [case.feeds], ["micro"]) > 100
        elif case.code == Op.GELU:  # and so is this
            result = quantize(built(case), [case.feeds], scheme=scheme, bits=bits, target="micro")
            assert worst_snr(built(case), result, [case.feeds], ["micro"]) > 30
        elif micro_lacks(case):
            with pytest.raises(QuantizerError, match=f"TFLite Micro cannot run the model: {case.code.name} "):
                quantize(built(case), [case.feeds], scheme=scheme, bits=bits, target="micro")
        else:
            check(case, scheme, bits, "micro")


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
    assert qparams(only(quantize(built(case), [case.feeds], output_type="int8"), code).outputs[0]) == expected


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
    assert result.plan[0].reason == "int8 needs runtime 2.21 or litert-2.0.2"
    assert litert.agreement(built(case), result.to_bytes(), case.feeds) > 100

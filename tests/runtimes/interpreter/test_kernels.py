"""Operators without weights, in float and in each integer type."""

import numpy as np
import pytest

from quantizer.numerics.fake_quant import round_half_away
from quantizer.runtimes.interpreter import kernels  # noqa: F401
from quantizer.runtimes.interpreter.registry import KERNELS
from support.builder import quantization
from support.kernel_cases import CASES, X, ops
from support.kernels import F32, Case, coded, grid_for
from tflite_schema.enums import Op

SHARED = """
    AVERAGE_POOL_2D BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION EXPAND_DIMS GATHER GATHER_ND MAXIMUM MAX_POOL_2D
    MINIMUM MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SELECT
    SELECT_V2 SLICE SPACE_TO_BATCH_ND SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK"""
SHARED_8 = "DEPTH_TO_SPACE SPACE_TO_DEPTH ARG_MAX ARG_MIN TOPK_V2"
RESCALED = "ADD SUB MUL MEAN RELU RELU6 LEAKY_RELU"
RESCALED_8 = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL HARD_SWISH PRELU RELU_N1_TO_1 RELU_0_TO_1 GELU SUM"
INTEGER_FORMS = {
    np.int8: (f"{SHARED} {SHARED_8}", f"{RESCALED} {RESCALED_8} ABS ELU EXP LOG RSQRT SQRT SQUARED_DIFFERENCE"),
    np.uint8: (f"{SHARED} {SHARED_8}", f"{RESCALED} {RESCALED_8}"),
    np.int16: (SHARED, f"{RESCALED} ABS SUM"),
}
FIXED_OUTPUTS = [
    (Op.SOFTMAX, np.int8, 1 / 256, -128),
    (Op.SOFTMAX, np.uint8, 1 / 256, 0),
    (Op.SOFTMAX, np.int16, 1 / 32768, 0),
    (Op.LOGISTIC, np.int8, 1 / 256, -128),
    (Op.LOGISTIC, np.uint8, 1 / 256, 0),
    (Op.LOGISTIC, np.int16, 1 / 32768, 0),
    (Op.TANH, np.int8, 1 / 128, 0),
    (Op.TANH, np.uint8, 1 / 128, 128),
    (Op.TANH, np.int16, 1 / 32768, 0),
    (Op.EXP, np.int16, None, 0),
    (Op.RSQRT, np.int16, None, 0),
    (Op.LOG, np.int16, None, 0),
    (Op.GELU, np.int16, None, 0),
    (Op.LOG_SOFTMAX, np.int8, 1 / 16, 127),
    (Op.L2_NORMALIZATION, np.int8, 1 / 128, 0),
]


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_an_operator_agrees_with_litert(case):
    case.check()


def integer_cases():
    for dtype, (shared, rescaled) in INTEGER_FORMS.items():
        for case in CASES:
            if case.code in ops(f"{shared} {rescaled}") and any(x.dtype == F32 for x in case.feeds):
                yield pytest.param(case, dtype, case.code in ops(shared), id=f"{dtype.__name__}-{case}")


@pytest.mark.parametrize(("case", "dtype", "shared"), list(integer_cases()))
def test_an_integer_operator_is_within_one_step(case, dtype, shared):
    case.quantized(dtype, shared).check()


@pytest.mark.parametrize(("op", "dtype", "scale", "zero_point"), FIXED_OUTPUTS)
def test_an_operator_with_a_fixed_output_is_within_one_step(op, dtype, scale, zero_point):
    for case in (case for case in CASES if case.code == op):
        case.quantized(dtype, output=scale and quantization(scale, zero_point)).check()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_quantize_and_dequantize(dtype):
    qparams = grid_for(X / 2, dtype)  # so that some saturate
    Case(Op.QUANTIZE, [X], outputs=[(dtype, qparams)]).check()
    Case(Op.QUANTIZE, [coded(X, np.int8)], outputs=[(dtype, qparams)]).check()
    Case(Op.DEQUANTIZE, [coded(X, dtype)]).check()


def test_quantize_sends_ties_to_even():
    Case(Op.QUANTIZE, [np.arange(-32, 32, dtype=F32) / 2], outputs=[(np.int8, quantization(1.0, 4))]).check(steps=0)


def test_moving_codes_between_different_scales_is_as_wrong_as_in_the_runtime():
    Case(Op.RESHAPE, [coded(X, np.int8), [-1]], outputs=[(np.int8, quantization(0.5, 7))]).check(["builtin"], steps=0)


def test_uint8_concatenation_rescales():
    Case(Op.CONCATENATION, [X, X / 3 + 1], "Concatenation", axis=1).quantized(np.uint8).check()


def test_there_are_at_least_110_operators():
    assert sum(isinstance(code, int) for code in KERNELS) >= 110


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_away_from_zero(dtype):
    values = np.array([-2.5, -0.5, np.nextafter(0.5, 0, dtype=dtype), 0.5, 1.5], dtype)
    assert round_half_away(values).tolist() == [-3, -1, 0, 1, 2]

"""The rules for what XNNPACK takes, held to the runtime."""

import numpy as np
import pytest

from quantizer.targets.litert import LiteRT
from support import corpus, litert
from support.builder import Builder, quantization
from support.integer import quantize
from support.integer_cases import CASES
from tflite_schema.enums import Activation, Op
from tflite_schema.reader import read_model


def assert_rules_hold(model):
    assert [operator.kind for operator in LiteRT().off_fast_path(read_model(model))] == litert.off_xnnpack(model)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_each_operator_in_each_form(case):
    model = case.model([output.shape for output in case.expected()])
    assert_rules_hold(model)
    if any(feed.dtype == np.float32 for feed in case.feeds):
        assert_rules_hold(quantize(model, [case.feeds], input_type="int8", output_type="uint8").to_bytes())


@pytest.mark.parametrize("scheme", ["hybrid", "weight-only", "int8", "int16x8", "float16"])
@pytest.mark.parametrize("bits", [8, 4])
def test_each_encoding_of_weights(scheme, bits):
    b = Builder()
    x = b.input((1, 4, 4, 64))
    window = {"stride_w": 1, "stride_h": 1}
    model = b.build(
        b.conv(x, 4),
        b.conv(x, 16, size=1),
        b.depthwise(x, size=5),
        b.dense(x, 16),
        b.op(Op.TRANSPOSE_CONV, [[1, 4, 4, 4], b.random((4, 3, 3, 64)), x], (1, 4, 4, 4), "TransposeConv", **window),
        b.op(Op.BATCH_MATMUL, [x, b.random((64, 32))], (1, 4, 4, 32), "BatchMatMul"),
    )
    rule = {"match": "*", "scheme": scheme, "bits": bits}
    assert_rules_hold(quantize(model, scheme=None, recipe={"rules": [rule]}).to_bytes())


@pytest.mark.parametrize("code", [Op.ADD, Op.SUB, Op.MUL, Op.LEAKY_RELU, Op.QUANTIZE])
@pytest.mark.parametrize("scale", [2.0**-7.5, 2.0**-6, 1, 2.0**7.5, 2.0**9, 2.0**11, 2.0**17])
def test_scales_that_lie_far_apart(code, scale):
    b = Builder()
    x, y = b.input((1, 8), np.int8, quantization=quantization(1)), b.tensor((1, 8), np.int8)
    y.quantization = quantization(scale)
    if code == Op.LEAKY_RELU:
        b.op(code, [x], y, "LeakyRelu", alpha=0.25)
    else:
        b.op(code, *([[x], y] if code == Op.QUANTIZE else [[x, x], y, code.name.title()]))
    assert_rules_hold(b.build(y))


def test_options_and_operands_that_it_refuses():
    b = Builder()
    x = b.input((1, 4, 4, 2))
    pool = {"filter_width": 1, "filter_height": 1, "stride_w": 2, "stride_h": 2}
    quarters = [b.tensor((1, 1, 4, 2)) for _ in range(4)]
    model = b.build(
        b.conv(x, 3, fused_activation_function=Activation.TANH),
        b.conv(x, b.input((3, 1, 1, 2))),
        b.op(Op.CONCATENATION, [x] * 5, (1, 4, 4, 10), "Concatenation", axis=3),
        b.op(Op.CONCATENATION, [x] * 6, (1, 4, 4, 12), "Concatenation", axis=3),
        b.op(Op.MAX_POOL_2D, [x], (1, 2, 2, 2), "Pool2D", **pool),
        b.op(Op.SLICE, [x, [0, 1, 0, 0], [1, 2, 4, 2]], (1, 2, 4, 2)),
        b.dense(x, b.input((3, 2))),
        *b.op(Op.SPLIT, [1, x], quarters, "Split", num_splits=4),
    )
    assert litert.off_xnnpack(model) == ["CONV_2D", "CONV_2D", "CONCATENATION", "MAX_POOL_2D", "FULLY_CONNECTED"]
    assert_rules_hold(model)


@corpus.needs_corpus
@pytest.mark.parametrize("path", corpus.models("real"))
def test_real_models(path):
    assert_rules_hold(path.read_bytes())

"""Models whose scaler is folded into their first layer, which generated inputs of about 1 say nothing of."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantizer
from support import litert, onnx_graphs
from support.builder import Builder
from support.integer import worst_snr
from support.onnx_graphs import node
from tflite_schema.enums import Activation, Op

FEATURES, RELU = 48, {"fused_activation_function": Activation.RELU}


def folded(spreads, offsets, seed=0):
    """A first layer's weights and bias, and 64 readings for it. `offsets` are the means over the spreads."""
    rng = np.random.default_rng(seed)
    spread = rng.permutation(np.resize(spreads, FEATURES))
    mean, weights = spread * rng.uniform(0, offsets, FEATURES), rng.standard_normal((64, FEATURES)) / 7 / spread
    readings = mean + spread * rng.standard_normal((64, 1, FEATURES))
    return (each.astype(np.float32) for each in (weights, -weights @ mean, readings))


def classifier(weights, bias, as_convolution=False):
    b = Builder()
    x = b.input((1, FEATURES))
    if as_convolution:
        x = b.op(Op.RESHAPE, [x, [1, 1, 1, FEATURES]], (1, 1, 1, FEATURES))
        x = b.conv(x, b.constant(weights[:, None, None]), name="first", bias=b.constant(bias), **RELU)
    else:
        x = b.dense(x, b.constant(weights), "first", b.constant(bias), **RELU)
    return b.build(b.dense(b.dense(x, 256, **RELU), 8))


def first_scheme(result):
    return next(layer.encoding.scheme for layer in result.plan if layer.name == "first")


@settings(max_examples=15)
@given(
    st.lists(st.floats(-3, 3), min_size=1, max_size=6), st.sampled_from([0, 3, 200]), st.booleans(), st.integers(0, 99)
)
def test_readings_in_any_units_keep_their_accuracy(exponents, offsets, as_convolution, seed):
    weights, bias, readings = folded(10 ** np.array(exponents), offsets, seed)
    result = quantizer.quantize(model := classifier(weights, bias, as_convolution), check=False)
    assert worst_snr(model, result, [[each] for each in readings]) > 27
    assert result.bytes_after < 0.45 * len(model)


@pytest.mark.parametrize(("spreads", "offsets"), [([500, 20, 1, 0.05], 3), ([8], 200)])
@pytest.mark.parametrize("nodes", ["Gemm", "MatMul"])
def test_onnx_readings_keep_their_accuracy(spreads, offsets, nodes):
    weights, bias, readings = folded(spreads, offsets)
    first = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["h"])]
    first = first if nodes == "MatMul" else [node("Gemm", ["x", "w", "b"], ["h"])]
    feeds, last = {"x": readings[:, 0]}, onnx_graphs.normal(64, 256)
    model = onnx_graphs.model([*first, node("MatMul", ["h", "v"], ["y"])], feeds, w=weights.T, b=bias, v=last)
    result, written = onnx_graphs.quantized(model)
    assert onnx_graphs.worst_snr(model, written, feeds) > 35 and result.bytes_after < 0.45 * result.bytes_before


@pytest.mark.parametrize("options", [{"bits": 4}, {"max_size": "22kB"}, {"synthetic": True, "max_size": "22kB"}])
def test_no_search_without_real_samples_takes_the_layer_down(options):
    weights, bias, _ = folded([500, 20, 1, 0.05], 3)
    assert first_scheme(quantizer.quantize(classifier(weights, bias), **options)) == "float16"


def test_a_full_integer_model_with_a_float_input_reads_them_in_float():
    weights, bias, readings = folded([500, 20, 1, 0.05], 3)
    result = quantizer.quantize(model := classifier(weights, bias), scheme="int8", data=readings)
    assert worst_snr(model, result, [[each] for each in readings], [*litert.REQUIRED, "micro"]) > 30


@pytest.mark.parametrize("size", [0, 1e-12])
def test_pruned_columns_are_no_sign_of_raw_readings(size):
    weights, bias, _ = folded([1], 0)
    weights[:, ::3] *= size
    assert first_scheme(quantizer.quantize(classifier(weights, bias))) == "hybrid"


def test_real_samples_let_a_budget_quantize_columns_that_are_only_unimportant():
    weights, bias, readings = folded([1], 0)
    weights[:, ::3] *= 1e-3
    model = classifier(weights, bias)
    assert first_scheme(quantizer.quantize(model)) == "float16"
    assert first_scheme(quantizer.quantize(model, data=readings, min_snr=25)) == "hybrid"

"""int2. Weights here are whole steps from -2 to 1, so that a right file is as good as its activations allow."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantizer
from quantizer.algorithms.squant import squant
from quantizer.numerics import scaling
from quantizer.numerics.codecs import INT2
from support import integer, litert, onnx_graphs, reading
from support.builder import Builder
from support.layers import LAYERS, layer_model
from support.networks import perceptron, snr_on, vectors
from tflite_schema.enums import Op
from tflite_schema.values import stored_values


def steps(*shape):
    return np.random.default_rng(0).choice(np.float32([-2, -1, 0, 1]), shape)


def dense(columns=64):
    b = Builder()
    return b.build(b.dense(b.input((3, columns)), b.constant(steps(40, columns))))


def table(code=Op.EMBEDDING_LOOKUP, columns=64):
    b = Builder()
    inputs = [b.input((3,), np.int32), b.constant(steps(40, columns))]
    return b.build(
        b.op(code, inputs, (3, columns)) if code != Op.GATHER else b.op(code, inputs[::-1], (3, columns), "Gather")
    )


def on_reference(model, inputs):
    interpreter = quantizer.Interpreter(model)
    return next(iter(interpreter.run(*inputs).values()))


@pytest.mark.parametrize(
    ("model", "options", "encoding", "operator", "version", "release"),
    [
        (dense(), {}, "int2 hybrid", "FULLY_CONNECTED", 14, "2.1.6"),
        (dense(), {"scheme": "weight-only"}, "int2 weight-only", "DEQUANTIZE", 7, "2.1"),
        (table(), {}, "int2 hybrid", "EMBEDDING_LOOKUP", 5, "2.1.6"),
        (table(), {"granularity": "block"}, "int2 hybrid, blocks of 32", "EMBEDDING_LOOKUP", 5, "2.1.6"),
    ],
    ids=["dense", "weight-only", "table", "table in blocks"],
)
def test_all_four_codes_are_read_right(model, options, encoding, operator, version, release):
    result = quantizer.quantize(model, bits=2, check=False, **options)
    written, inputs = result.to_bytes(), litert.random_inputs(model)
    assert str(result.plan[0].encoding) == quantizer.inspect(written)["layers"][0]["stored_as"] == encoding
    found = reading.only(written, operator)
    codes = next(tensor for tensor in found.inputs if tensor.type_name == "int2")
    assert (found.version, len(codes.data), set(stored_values(codes).flat)) == (version, 40 * 16, {-2, -1, 0, 1})
    assert result.to_dict()["releases"]["ai_edge_litert"] == release
    assert litert.agreement(model, written) > 35
    assert litert.snr(litert.run(written, inputs)[0], on_reference(written, inputs)) > 60


def test_dense_layers_stay_on_xnnpack_in_both_schemes():
    assert litert.off_xnnpack(quantizer.quantize(dense(), bits=2, check=False).to_bytes()) == []
    result = integer.quantize(dense(), bits=2, rounding="balanced")
    assert str(result.plan[0].encoding) == "int8, int2 weights"
    assert litert.off_xnnpack(result.to_bytes()) == []
    assert integer.worst_snr(dense(), result) > 35


@pytest.mark.parametrize(
    ("model", "options", "encoding", "reason"),
    [
        (dense(), {"granularity": "block"}, "int4 hybrid, blocks of 32", "misreads int2 in blocks"),
        (dense(66), {}, "int4 hybrid", "divides by 4"),
        (table(columns=66), {}, "int4 hybrid", "divides by 4"),
        (table(Op.GATHER), {}, "int4 weight-only", "no int2 GATHER"),
        (dense(), {"runtime_version": "litert-2.0"}, "int4 hybrid", "int2 needs runtime"),
        (
            dense(),
            {"target": "micro", "data": np.ones((1, 3, 64), "f4")},
            "int8, int4 weights, per tensor",
            "TFLite Micro",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_elsewhere_it_falls_back_to_four_bits_with_a_reason(model, options, encoding, reason):
    (step,) = quantizer.quantize(model, bits=2, check=False, **options).plan
    assert str(step.encoding) == encoding
    assert reason in step.reason


@pytest.mark.parametrize("scheme", ["hybrid", "weight-only"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_runtime_reads_every_operator_as_the_reference_does(layer, scheme):
    model = layer_model(layer)
    written = quantizer.quantize(model, bits=2, scheme=scheme, min_elements=0, check=False).to_bytes()
    inputs = litert.random_inputs(model)
    assert litert.agreement(model, written) > 2
    for kernels in litert.REQUIRED:
        assert litert.snr(on_reference(written, inputs), litert.run(written, inputs, kernels)[0]) > 30


@given(st.integers(0, 2**32), st.integers(1, 70))
def test_rounding_and_packing_keep_to_the_four_codes(seed, count):
    scaled = np.random.default_rng(seed).normal(0, 2, (3, count, 1)).astype(np.float32)
    for codes in (squant(scaled, INT2), scaling.nearest(scaled, np.float32(1), INT2)):
        assert np.abs(codes - scaled.clip(-2, 1)).max() <= 1
        assert np.array_equal(INT2.unpack(INT2.pack(codes), codes.size), codes.reshape(-1))


def test_calibration_gains_on_rounding_without_data():
    plain = quantizer.quantize(perceptron(), bits=2, check=False).to_bytes()
    calibrated = quantizer.quantize(perceptron(), bits=2, data=vectors(200)).to_bytes()
    assert set(stored_values(reading.operators(calibrated)[0].inputs[1]).flat) == {-2, -1, 0, 1}
    assert snr_on(perceptron(), calibrated, vectors(30, 1)) > snr_on(perceptron(), plain, vectors(30, 1)) + 3


def test_a_size_below_int4s_brings_it_into_a_search_that_has_samples():
    size = quantizer.quantize(perceptron(), bits=4, check=False).bytes_after
    result = quantizer.quantize(perceptron(), max_size=size - 500, data=vectors(64))
    assert sorted(layer.encoding.bits for layer in result.plan) == [2, 4, 4]
    assert result.bytes_after <= size - 500
    for options in ({"data": vectors(64), "bits": 4}, {}):
        with pytest.raises(quantizer.BudgetError):
            quantizer.quantize(perceptron(), max_size=size - 500, **options)


@pytest.mark.parametrize("options", [{}, {"granularity": "block"}, {"scheme": "weight-only"}], ids=str)
@pytest.mark.parametrize(
    ("operator", "x", "shape"),
    [
        ("MatMul", onnx_graphs.normal(5, 64), (64, 96)),
        ("MatMul", onnx_graphs.normal(5, 67), (67, 96)),
        ("Conv", onnx_graphs.normal(1, 5, 6, 6), (64, 5, 3, 3)),
        ("Gather", np.array([[3, 0, -1]]), (80, 64)),
    ],
    ids=["product", "odd product", "convolution", "table"],
)
def test_onnx_runtime_reads_it_right(operator, x, shape, options):
    node = onnx_graphs.node(operator, ["w", "x"] if operator == "Gather" else ["x", "w"], ["y"])
    model = onnx_graphs.model([node], {"x": x}, w=steps(*shape))
    result = quantizer.quantize(model, bits=2, check=False, **options)
    assert result.plan[0].encoding.bits == 2
    assert ("ONNX Runtime 1.24" in result.runtime) == (operator == "MatMul")
    assert quantizer.inspect(result.to_bytes())["layers"][0]["stored_as"] == str(result.plan[0].encoding)
    assert onnx_graphs.worst_snr(model, result.to_bytes(), {"x": x}) > 35

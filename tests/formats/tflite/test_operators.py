"""Every operator with weights, under every encoding, on the stock runtime."""

import numpy as np
import pytest

import quantizer
from support import litert, reading
from support.builder import Builder
from support.layers import LAYERS, layer_model
from tflite_schema.enums import Op, TensorType
from tflite_schema.reader import read_model
from tflite_schema.values import real_values, stored_values

ALL_HYBRID = {"rules": [{"match": "*", "scheme": "hybrid"}]}
# Options, and the SNR that a right rewrite clears. A wrong axis or nibble order lands below 8 dB.
ENCODINGS = {
    "hybrid": ({"recipe": ALL_HYBRID}, 30),
    "hybrid per tensor": ({"recipe": ALL_HYBRID, "granularity": "tensor"}, 26),
    "weight-only": ({"scheme": "weight-only"}, 33),
    "weight-only per tensor": ({"scheme": "weight-only", "granularity": "tensor"}, 26),
    "float16": ({"scheme": "float16"}, 60),
    "int4": ({"bits": 4}, 12),
    "int4 by a rule": ({"bits": 4, "recipe": ALL_HYBRID}, 12),
    "int4 weight-only": ({"bits": 4, "scheme": "weight-only"}, 11),
    "int4 in blocks": ({"bits": 4, "granularity": "block"}, 12),
}


def quantized(model, **options):
    return quantizer.quantize(model, check=False, **options).to_bytes()


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("layer", LAYERS)
def test_the_result_is_smaller_and_right(layer, encoding):
    options, least_db = ENCODINGS[encoding]
    model = layer_model(layer)
    result = quantizer.quantize(model, min_elements=0, check=False, **options)
    assert result.plan[0].encoding.scheme != "unchanged"
    assert result.bytes_after == len(result.to_bytes()) < len(model)
    if layer == "gather with batch dims" and encoding in ("hybrid", "weight-only"):
        assert result.plan[0].encoding.granularity == "tensor"
        least_db = ENCODINGS["weight-only per tensor"][1]
    assert least_db < litert.agreement(model, result.to_bytes()) < 200


@pytest.mark.parametrize("layer", LAYERS)
def test_the_result_is_described_as_planned_and_is_not_quantized_twice(layer):
    result = quantizer.quantize(layer_model(layer), min_elements=0, check=False)
    (found,) = quantizer.inspect(result.to_bytes())["layers"]
    assert (found["name"], found["stored_as"]) == (result.plan[0].name, str(result.plan[0].encoding))
    assert quantized(result.to_bytes(), min_elements=0) == result.to_bytes()


@pytest.mark.parametrize(("granularity", "scales", "version"), [("channel", 16, 5), ("tensor", 1, 2)])
def test_a_lone_convolution_changes_only_its_weights(granularity, scales, version):
    model = layer_model("conv")
    before, after = read_model(model), read_model(quantized(model, min_elements=0, granularity=granularity))
    assert [t.name for t in after.tensors()] == [t.name for t in before.tensors()]
    (conv,) = after.operators()
    x, weights, bias = conv.inputs
    assert {x.type, bias.type, conv.outputs[0].type} == {TensorType.FLOAT32}
    assert (weights.type, len(weights.quantization.scale), conv.version) == (TensorType.INT8, scales, version)
    assert weights.quantization.zero_point.tolist() == [0] * scales


def test_nearest_rounding_puts_each_channels_peak_on_127():
    model = layer_model("conv")
    floats = real_values(reading.only(model, "CONV_2D").inputs[1])
    weights = reading.only(quantized(model, rounding="nearest"), "CONV_2D").inputs[1]
    scales = np.abs(floats).max((1, 2, 3)) / 127
    np.testing.assert_allclose(weights.quantization.scale, scales, rtol=1e-6)
    assert np.array_equal(stored_values(weights), np.rint(floats / scales[:, None, None, None]))


@pytest.mark.parametrize(("granularity", "asymmetric", "version"), [("channel", True, 12), ("tensor", False, 3)])
def test_the_updated_scheme_has_asymmetric_activations(granularity, asymmetric, version):
    dense = reading.only(quantized(layer_model("dense"), granularity=granularity), "FULLY_CONNECTED")
    assert (dense.options["asymmetric_quantize_inputs"], dense.version) == (asymmetric, version)


def test_depthwise_is_weight_only_unless_a_rule_says_hybrid():
    model = layer_model("depthwise with multiplier")
    assert reading.kinds(quantized(model)) == ["DEQUANTIZE", "DEPTHWISE_CONV_2D"]
    (hybrid,) = reading.operators(quantized(model, recipe=ALL_HYBRID, granularity="tensor"))
    scales = hybrid.inputs[1].quantization
    assert (len(scales.scale), len(set(scales.scale)), scales.axis) == (64, 1, 3)


@pytest.mark.parametrize("kind", ["conv", "depthwise"])
def test_a_hybrid_convolution_gets_the_bias_that_it_needs(kind):
    def model(zero_bias):
        b = Builder()
        return b.build(getattr(b, kind)(b.input((1, 5, 5, 64)), b.random((64 if kind == "conv" else 1, 5, 5, 64)),
                                        bias=zero_bias and b.constant(np.zeros(64, np.float32))))  # fmt: skip

    assert litert.agreement(model(True), quantized(model(False), recipe=ALL_HYBRID)) > 30


def test_a_grouped_convolution_with_equal_scales_runs():
    b = Builder()
    signs = b.constant(b.rng.choice(np.float32([-1, 1]), (16, 3, 3, 8)))
    model = b.build(b.conv(b.input((2, 5, 5, 16)), signs))
    assert reading.kinds(quantized(model)) == ["CONV_2D"]
    assert litert.agreement(model, quantized(model)) > 35


def test_only_the_gathered_rows_are_dequantized():
    for options in ({}, {"granularity": "tensor"}, {"scheme": "float16"}, {"bits": 4}):
        dequantize = reading.only(quantized(layer_model("gather"), **options), "DEQUANTIZE")
        assert dequantize.outputs[0].shape == (2, 3, 64)


def test_a_gather_still_takes_any_number_of_ids():
    b = Builder()
    ids = b.input((1, 1), np.int32, shape_signature=(-1, -1))
    rows = b.tensor((1, 1, 32), shape_signature=(-1, -1, 32))
    table = b.random((50, 32))
    interpreter = litert.load(quantized(b.build(b.op(Op.GATHER, [table, ids], rows, "Gather"))))
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], (2, 7), strict=True)
    interpreter.allocate_tensors()
    wanted = b.rng.integers(0, 50, (2, 7), np.int32)
    assert litert.snr(real_values(table)[wanted], litert.invoke(interpreter, [wanted])[0]) > 40


def test_a_recurrent_operators_matrices_count_together():
    model = layer_model("sequence lstm")  # eight matrices of 768 or 576 elements
    lstm = reading.only(quantized(model), "UNIDIRECTIONAL_SEQUENCE_LSTM")
    assert {tensor.type for tensor in lstm.inputs[1:9]} == {TensorType.INT8}
    assert quantized(model, min_elements=4 * (768 + 576) + 1) == model


def test_blocks_keep_a_fused_activation():
    result = quantized(layer_model("dense with relu6"), bits=4, granularity="block")
    assert reading.kinds(result) == ["FULLY_CONNECTED", "RELU6"]
    assert reading.only(result, "FULLY_CONNECTED").inputs[1].blocks.size == 32


@pytest.mark.parametrize(
    ("layer", "options", "encoding", "reason"),
    [
        ("conv", {}, "int8 hybrid", "outside XNNPACK"),
        ("conv", {"recipe": ALL_HYBRID}, "int4 hybrid", "outside XNNPACK"),
        ("batch matmul", {}, "int8 hybrid", "no int4 hybrid kernel"),
        ("embedding with odd rows", {}, "int8 hybrid", "even length"),
        ("dense", {"granularity": "block", "block_size": 128}, "int4 hybrid", "divides"),
        ("dense", {"runtime_version": "2.17"}, "int8 hybrid", "int4 needs runtime"),
    ],
)
def test_the_plan_says_what_four_bits_came_to(layer, options, encoding, reason):
    (step,) = quantizer.quantize(layer_model(layer), bits=4, check=False, **options).plan
    assert str(step.encoding) == encoding
    assert reason in step.reason


@pytest.mark.parametrize("runtime", ["1.14", "2.3", "2.6", "2.14", "2.17"])
def test_an_older_runtime_gets_only_what_it_has(runtime):
    def release(text):
        return tuple(map(int, text.removeprefix("TensorFlow Lite ").split()[0].split(".")))

    for layer in ("dense", "conv", "depthwise", "transpose conv", "batch matmul", "embedding", "gather", "svdf"):
        model = layer_model(layer)
        result = quantizer.quantize(model, runtime_version=runtime, min_elements=0, check=False)
        assert release(result.runtime) <= max(release(runtime), release(quantizer.inspect(model)["runtime"]))
        assert result.plan[0].encoding.has_integer_weights
        assert litert.agreement(model, result.to_bytes()) > 26


def test_min_runtime_version_follows_and_other_metadata_stays():
    def model(stated):
        b = Builder()
        b.model.metadata = [("min_runtime_version", np.frombuffer(stated.ljust(16, b"\0"), np.uint8))]
        b.model.metadata += [("notes", np.frombuffer(b"mine", np.uint8))]
        return b.build(b.dense(b.input((1, 64)), 64))

    for before, after in ((b"1.5.0", b"2.17.0"), (b"2.20.0", b"2.20.0")):
        expected = {"min_runtime_version": after.ljust(16, b"\0"), "notes": b"mine"}
        assert reading.metadata(quantized(model(before))) == expected

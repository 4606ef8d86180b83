"""A .tflite model that was trained with fake quantization keeps its codes, scales and ranges."""

import numpy as np
import pytest

import quantizer
from support import integer, litert
from support.builder import Builder, quantization
from tflite_schema.enums import Op, TensorType
from tflite_schema.reader import read_model
from tflite_schema.values import stored_values

SIZE = 64
SCALES = np.geomspace(0.002, 0.02, SIZE, dtype=np.float32)
#: The type, scales, zero points, and the least and greatest code that the weights use.
PAIRS = {
    "per channel": (np.int8, SCALES, 0, -90, 110),
    "per tensor": (np.int8, 0.003, 0, -127, 127),
    "full range": (np.int8, SCALES, 0, -128, 127),
    "asymmetric": (np.int8, SCALES, np.arange(SIZE) - 30, -128, 127),
    "unsigned": (np.uint8, 0.003, 100, 0, 255),
    "unsigned, centred": (np.uint8, 0.003, 128, 1, 255),
}


def pair(b, x, dtype, scale, zero_point):
    codes = b.tensor(x.shape, dtype, quantization=quantization(scale, zero_point))
    version = 5 if np.size(scale) > 1 else 2
    return b.op(Op.DEQUANTIZE, [b.op(Op.QUANTIZE, [x], codes)], x.shape, version=version)


def fake_quant(b, x, low, high, bits=8, narrow=False):
    return b.op(Op.FAKE_QUANT, [x], x.shape, "FakeQuant", min=low, max=high, num_bits=bits, narrow_range=narrow)


def trained_weights(b, form):
    """And their codes. The floats lie up to 0.4 of a step from those."""
    dtype, scale, zero_point, low, high = PAIRS[form]
    codes = b.rng.integers(low, high, (SIZE, SIZE), endpoint=True)
    steps = codes - np.reshape(zero_point, (-1, 1)) + b.rng.uniform(-0.4, 0.4, codes.shape)
    return pair(b, b.constant(steps * np.reshape(scale, (-1, 1)), np.float32), dtype, scale, zero_point), codes


def stored_weights(result):
    return [t for t in read_model(result.to_bytes()).tensors() if t.data is not None and t.size >= SIZE * SIZE]


@pytest.mark.parametrize("form", PAIRS)
def test_weights_are_stored_on_their_trained_scales(form, tmp_path):
    b = Builder()
    weights, codes = trained_weights(b, form)
    model = b.build(b.dense(b.input((4, SIZE)), weights, name="dense"))
    result = quantizer.quantize(model)
    (stored,) = stored_weights(result)
    np.testing.assert_array_equal(stored_values(stored), codes)
    np.testing.assert_array_equal(stored.quantization.scale, np.float32(PAIRS[form][1]))
    assert litert.agreement(model, result.to_bytes()) > 120 and not result.warnings
    (row,) = result.plan
    assert row.encoding.scheme == "weight-only" and "trained" in row.reason and row.bytes_before > 3.5 * row.bytes_after
    (listed,) = quantizer.inspect(model)["layers"]
    assert (listed["stored_as"], listed["by_default"]) == ("float32", str(row.encoding))
    result.save_recipe(tmp_path / "recipe.toml")
    assert quantizer.quantize(model, recipe=tmp_path / "recipe.toml").to_bytes() == result.to_bytes()
    assert quantizer.quantize(model, skip="dense").to_bytes() == model


@pytest.mark.parametrize(("bits", "low"), [(8, -0.2), (8, -0.33), (4, -0.3), (2, -0.1)])
def test_a_fake_quant_of_weights_becomes_codes(bits, low):
    b = Builder()
    weights = b.op(Op.TRANSPOSE, [fake_quant(b, b.random((SIZE, SIZE), 0.1), low, 0.3, bits), [1, 0]], (SIZE, SIZE))
    model = b.build(b.dense(b.input((4, SIZE)), weights))
    result = quantizer.quantize(model, check=False)
    assert [tensor.type for tensor in stored_weights(result)] == [TensorType.INT8]
    assert litert.agreement(model, result.to_bytes()) > 110


@pytest.mark.parametrize("bits", [8, 4])
def test_a_narrow_range_that_litert_refuses_gives_a_model_that_it_runs(bits):
    b, limit = Builder(), 2 ** (bits - 1) - 1
    codes = b.rng.integers(-limit, limit, (SIZE, SIZE), endpoint=True)
    weights = fake_quant(b, b.constant((codes + 0.3) / 64, np.float32), -limit / 64, limit / 64, bits, narrow=True)
    result = quantizer.quantize(b.build(b.dense(b.input((4, SIZE)), weights, bias=False)))
    (x,) = litert.random_inputs(result.to_bytes())
    assert litert.snr(x @ codes.T / 64, litert.run(result.to_bytes(), [x])[0]) > 120 and result.check.snr_db > 100


#: From a tensor and its greatest value, which is as far above zero as the least is below.
ACTIVATIONS = {
    "int8": lambda b, x, top: pair(b, x, np.int8, top / 128, 3),
    "uint8": lambda b, x, top: pair(b, x, np.uint8, top / 128, 131),
    "FAKE_QUANT": lambda b, x, top: fake_quant(b, x, -top, top),
    "FAKE_QUANT of 6 bits": lambda b, x, top: fake_quant(b, x, -top, top, 6),
}


def network(activations="int8", weights="per channel", has_last_range=True):
    """The ranges clip, so that calibrated ones would give other results."""
    b, rounded = Builder(), ACTIVATIONS[activations]
    (first, codes), (second, _) = (trained_weights(b, weights) for _ in range(2))
    x = b.dense(rounded(b, b.input((32, SIZE)), 2), first, name="first")
    x = rounded(b, b.op(Op.RELU, [x], x.shape), 6)
    x = b.dense(b.op(Op.RESHAPE, [x, [32, SIZE]], x.shape), second, name="second")
    return b.build(rounded(b, x, 20) if has_last_range else x), codes


def assert_within_a_step(model, written, step, kernel_sets=litert.REQUIRED):
    """Integer kernels round the bias and the sum's multiplier, which now and then tips a code."""
    inputs = litert.random_inputs(model)
    for kernels in kernel_sets:
        error = np.abs(litert.run(model, inputs, "builtin")[0] - integer.run_real(written, inputs, kernels)[0])
        assert error.max() < 1.01 * step and (error > step / 2).mean() < 0.1


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_full_integer_needs_no_data(activations, tmp_path):
    model, codes = network(activations)
    assert "--scheme int8 needs no data" in quantizer.quantize(model, check=False).notes[0]
    result = quantizer.quantize(model, scheme="int8")
    dense = [operator for operator in integer.graph_of(result).operators if operator.code == Op.FULLY_CONNECTED]
    assert all(x.inputs[0].type == x.outputs[0].type == TensorType.INT8 for x in dense) and not result.warnings
    # XNNPACK has no integer MINIMUM, so the one that narrows a range is faster in float.
    assert integer.kinds(result).count("DEQUANTIZE") == (3 if "6" in activations else 1)
    np.testing.assert_array_equal(stored_values(dense[0].inputs[1]), codes)
    np.testing.assert_array_equal(dense[0].inputs[1].quantization.scale, SCALES)
    assert_within_a_step(model, result.to_bytes(), 40 / (63 if "6" in activations else 255))
    result.save_recipe(tmp_path / "recipe.toml")
    assert quantizer.quantize(model, recipe=tmp_path / "recipe.toml").to_bytes() == result.to_bytes()
    assert integer.quantize(model).to_bytes() == result.to_bytes()


@pytest.mark.parametrize(("activations", "steps"), [("uint8", 255), ("FAKE_QUANT of 6 bits", 63)])
def test_a_trained_model_goes_to_a_microcontroller_without_data(activations, steps):
    model, _ = network(activations, "unsigned, centred")
    result = quantizer.quantize(model, target="micro")
    assert_within_a_step(model, result.to_bytes(), 40 / steps, ["micro"])
    assert all(row.encoding.scheme == "int8" for row in result.plan if row.elements)


def test_weights_that_no_integer_kernel_takes_stay_exact_in_float():
    model, _ = network(weights="asymmetric")
    result = quantizer.quantize(model, scheme="int8")
    assert all(
        row.encoding.scheme == "weight-only" and "zero points" in row.reason for row in result.plan if row.elements
    )
    assert_within_a_step(model, result.to_bytes(), 40 / 255)


def test_the_lowest_code_is_clipped_for_integer_kernels_and_the_plan_says_so():
    model, codes = network(weights="full range")
    result = quantizer.quantize(model, scheme="int8")
    np.testing.assert_array_equal(stored_values(stored_weights(result)[0]), codes.clip(-127))
    assert all("-127 for -128" in row.reason for row in result.plan if row.elements)


def test_a_layer_without_a_trained_range_stays_float_until_there_is_data():
    model, _ = network(has_last_range=False)
    for data, scheme in ((None, "weight-only"), (integer.samples(model), "int8")):
        result = quantizer.quantize(model, scheme="int8", data=data)
        assert [row.encoding.scheme for row in result.plan if row.elements] == ["int8", scheme]
        assert any("such as second" in warning for warning in result.warnings) == (data is None)
        assert litert.agreement(model, result.to_bytes()) > 30

"""An ONNX model that was trained with fake quantization keeps its codes, scales and ranges."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import quantizer
from support.onnx_graphs import large_floats, model, node, normal, quantized, run, session, worst_snr

FEEDS = {"x": normal(2, 16, 6, 6)}
SHAPE, SCALES = (32, 16, 3, 3), np.geomspace(0.0005, 0.002, 32, dtype=np.float32)
INT4, UINT4 = map(helper.tensor_dtype_to_np_dtype, (TensorProto.INT4, TensorProto.UINT4))
#: The type, scales, zero points, the least and greatest code, and whether a Clip holds the codes to those.
FORMS = {
    "per channel": (np.int8, SCALES, 0, -128, 127, False),
    "per tensor": (np.uint8, np.float32(0.001), 128, 0, 255, False),
    "asymmetric": (np.uint8, SCALES, np.arange(100, 132), 0, 255, False),
    "narrow": (np.int8, SCALES, 0, -127, 127, True),
    "4 bits by a Clip": (np.int8, 16 * SCALES, 0, -7, 7, True),
    "int4": (INT4, 16 * SCALES, 0, -8, 7, False),
    "uint4": (UINT4, 16 * SCALES, 6, 0, 15, False),
}


def pair(source, result, is_clipped=False, **attributes):
    parameters, codes = [f"{source}_scale", f"{source}_zero"], f"{source}_codes"
    clip = [node("Clip", [codes, "low", "high"], [f"{codes}_clipped"])] * is_clipped
    first = node("QuantizeLinear", [source, *parameters], [codes], **attributes)
    return [first, *clip, node("DequantizeLinear", [[first, *clip][-1].output[0], *parameters], [result], **attributes)]


def trained(form, has_ranges=False, is_computed=False):
    """A convolution and its codes. The floats lie near those, or for the end codes beyond them."""
    dtype, scale, zero, low, high, is_clipped = FORMS[form]
    rng, along = np.random.default_rng(0), (-1, 1, 1, 1)
    wanted = rng.integers(low - 2, high + 2, SHAPE, endpoint=True)
    weights = np.float32((wanted - np.reshape(zero, along) + rng.uniform(-0.4, 0.4, SHAPE)) * np.reshape(scale, along))
    stored = {"w_scale": scale, "w_zero": np.broadcast_to(zero, scale.shape).astype(dtype), "b": normal(32) / 4}
    stored |= {"low": dtype(low), "high": dtype(high)} if is_clipped else {}
    stored |= {"v": weights / 2, "two": np.float32(2)} if is_computed else {"w": weights}
    nodes = [*[node("Mul", ["v", "two"], ["w"])] * is_computed, *pair("w", "rounded", is_clipped, axis=0)]
    if has_ranges:
        nodes += [*pair("x", "a"), node("Conv", ["a", "rounded", "b"], ["c"], "conv"), node("Relu", ["c"], ["r"])]
        nodes += pair("r", "y")
        stored |= {
            "x_scale": np.float32(0.05),
            "x_zero": np.uint8(40),
            "r_scale": np.float32(0.01),
            "r_zero": np.uint8(0),
        }
    else:
        nodes.append(node("Conv", ["x", "rounded", "b"], ["y"], "conv"))
    return model(nodes, FEEDS, opset=21, **stored), wanted.clip(low, high)


def stored_codes(written):
    (tensor,) = (each for each in written.graph.initializer if tuple(each.dims) == SHAPE)
    return numpy_helper.to_array(tensor).astype(int)


def kernels(written, tmp_path):
    session(written, tmp_path / "optimized.onnx")
    return Counter(each.op_type for each in onnx.load(tmp_path / "optimized.onnx").graph.node)


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_weights_are_stored_on_their_trained_scales(form, is_computed):
    original, codes = trained(form, is_computed=is_computed)
    result, written = quantized(original)
    np.testing.assert_array_equal(stored_codes(written), codes)
    np.testing.assert_array_equal(run(written, FEEDS)[0], run(original, FEEDS)[0])
    assert not large_floats(written.graph) and not result.warnings and result.bytes_after < 0.3 * result.bytes_before
    assert result.plan[0].encoding.scheme == "weight-only" and "trained" in result.plan[0].reason
    assert quantized(original, skip="conv")[1] == original


@pytest.mark.parametrize("form", ["per channel", "asymmetric", "narrow"])
def test_full_integer_needs_no_data(form, tmp_path):
    original, codes = trained(form, has_ranges=True)
    result, written = quantized(original, scheme="int8")
    np.testing.assert_array_equal(stored_codes(written), codes)
    assert {row.name: row.encoding.scheme for row in result.plan}["conv"] == "int8" and not result.warnings
    assert np.abs(run(written, FEEDS)[0] - run(original, FEEDS)[0]).max() < 0.011
    assert kernels(written, tmp_path)["QLinearConv"] == 1


def test_trained_weights_keep_their_codes_beside_calibrated_activations(tmp_path):
    original, codes = trained("per channel")
    with pytest.raises(quantizer.OptionError, match="needs --data"):
        quantized(original, scheme="int8")
    _, written = quantized(original, scheme="int8", data=normal(32, 2, 16, 6, 6))
    np.testing.assert_array_equal(stored_codes(written) - 128, codes)  # unsigned, since they have no headroom
    assert kernels(written, tmp_path)["QLinearConv"] == 1 and worst_snr(original, written, FEEDS) > 33

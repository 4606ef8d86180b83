"""Targets that may compute in float16: what leaves its range is rescaled or named, and the verdict covers it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantizer
from quantizer.formats.opening import open_model
from quantizer.numerics import half
from quantizer.numerics.rotation import Basis
from quantizer.runtimes.engines import Runtime
from support import litert, onnx_graphs
from support.builder import Builder
from support.onnx_graphs import node, normal
from tflite_schema.enums import Activation, Op

X = normal(32, 4, 64)


def two_layers(gain, between=None):
    b = Builder()
    hidden = b.dense(
        b.input((4, 64)), b.random((96, 64), gain / 8), "wide", False, fused_activation_function=Activation.RELU
    )
    hidden = b.op(between, [hidden], hidden.shape, name="between") if between else hidden
    return b.build(b.dense(hidden, b.random((48, 96), 0.1 / gain), "narrow"))


def in_float16(source, written, x=X[0]):
    with Runtime("litert", 1, in_float16=True).load(opened := open_model(written)) as executor:
        (found,) = executor[None].run({opened.entry_points[0].inputs[0].name: x}).values()
    return litert.snr(litert.run(source, [x])[0], found) if np.isfinite(found).all() else -np.inf


def test_the_oracle_really_computes_in_half_precision():
    assert 40 < in_float16(source := two_layers(1), source) < 80


@pytest.mark.parametrize("gain", [1e5, 1e-7])
def test_a_tensor_between_two_layers_is_rescaled(gain):
    source = two_layers(gain)
    plain, safe = (quantizer.quantize(source, data=X, target=target) for target in ("litert", "gpu"))
    assert in_float16(source, plain.to_bytes()) < 15 and in_float16(source, safe.to_bytes()) > 30
    assert not safe.warnings and safe.verdict.quality == "good" and safe.snr_db > 33
    assert min(row.weight_snr_db for row in quantizer.compare(source, safe.to_bytes(), data=X[:2]).layers) > 35


def test_what_cannot_be_rescaled_is_named_and_the_verdict_is_poor():
    result = quantizer.quantize(two_layers(1e5, Op.ABS), data=X, target="gpu")
    assert any("'wide' (up to " in each and "would overflow in float16" in each for each in result.warnings)
    assert any("in float16: the result is poor" in each for each in result.warnings)
    assert result.snr_db > 33 and result.verdict.quality == "poor"


def test_an_onnx_model_for_the_web_is_rescaled_on_generated_pictures():
    nodes = [node("Conv", ["x", "w"], ["h"]), node("Relu", ["h"], ["r"]), node("Conv", ["r", "v"], ["y"])]
    feeds = {"x": np.abs(normal(1, 3, 32, 32)).clip(0, 1)}
    source = onnx_graphs.model(nodes, feeds, w=1e5 * normal(64, 3, 3, 3), v=1e-6 * normal(32, 64, 1, 1))
    result = quantizer.quantize(source, target="web", image_range=(0, 1))
    assert not result.warnings and onnx_graphs.worst_snr(source, result.to_bytes(), feeds) > 35
    peaks = []
    with Runtime().load(open_model(result.to_bytes())) as executor:
        executor[None].run(feeds, ["h"], lambda _, values: peaks.append(np.abs(values).max()))
    assert 10 < peaks[0] < half.ROOMY


def test_a_tiny_term_of_a_sum_is_no_loss():
    b = Builder()
    hidden = b.dense(b.input((4, 64)), 32)
    tiny = b.op(Op.MUL, [hidden, np.float32(1e-9)], hidden.shape, "Mul")
    source = b.build(b.dense(b.op(Op.ADD, [hidden, b.op(Op.ABS, [tiny], tiny.shape)], tiny.shape, "Add"), 64))
    assert not quantizer.quantize(source, data=X, target="gpu").warnings


def test_an_attention_mask_is_no_overflow():
    b = Builder()
    masked = b.op(Op.ADD, [b.dense(b.input((4, 64)), 32), np.float32([0, -1e9] * 16)], (4, 32), "Add")
    source = b.build(b.dense(b.op(Op.SOFTMAX, [masked], (4, 32), "Softmax", beta=1.0), 64))
    assert not quantizer.quantize(source, data=X, target="gpu").warnings


def test_a_rotation_does_not_add_large_inputs_up_past_the_range():
    b, x = Builder(), 30_000 + 100 * normal(32, 4, 128)
    source = b.build(b.dense(b.input((4, 128)), b.random((256, 128), 0.003)))
    result = quantizer.quantize(source, data=x, target="gpu", rotation="hadamard", rounding="nearest")
    assert "rotation" in [each["name"] for each in result.to_dict()["passes"]]
    assert in_float16(source, result.to_bytes(), x[0]) > 25


@given(st.integers(0, 99), st.sampled_from([0, 16, 64]), st.floats(1, 60_000))
def test_no_basis_takes_an_input_out_of_the_range(seed, group, peak):
    rng = np.random.default_rng(seed)
    basis, peaks = Basis(np.exp(2 * rng.standard_normal(64)), group), peak * rng.random(64)
    rows = peaks * np.vstack([np.ones(64), rng.choice([-1, 1], (20, 64))])
    assert np.abs(basis.of_inputs(rows)).max() * half.shrinkage(basis, peaks) <= half.LARGEST

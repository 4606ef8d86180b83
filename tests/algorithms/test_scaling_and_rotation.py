"""Weights in another basis: the float passes on the real runtimes, and when a basis is chosen."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import hadamard

import quantizer
from quantizer.algorithms.smoothquant import input_factors
from quantizer.formats.opening import open_model
from quantizer.numerics.hessian import HessianAccumulator
from quantizer.numerics.rotation import Basis, group_for
from support import litert, onnx_graphs, reading
from support.builder import Builder
from support.networks import snr_on
from support.onnx_graphs import node, normal
from tflite_schema.enums import Op

COLUMNS, CHANNELS = 256, 3328  # enough weights for a rotation in groups of 32


def spiky(rows=CHANNELS, columns=COLUMNS, seed=0):
    """Heavy tails, as trained weights have."""
    return np.random.default_rng(seed).standard_t(3, (rows, columns)).astype(np.float32)


def dense(*matrices, shape=(2, 3, COLUMNS), **fields):
    b = Builder()
    x = b.input(shape, **fields)
    options = {"keep_num_dims": True}
    return b.build(
        *(b.op(Op.FULLY_CONNECTED, [x, w, None], (*shape[:-1], len(w)), "FullyConnected", **options) for w in matrices)
    )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(0, 7), st.booleans())
def test_a_basis_keeps_every_product(odd, power, has_factors):
    rng, columns = np.random.default_rng(odd), odd << power
    basis = Basis(np.exp(rng.standard_normal(columns)) if has_factors else None, group_for(columns))
    x, weights = rng.standard_normal((3, columns)), rng.standard_normal((5, columns))
    assert litert.snr(x @ weights.T, basis.of_inputs(x) @ basis.of_weights(weights).T) > 100


def test_the_rotation_is_hadamards():
    assert np.allclose(Basis(group=32).of_inputs(np.eye(32)), hadamard(32) / 32**0.5)


def test_heavy_tailed_weights_are_rotated_without_data_and_stay_on_xnnpack():
    model = dense(spiky())
    rotated, plain = (quantizer.quantize(model, bits=4, rotation=x, check=False) for x in ("auto", "none"))
    assert reading.kinds(rotated.to_bytes()) == ["RESHAPE", "FULLY_CONNECTED", "RESHAPE", "FULLY_CONNECTED"]
    assert reading.kinds(plain.to_bytes()) == ["FULLY_CONNECTED"]
    assert litert.off_xnnpack(rotated.to_bytes()) == []
    assert litert.agreement(model, rotated.to_bytes()) > litert.agreement(model, plain.to_bytes()) + 2


@pytest.mark.parametrize(
    ("weights", "options"),
    [(normal(CHANNELS, COLUMNS), {"bits": 4}), (spiky(), {}), (spiky(), {"bits": 4, "rounding": "nearest"})],
    ids=["normal already", "8 bits", "nearest"],
)
def test_nothing_is_rotated_where_it_gains_little_or_plain_rounding_is_asked(weights, options):
    assert reading.kinds(quantizer.quantize(dense(weights), check=False, **options).to_bytes()) == ["FULLY_CONNECTED"]


def test_layers_with_one_input_share_its_basis_and_are_reported_as_themselves():
    loudness = np.exp(1.5 * normal(COLUMNS))
    model, samples = dense(spiky(), spiky(seed=1)), normal(240, 2, 3, COLUMNS) * loudness
    options = {"bits": 4, "granularity": "block", "data": samples[:200]}
    result = quantizer.quantize(model, **options)
    assert reading.kinds(result.to_bytes()) == [
        "MUL",
        "RESHAPE",
        "FULLY_CONNECTED",
        "RESHAPE",
        *["FULLY_CONNECTED"] * 2,
    ]
    assert snr_on(model, result.to_bytes(), samples[200:]) > 26
    assert litert.agreement(model, result.to_bytes(), [samples[-1]]) > 24
    assert [layer.local_snr_db > 24 and layer.weight_snr_db > 12 for layer in result.report.layers] == [True] * 2
    assert len([layer for layer in open_model(result.to_bytes()).layers if layer.weights]) == 2


def test_a_rotated_layer_can_still_be_resized():
    model = dense(spiky(), shape=(1, 1, COLUMNS), shape_signature=(1, -1, COLUMNS))
    x, interpreter = normal(1, 5, COLUMNS), litert.load(quantizer.quantize(model, rotation="hadamard").to_bytes())
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], x.shape)
    interpreter.allocate_tensors()
    assert litert.snr(x @ spiky().T, litert.invoke(interpreter, [x])[0]) > 36


@pytest.mark.parametrize("code", [Op.EMBEDDING_LOOKUP, Op.GATHER])
@pytest.mark.parametrize("granularity", ["channel", "tensor"])
def test_the_rows_of_a_rotated_table_are_rotated_back(code, granularity):
    b, ids = Builder(), np.int32([5, 0, 1023])
    inputs = [b.input((3,), np.int32), b.constant(spiky())]
    model = b.build(b.op(code, inputs[:: -1 if code == Op.GATHER else 1], (3, COLUMNS), name="rows"))
    result = quantizer.quantize(model, rotation="hadamard", granularity=granularity, eval_data=ids[None])
    assert reading.kinds(result.to_bytes())[-3:] == ["RESHAPE", "FULLY_CONNECTED", "RESHAPE"]
    assert litert.agreement(model, result.to_bytes(), [ids]) > 22
    assert [(layer.name, layer.weight_snr_db > 22) for layer in result.report.layers] == [("rows", True)]


def test_a_weight_that_is_also_read_as_it_is_keeps_its_basis():
    b, loudness = Builder(), np.float32([60, 40, *[1] * (COLUMNS - 2)])
    weights = b.constant(normal(CHANNELS, COLUMNS) / loudness)
    y = b.dense(b.input((1, COLUMNS)), weights)
    model = b.build(y, b.op(Op.MUL, [b.graph.inputs[0], weights], weights.shape, "Mul"))
    samples = normal(60, 1, COLUMNS) * loudness
    written = quantizer.quantize(model, data=samples, rotation="hadamard").to_bytes()
    assert reading.kinds(written).count("MUL") == 1 and "RESHAPE" not in reading.kinds(written)


@pytest.mark.parametrize("options", [{}, {"bits": 4}, {"bits": 4, "granularity": "block"}], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_onnx_products_and_a_tied_table_in_a_rotated_basis(options, dtype):
    nodes = [
        node("Gather", ["table", "ids"], ["x"]),
        node("MatMul", ["x", "a"], ["first"]),
        node("Gemm", ["x", "b"], ["second"], transB=1),
        node("Transpose", ["table"], ["head"]),
        node("MatMul", ["x", "head"], ["y"]),
    ]
    weights = {"table": spiky(256, 64), "a": spiky(64, 96), "b": spiky(80, 64)}
    feeds, outputs = {"ids": np.arange(0, 250, 10)}, ["first", "second", "y"]
    model = onnx_graphs.model(nodes, feeds, outputs, **{name: (x / 8).astype(dtype) for name, x in weights.items()})
    data = {"ids": np.random.default_rng(0).integers(0, 256, (40, 25))}
    result, written = onnx_graphs.quantized(model, rotation="hadamard", data=data, **options)
    assert onnx_graphs.operators(written).count("Shape") >= 3
    assert onnx_graphs.worst_snr(model, written, feeds) > (14 if options else 36)
    assert min(layer.weight_snr_db for layer in result.report.layers) > 10


def test_the_choice_of_rotation_comes_back_from_a_saved_recipe(tmp_path):
    model = dense(normal(64, COLUMNS))
    result = quantizer.quantize(model, rotation="hadamard", check=False)
    result.save_recipe(tmp_path / "plan.toml")
    assert "RESHAPE" in reading.kinds(result.to_bytes())
    assert quantizer.quantize(model, recipe=tmp_path / "plan.toml", check=False).to_bytes() == result.to_bytes()


@pytest.mark.parametrize("kind", ["rotated", "smoothed", "strided", "int4 convolution"])
def test_a_hybrid_layer_among_integer_ones_keeps_what_is_done_to_its_input(kind):
    b, loudness = Builder(), np.float32([6 if kind == "smoothed" else 1, *[1] * 63])
    x = b.op(Op.MUL, [b.input((1, 4, 4, 64)), loudness], (1, 4, 4, 64), "Mul")
    if kind in ("rotated", "smoothed"):
        y = b.dense(x, b.constant(normal(256, 64) / loudness), name="own")
    else:
        y = b.conv(x, 256, size=1 if kind == "strided" else 3, stride=1 + (kind == "strided"), name="own")
    model, samples = b.build(b.op(Op.TANH, [b.op(Op.MUL, [y, [0.05]], y.shape, "Mul")], y.shape)), normal(40, *x.shape)
    rule = {"match": "own", "scheme": "hybrid", "bits": 4 if "int4" in kind else 8}
    rotation = "hadamard" if kind == "rotated" else "none"
    result = quantizer.quantize(model, scheme="int8", data=samples, rotation=rotation, recipe={"rules": [rule]})
    assert litert.agreement(model, result.to_bytes(), [samples[0]]) > 16


def test_a_small_head_is_smoothed_though_a_large_one_on_the_same_input_is_not():
    b, loud = Builder(), np.float32([100] * 2 + [1] * 254)
    x = b.input((1, 256), name="x")
    heads = [b.rng.standard_normal((64, 256)).astype(np.float32) * gain for gain in (loud, 1e-3 / loud)]
    model = b.build(*(b.dense(x, b.constant(w), name=name, bias=False) for w, name in zip(heads, "ab", strict=True)))
    data = (np.random.default_rng(0).standard_normal((256, 1, 256)) * loud).astype(np.float32)
    # Without a rule, such unlike columns would be taken for raw readings, and stay float16.
    result = quantizer.quantize(model, data=data, recipe={"rules": [{"match": ["a", "b"], "scheme": "hybrid"}]})
    assert result.to_dict()["passes"] == [{"name": "smoothing", "layers": ["b"]}]
    assert litert.agreement(model, result.to_bytes(), [data[-1]]) > 30


def test_smoothing_does_not_count_on_columns_that_its_samples_leave_idle():
    """Most neurons behind a GELU are idle on any few samples, and other samples wake others."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((1, 512, 256)).astype(np.float32) * np.where(np.arange(256) < 64, 1, 1e-3)
    accumulator = HessianAccumulator()
    accumulator.add(rows.astype(np.float32))
    factors = input_factors(rng.standard_normal((64, 256)), 1 << 22, accumulator.finish())
    assert factors is None or factors.min() > 0.5

"""Every place that a weight can be, in every encoding, against ONNX Runtime."""

from contextlib import closing

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

from quantizer.formats.opening import open_model
from support.onnx_forms import FORMS, IDS, OPTIONS, W, X, built, chain, one, product, tied
from support.onnx_graphs import (
    dense,
    info,
    large_floats,
    model,
    node,
    normal,
    operators,
    quantized,
    run,
    snr,
    worst_snr,
)
from support.runners import open_runner


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("form", FORMS)
def test_form_runs_right_and_reads_back(form, option):
    (original, feeds), (options, least) = built(form), OPTIONS[option]
    data = {"data": [feeds], "rounding": "nearest"} if option == "int8" else {}
    result, written = quantized(original, **options, **data)
    assert worst_snr(original, written, feeds) > least
    assert not large_floats(written.graph)
    assert (written.graph.input, written.graph.output) == (original.graph.input, original.graph.output)

    before, after = open_model(original), open_model(result.to_bytes())
    assert [(x.name, x.inputs, x.outputs) for x in after.layers] == [
        (x.name, x.inputs, x.outputs) for x in before.layers
    ]
    planned = {step.name: step.encoding for step in result.plan}
    for layer in after.layers:
        if not (form.startswith("float16") and option == "float16") and layer.name in planned:
            assert layer.encoding == planned[layer.name]
    assert all(row.weight_snr_db > least for row in result.report.layers)


@pytest.mark.parametrize("form", FORMS)
def test_form_is_calibrated_and_measured(form):
    original, feeds = built(form)
    result, written = quantized(original, data=[feeds] * 2, eval_data=[feeds])
    assert result.snr_db == pytest.approx(worst_snr(original, written, feeds), abs=0.1)
    assert result.snr_db > 33
    measured = [row.local_snr_db for row in result.report.layers if row.local_snr_db is not None]
    assert len(measured) == {"If": 2}.get(form, len(result.plan))
    assert all(33 < figure < 200 for figure in measured)


@pytest.mark.parametrize("form", ["tied by Transpose", "tied as a transposed copy", "tied across axes"])
@pytest.mark.parametrize("bits", [8, 4])
def test_tied_weights_are_stored_once(form, bits):
    _, written = quantized(built(form)[0], bits=bits)
    assert len([tensor for tensor in written.graph.initializer if len(tensor.raw_data) > 1024]) == 1


def test_a_table_that_is_read_in_half_precision_can_be_stored_so():
    narrow = node("Cast", ["w"], ["h"], to=TensorProto.FLOAT16)
    original, feeds = chain(narrow, node("Gather", ["h", "x"], ["y"]), x=IDS, w=W)
    written = quantized(original, scheme="float16")[1]
    assert operators(written) == ["Gather"]
    assert np.array_equal(run(written, feeds), run(original, feeds))


def test_a_sum_that_could_overflow_stays_in_float():
    original, feeds = one("MatMul", np.ones((1, 140_000), np.float32), np.ones((140_000, 2), np.float32))
    assert worst_snr(original, quantized(original)[1], feeds) > 60


def test_a_skipped_function_constant_is_not_repeated():
    original, _ = built("function")
    first = open_model(original).layers[0].name
    _, written = quantized(original, skip=first)
    assert len(large_floats(written.graph)) == 1


def test_each_scheme_uses_the_operators_that_it_promises():
    original, feeds = dense()
    assert "MatMulInteger" in operators(quantized(original)[1])
    assert "MatMulNBits" in operators(quantized(original, bits=4)[1])
    assert operators(quantized(original, scheme="weight-only")[1]) == ["Cast", "Mul", "MatMul"]
    assert operators(quantized(original, scheme="int8", data=[feeds])[1]).count("DequantizeLinear") == 2
    assert operators(quantized(built("Conv")[0])[1]) == ["Cast", "Mul", "Conv"]
    assert operators(quantized(built("Gather")[0])[1]) == ["Gather", "Gather", "Cast", "Mul"]


def test_a_row_does_not_depend_on_its_batch():
    original, feeds = dense()
    written = quantized(original)[1]
    others = feeds["x"] * np.float32([[1], [1e6], [0], [1e-20], [1]])
    (y,) = run(written, {"x": others})
    assert np.array_equal(y[[0, 4]], run(written, feeds)[0][[0, 4]])
    assert not y[2].any()
    assert min(map(snr, run(original, {"x": others})[0][[1, 3]] * 1e10, y[[1, 3]] * 1e10)) > 33


@pytest.mark.parametrize("options", [{}, {"bits": 4}, {"granularity": "block"}, {"scheme": "int8"}])
def test_extreme_codes_do_not_saturate(options):
    """Two products of 255 and 127 overflow the 16-bit sums of x86 kernels without VNNI."""
    original, feeds = one("MatMul", np.ones((8, 64), np.float32), np.ones((64, 64), np.float32))
    written = quantized(original, **options, data=[feeds], rounding="nearest")[1]
    assert worst_snr(original, written, feeds) > 40


RULES = [
    {"scheme": "unchanged"},
    {"scheme": "float16"},
    {"scheme": "hybrid"},
    {"scheme": "hybrid", "granularity": "tensor"},
    {"scheme": "weight-only"},
    {"scheme": "int8"},
    {"scheme": "hybrid", "bits": 4},
    {"scheme": "weight-only", "bits": 4, "granularity": "block"},
]


@given(st.lists(st.sampled_from(RULES), min_size=4, max_size=4), st.sampled_from([9, 11, 13, 18]))
def test_any_mix_of_encodings_is_right(rules, opset):
    original, feeds = chain(
        node("Gather", ["table", "x"], ["e"], "a"),
        node("Gemm", ["e", "w", "bias"], ["h"], "b"),
        node("Gemm", ["h", "w", "bias0"], ["g"], "c", transB=1),
        node("Transpose", ["table"], ["t"]),
        node("MatMul", ["g", "t"], ["y"], "d"),
        x=np.arange(20),
        opset=opset,
        table=normal(32, 64),
        w=W,
        bias=normal(96),
        bias0=normal(64),
    )
    recipe = {"rules": [{"match": name, **rule} for name, rule in zip("abcd", rules, strict=True)]}
    result, written = quantized(original, recipe=recipe, data=[feeds], rounding="nearest")
    is_narrow = any(step.encoding.bits == 4 for step in result.plan)
    assert worst_snr(original, written, feeds) > (12 if is_narrow else 30)
    document = open_model(written)
    assert {x.name: x.encoding for x in document.layers} == {step.name: step.encoding for step in result.plan}
    with closing(open_runner(document, document.entry_points[0])) as runner:
        assert np.array_equal(runner.run(feeds)["y"], run(written, feeds)[0])


@pytest.mark.parametrize("options", [{}, {"bits": 4}])
def test_an_empty_batch_gives_an_empty_result(options):
    original, _ = tied(product("e", "u", "h"), product("h", "v"), u=W, v=normal(96, 32))
    original.graph.input[0].CopyFrom(info("x", ["batch", "length"], np.int64))
    assert run(quantized(original, **options)[1], {"x": IDS[:, :0]})[0].shape == (2, 0, 32)


@pytest.mark.parametrize("option", ["hybrid", "4 bits", "4 bits in blocks", "8 bits in blocks", "int8"])
@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_a_product_is_right_where_the_runtime_folds_no_constants(option, level):
    (original, feeds), (options, least) = dense(256, 64), OPTIONS[option]
    _, written = quantized(original, **options, data=[feeds], rounding="nearest")
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    plain = onnxruntime.InferenceSession(written.SerializeToString(), settings, disabled_optimizers=["ConstantFolding"])
    assert snr(run(original, feeds)[0], plain.run(None, feeds)[0]) > least


@pytest.mark.parametrize("size", [1e-9, 1e7])
def test_weights_whose_block_scales_float16_cannot_hold_get_a_scale_for_each_channel(size):
    original = model([node("MatMul", ["x", "w"], ["y"])], {"x": X}, w=W * np.float32(size))
    result, written = quantized(original, bits=4, granularity="block")
    assert str(result.plan[0].encoding) == "int4 hybrid" and not result.warnings
    assert worst_snr(original, written, {"x": X}) > 15


def test_the_zeros_of_sparse_activations_stay_exact():
    """Were they all off by one same error, weights with a mean would add that up."""
    x = np.zeros((32, 1024), np.float32)
    x[:, :8], x[:, 8] = 1 + normal(32, 8) ** 2, -0.17
    original = model([node("MatMul", ["x", "w"], ["y"])], {"x": x}, w=normal(1024, 64) + 1)
    result, written = quantized(original, scheme="hybrid")
    assert result.plan[0].encoding.scheme == "hybrid" and worst_snr(original, written, {"x": x}) > 38

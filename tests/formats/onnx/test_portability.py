"""What browsers, OpenVINO, Arm's kernels and other releases of ONNX Runtime need of the forms that are written."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

import quantizer
from quantizer.core.progress import silent
from quantizer.formats.opening import open_model
from quantizer.pipeline.job import open_job
from quantizer.pipeline.stages import build
from quantizer.recipe.rules import Recipe, Settings
from quantizer.runtimes.engines import Runtime
from support.onnx_graphs import dense, model, node, normal, operators, quantized, run, snr, worst_snr

LIMIT = 10_000  # bytes, in place of the runtime's 1 GiB


def as_loaded(written, path, limit=None):
    """The graph once ONNX Runtime has folded its constants."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    if limit:
        options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", str(limit))
    onnxruntime.InferenceSession(written.SerializeToString(), options)
    return onnx.load(path)


def kernel_of(written):
    (kernel,) = (each for each in written.graph.node if each.op_type == "MatMulNBits")
    return kernel, {each.name: each.i for each in kernel.attribute}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([48, 77, 128, 256, 512]),
    st.sampled_from([2, 4]),
    st.sampled_from(["hybrid", "weight-only"]),
    st.sampled_from([{}, {"granularity": "tensor"}, *({"block_size": size} for size in (16, 32, 64, 256))]),
    st.booleans(),
)
def test_packed_products_have_short_blocks_and_stored_codes(columns, bits, scheme, scaling, is_tied):
    feeds = {"x": normal(5, columns), "ids": np.arange(64)}
    rows = node("Gather", ["w", "ids"], ["rows"]) if is_tied else node("Identity", ["ids"], ["rows"])
    original = model([node("Gemm", ["x", "w"], ["y"], transB=1), rows], feeds, ["y", "rows"], w=normal(64, columns))
    result, written = quantized(original, bits=bits, scheme=scheme, rotation="none", **scaling)
    kernel, attributes = kernel_of(written)
    assert attributes["block_size"] <= 32
    sources = {each.output[0]: (each.op_type, len(each.input)) for each in written.graph.node}
    assert sources.get(kernel.input[1]) in (None, ("Max", 1))
    layer = open_model(written).layers[0]
    assert layer.encoding == result.plan[0].encoding
    y, looked_up = run(written, feeds)
    assert snr(feeds["x"] @ layer.weights[0].matrix().T, y) > 38  # all that is left is the activations' rounding
    assert not is_tied or np.array_equal(looked_up, layer.weights[0].matrix())
    assert worst_snr(original, written, feeds) > {2: 5, 4: 15}[bits]


@pytest.mark.parametrize("rounding", ["nearest", "balanced", "calibrated"])
@pytest.mark.parametrize("granularity", ["tensor", "channel", "block"])
def test_int4_scales_lose_nothing_when_cut_to_bfloat16(tmp_path, rounding, granularity):
    original, _ = dense(128, 64)
    data = [{"x": normal(5, 128, seed=seed)} for seed in range(8)] if rounding == "calibrated" else None
    _, written = quantized(original, bits=4, rounding=rounding, granularity=granularity, data=data)
    loaded = as_loaded(written, tmp_path / "loaded.onnx")
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in loaded.graph.initializer}
    scales = stored[kernel_of(loaded)[0].input[2]]
    assert not (scales.view(np.uint32) & 0xFFFF).any()
    if rounding == "nearest":  # so the codes were chosen for these scales, not for finer ones
        before, after = (open_model(each).layers[0].weights[0].matrix() for each in (original, written))
        assert (np.abs(after - before).reshape(len(scales), -1).max(1) <= scales * 0.50001).all()


@pytest.mark.parametrize(
    ("options", "release", "encoding", "stated"),
    [
        ({"bits": 4}, None, "int4 hybrid", "1.24"),
        ({"bits": 4}, "1.23", "int4 hybrid", "1.17"),
        ({"bits": 4, "scheme": "weight-only"}, None, "int4 weight-only", "1.17"),
        ({"bits": 4}, "1.16", "int8 hybrid", None),
        ({"bits": 2}, "1.24", "int2 hybrid", "1.24"),
        ({"bits": 2}, "1.23", "int4 hybrid", "1.17"),
        ({"block_size": 32}, "1.23", "int8 hybrid, blocks of 32", "1.23"),
        ({"block_size": 32}, "1.22", "int8 hybrid", None),
    ],
)
def test_a_named_release_gets_only_what_it_has(options, release, encoding, stated):
    original, feeds = dense(opset=12)
    result, written = quantized(original, runtime_version=release, **options)
    assert str(result.plan[0].encoding) == encoding and not result.warnings
    assert (result.runtime.partition("ONNX Runtime ")[2] or None) == stated
    assert worst_snr(original, written, feeds) > 5


def test_the_stated_release_allows_for_the_opset():
    result, _ = quantized(dense(opset=22)[0], bits=4, runtime_version="1.20")
    assert result.runtime.endswith("ONNX Runtime 1.21")
    assert result.warnings == ("the model already needs ONNX Runtime 1.21",)


def test_a_size_budget_tries_two_bits_only_on_a_release_that_has_them():
    original, _ = dense(256, 256)
    options = {"data": [{"x": normal(5, 256, seed=seed)} for seed in range(8)], "max_size": 25_000}
    assert quantizer.quantize(original, runtime_version="1.24", **options).plan[0].encoding.bits == 2
    with pytest.raises(quantizer.BudgetError) as missed:
        quantizer.quantize(original, runtime_version="1.23", **options)
    assert missed.value.best.plan[0].encoding.bits == 4


def within_limit(original, settings):
    recipe = Recipe(settings, targeting={"max_folded_bytes": LIMIT})
    with open_job(open_model(original), recipe, Runtime("reference", 1), (), 0, silent) as job:
        built = build(job, job.default_choices)
        written = onnx.load_from_string(built.model.to_bytes())
    onnx.checker.check_model(written, full_check=True)
    return built.plan, written


X, W, IDS = normal(5, 64), normal(64, 100), np.arange(100)
LARGE = {
    "MatMul": lambda: ([node("MatMul", ["x", "w"], ["y"])], {"w": W}),
    "Gemm": lambda: ([node("Gemm", ["x", "w", "b"], ["y"], transB=1, alpha=0.5)], {"w": W.T, "b": normal(100)}),
    "tied": lambda: ([node("Gather", ["w", "ids"], ["e"]), node("Gemm", ["e", "w"], ["y"], transB=1)], {"w": W.T}),
}


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize("form", LARGE)
@pytest.mark.parametrize(
    "options",
    [{"scheme": "float16"}, *({"scheme": "weight-only", "granularity": x} for x in ("tensor", "channel", "block"))],
    ids=str,
)
def test_a_matrix_too_large_to_fold_is_decoded_once_in_parts(tmp_path, options, form, opset):
    (nodes, weights), feeds = LARGE[form](), {"x": X, "ids": IDS}
    if form == "tied" and opset < 11:  # its Gemm needs a bias
        nodes[1].input.append("b")
        weights["b"] = normal(100)
    original = model(nodes, feeds, opset=opset, **weights)
    (plan, written), (_, whole) = within_limit(original, Settings(**options)), quantized(original, **options)

    def decoding(each):
        graph = as_loaded(each, tmp_path / "loaded.onnx", LIMIT).graph
        stored = {tensor.name for tensor in graph.initializer}
        return [x.op_type for x in graph.node if stored.issuperset(x.input)]

    assert decoding(whole) and not decoding(written)
    assert operators(written).count("MatMul") == 3
    assert worst_snr(whole, written, feeds) > 120
    assert written.ByteSize() < whole.ByteSize() + 1500
    after, expected = open_model(written).layers, open_model(whole).layers
    assert [(x.name, x.encoding) for x in after] == [(row.name, row.encoding) for row in plan]
    assert np.array_equal(after[-1].weights[0].matrix(), expected[-1].weights[0].matrix())
    assert worst_snr(written, quantized(written)[1], feeds) > 30


def test_any_other_weight_too_large_to_fold_stays_float():
    original = model([node("Conv", ["x", "w"], ["y"])], {"x": normal(1, 32, 6, 6)}, w=normal(24, 32, 3, 3))
    ((row,), written) = within_limit(original, Settings())
    assert "on every run" in row.reason and written == original

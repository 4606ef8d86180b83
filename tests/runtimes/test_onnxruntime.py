"""The runner, calibration, budgets and reports on ONNX models, and on what ONNX Runtime's quantizers write."""

from contextlib import closing

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import quantizer
from quantizer.core.errors import ModelError
from quantizer.formats.opening import open_model
from quantizer.runtimes.onnxruntime import runner as runner_module
from support.onnx_graphs import dense, model, node, normal, quantized, run, snr, worst_snr
from support.runners import open_runner

FEEDS = {"ids": np.arange(12)[None]}


def sequence_model():
    nodes = [
        node("Gather", ["table", "ids"], ["e"], "embed"),
        node("Neg", ["e"], ["n"]),
        node("MatMul", ["n", "w1"], ["h"], "project"),
        node("Tanh", ["h"], ["t"], "squash"),
        node("Conv", ["t", "k", "b"], ["c"], "mix", pads=[1, 1]),
        node("Add", ["c", "e"], ["s"], "skip"),
        node("LSTM", ["s", "wi", "wr"], ["y"], "recur", hidden_size=32),
    ]
    weights = {"table": normal(50, 64), "w1": normal(64, 64) / 8, "k": normal(12, 12, 3) / 6, "b": normal(12)}
    return model(nodes, FEEDS, opset=13, **weights, wi=normal(1, 128, 64) / 8, wr=normal(1, 128, 32) / 8)


def runner_of(source):
    document = open_model(source)
    return closing(open_runner(document, document.entry_points[0], threads=1))


def all_tensors(runner):
    known = dict(FEEDS)
    runner.run(FEEDS, ["e", "n", "h", "t", "c", "s", "y", "not a label"], known.__setitem__)
    return known


def test_compute_runs_only_what_lies_between():
    with runner_of(sequence_model()) as runner:
        known = all_tensors(runner)
        np.testing.assert_allclose(runner.compute("h", {"e": 2 * known["e"]}), 2 * known["h"], atol=1e-5)
        np.testing.assert_allclose(runner.compute("s", {"e": known["e"]}), known["s"], atol=1e-5)
        assert runner.compute("s", {"c": known["c"]}) is None


def test_resume_gives_what_a_cut_model_gives_and_reuses_its_sessions(monkeypatch):
    original, opened = sequence_model(), []
    cut = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(original)).extract_model(["ids", "h"], ["y"])
    with runner_of(original) as runner:
        known = all_tensors(runner)
        for label in "ehtcsy":
            np.testing.assert_allclose(runner.resume(known, label, known[label])["y"], known["y"], atol=1e-5)
        monkeypatch.setattr(runner_module, "OnnxSession", lambda *arguments, **_: opened.append(arguments))
        other = normal(1, 12, 64)
        np.testing.assert_allclose(runner.resume(known, "h", other)["y"], run(cut, {**FEEDS, "h": other})[0], atol=1e-5)
    assert not opened


def test_sequences_pass_through_resume_and_are_measured_as_vectors():
    nodes = [
        node("MatMul", ["x", "u"], ["h"]),
        node("SplitToSequence", ["h"], ["parts"]),
        node("MatMul", ["h", "w"], ["y"]),
        node("ConcatFromSequence", ["parts"], ["z"], axis=0),
    ]
    feeds = {"x": normal(3, 64)}
    original = model(nodes, feeds, "yz", u=normal(64, 64), w=normal(64, 32))
    original.graph.output.append(onnx.helper.make_tensor_sequence_value_info("parts", onnx.TensorProto.FLOAT, None))
    report = quantizer.compare(original, quantizer.quantize(original).to_bytes(), data=[feeds])
    assert report.outputs[1].snr_db == pytest.approx(report.outputs[2].snr_db)
    assert not any(row.is_estimated or row.output_snr_db is None for row in report.layers)


@pytest.mark.parametrize("operator", ["RandomNormalLike", "RandomUniformLike", "RandomNormal"])
def test_random_operators_draw_the_same_noise_in_both_models(operator):
    draw = node(operator, ["h"], ["n"]) if "Like" in operator else node(operator, [], ["n"], shape=[2000, 48])
    nodes = [node("MatMul", ["x", "w"], ["h"]), draw, node("Add", ["h", "n"], ["y"])]
    feeds = {"x": normal(2000, 64) / 8}
    original = model(nodes, feeds, ("y", "n"), w=normal(64, 48))
    assert quantizer.quantize(original, data=[feeds, {name: -values for name, values in feeds.items()}]).snr_db > 33
    with runner_of(original) as runner:
        assert runner.run(feeds)["n"].std() == pytest.approx(1 if "Normal" in operator else 12**-0.5, rel=0.02)


def test_a_large_model_reaches_the_runtime_in_files(monkeypatch):
    expected = quantizer.quantize(
        sequence_model(), data=[FEEDS, {name: np.roll(values, values.size // 2) for name, values in FEEDS.items()}]
    ).snr_db
    monkeypatch.setattr("quantizer.runtimes.onnxruntime.session._IN_MEMORY_BYTES", 0)
    result = quantizer.quantize(
        sequence_model(), data=[FEEDS, {name: np.roll(values, values.size // 2) for name, values in FEEDS.items()}]
    )
    assert result.snr_db == pytest.approx(expected, abs=0.01)
    assert all(row.local_snr_db for row in result.report.layers)


def test_the_runtimes_complaints_are_model_errors():
    original, feeds = dense()
    original.graph.node.append(node("Unknown", ["y"], ["z"], domain="nobody"))
    original.opset_import.add(domain="nobody", version=1)
    assert quantizer.quantize(original).plan[0].encoding.scheme == "hybrid"
    with pytest.raises(ModelError, match=r"ONNX Runtime cannot load.*Unknown"):
        quantizer.quantize(original, data=[feeds, {name: -values for name, values in feeds.items()}])


@pytest.mark.parametrize(
    ("operator", "x", "w", "attributes"),
    [
        ("MatMul", (2, 5, 8), (8, 6), {}),
        ("Gemm", (8, 5), (6, 8), {"transA": 1, "transB": 1}),
        ("Conv", (2, 4, 7, 6), (6, 2, 3, 2), {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ("Conv", (1, 4, 9), (6, 4, 3), {"dilations": [2]}),
        ("Conv", (1, 4, 9), (6, 4, 2), {"auto_pad": "SAME_UPPER"}),
        ("ConvTranspose", (1, 4, 5), (4, 6, 4), {"strides": [2], "pads": [1, 1]}),
    ],
)
def test_an_operand_times_the_matrix_view_is_the_layers_output(operator, x, w, attributes):
    feeds = {"x": normal(*x)}
    original = model([node(operator, ["x", "w"], ["y"], **attributes)], feeds, w=normal(*w))
    (layer,) = open_model(original).layers
    (weight,) = layer.weights
    rows = np.moveaxis(weight.load(), weight.channel_axis, 0).reshape(
        layer.operand.groups, 6 // layer.operand.groups, -1
    )
    product = np.concatenate(list(layer.operand.unfold(feeds["x"]) @ rows.mT), axis=1)
    (y,) = run(original, feeds)
    np.testing.assert_allclose(product, np.moveaxis(y, 1 if "Conv" in operator else -1, -1).reshape(-1, 6), atol=1e-4)


def test_calibration_corrects_the_bias():
    samples = [{"x": normal(64, 64, seed=seed) / 100 + 1} for seed in range(4)]
    original = model([node("Gemm", ["x", "w", "b"], ["y"])], samples[0], w=normal(64, 48), b=normal(48))
    options = {"scheme": "weight-only", "bits": 4}
    plain, calibrated = quantized(original, **options)[1], quantized(original, data=samples[1:], **options)[1]
    assert worst_snr(original, calibrated, samples[0]) > worst_snr(original, plain, samples[0]) + 15


@pytest.mark.parametrize("granularity", ["channel", "block"])
def test_calibration_moves_outliers_into_the_weights(granularity):
    loudness = np.where(np.arange(64) % 32, 1, 300).astype(np.float32)
    samples = [{"x": (normal(200, 64, seed=seed) * loudness).T.copy()} for seed in range(3)]
    nodes = [node("Gemm", ["x", "w"], ["y"], transA=1), node("Neg", ["w"], ["z"])]
    original = model(nodes, samples[0], "yz", w=normal(64, 128) / loudness[:, None])
    # Without a rule, such unlike columns would be taken for raw readings, and stay float16.
    options = {"granularity": granularity, "recipe": {"rules": [{"match": "op:Gemm", "scheme": "hybrid"}]}}
    plain = quantized(original, **options)[1]
    result, written = quantized(original, data=samples[1:], **options)
    assert worst_snr(original, written, samples[0]) > max(worst_snr(original, plain, samples[0]) + 10, 30)
    assert result.report.layers[0].weight_snr_db > 30


@pytest.mark.parametrize("least", [20, 45, 70])
def test_a_budget_holds_on_the_runtime(least):
    original = sequence_model()
    samples = [{"ids": np.random.default_rng(seed).integers(0, 50, (1, 12))} for seed in range(12)]
    result, written = quantized(original, data=samples[:8], eval_data=samples[8:], min_snr=least)
    outputs = [np.stack([run(each, feeds)[0] for feeds in samples[8:]]) for each in (original, written)]
    assert snr(*outputs) >= least
    assert result.bytes_after <= result.bytes_before * {20: 0.3, 45: 0.6, 70: 1}[least]


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter([FEEDS])

    def get_next(self):
        return next(self.samples, None)


def static(form):
    return lambda *paths: quantization.quantize_static(*paths, Reader(), quant_format=form, per_channel=True)


@pytest.mark.parametrize(
    ("peer", "schemes"),
    [
        (lambda *paths: quantization.quantize_dynamic(*paths, per_channel=True, reduce_range=True), {"hybrid"}),
        (lambda *paths: quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8), {"hybrid"}),
        (static(quantization.QuantFormat.QDQ), {"int8"}),
    ],
)
def test_the_runtimes_own_quantizer_is_understood(tmp_path, peer, schemes):
    original, theirs = tmp_path / "float.onnx", tmp_path / "theirs.onnx"
    onnx.save(sequence_model(), original)
    peer(original, theirs)
    layers = [layer for layer in open_model(theirs).layers if layer.weights]
    assert {layer.encoding.scheme for layer in layers if layer.name.startswith(("project", "mix"))} == schemes
    report = quantizer.compare(original, theirs, data=[FEEDS])
    rows = [row for row in report.layers if row.elements]
    assert {row.name for row in rows} == {"embed", "project", "mix", "recur"}
    assert all(row.weight_snr_db > 30 and row.local_snr_db > 10 for row in rows)
    assert report.snr_db == pytest.approx(worst_snr(str(original), str(theirs), FEEDS), abs=0.01)


def test_layers_are_measured_across_a_resize_to_computed_sizes():
    nodes = [
        node("Shape", ["x"], ["sides"], start=2),
        node("Conv", ["x", "a"], ["h"]),
        node("Shape", ["h"], ["front"], end=2),
        node("Concat", ["front", "sides"], ["sizes"], axis=0),
        node("Resize", ["h", "", "", "sizes"], ["r"]),
        node("Conv", ["r", "b"], ["y"]),
    ]
    feeds = {"x": normal(1, 16, 8, 8)}
    original = model(nodes, feeds, a=normal(16, 16, 3, 3), b=normal(16, 16, 3, 3))
    report = quantizer.compare(original, quantized(original)[1], data=[feeds])
    assert not report.warnings and all(layer.output_snr_db > 30 for layer in report.layers)

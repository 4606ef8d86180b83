"""ONNX Runtime's own operators, as its optimizers write them, and its integer LSTM."""

import numpy as np
import onnx
import pytest

import quantizer
from quantizer.formats.opening import open_model
from quantizer.pipeline.preparing import prepare
from quantizer.recipe.rules import Recipe, Settings
from support.onnx_graphs import contrib, info, large_floats, model, node, normal, operators, quantized, run, worst_snr

X, PICTURE, TOKENS = normal(6, 64), normal(1, 16, 6, 6), normal(2, 5, 32)
MASK = np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])


def lone(operator, x, extra=(), **attributes):
    weights = {name: attributes.pop(name) for name in ("w", "b", "z") if name in attributes}
    feeds = {"x": x, **dict(extra)}
    inputs = ["x", *weights, *(name for name, _ in extra)]
    return model([contrib(operator, inputs, ["y"], "fused", **attributes)], feeds, **weights), feeds


def attention(columns=96, **options):
    return lone("Attention", TOKENS, w=normal(32, columns) / 6, b=normal(columns), num_heads=4, **options)


def convolution(**options):
    return lone("FusedConv", PICTURE, w=normal(16, 16, 3, 3), b=normal(16), pads=[1] * 4, **options)


TAKEN_APART = {
    "Gemm, Relu": lambda: lone("FusedGemm", X, w=normal(48, 64), b=normal(48), transB=1, activation="Relu"),
    "Gemm, LeakyRelu": lambda: lone("FusedGemm", X, w=normal(64, 48), activation="LeakyRelu", activation_alpha=0.3),
    "Gemm, HardSigmoid": lambda: lone(
        "FusedGemm", X, w=normal(64, 48), alpha=0.1, activation="HardSigmoid", activation_alpha=0.3, activation_beta=0.4
    ),
    "Conv": convolution,
    "Conv, Clip": lambda: convolution(activation="Clip", activation_params=[0.0, 6.0]),
    "Conv, a sum, LeakyRelu": lambda: convolution(z=PICTURE, activation="LeakyRelu", activation_params=[0.2]),
    "MatMul": lambda: lone("FusedMatMul", TOKENS, w=normal(48, 32), transB=1, alpha=0.5),
    "the older MatMul": lambda: lone("TransposeMatMul", X, w=normal(64, 48)),
    "Attention": attention,
    "Attention, causal": lambda: attention(unidirectional=1, scale=0.2),
    "Attention, masked": lambda: attention(extra=[("mask", MASK)], mask_filter_value=-50.0),
    "Attention, causal and masked": lambda: attention(extra=[("mask", MASK)], unidirectional=1),
    "Attention, a mask for each token": lambda: attention(extra=[("mask", MASK[:, None] * np.tri(5, dtype=np.int32))]),
    "Attention, narrow values": lambda: attention(80, qkv_hidden_sizes=[32, 32, 16]),
}
KEPT_WHOLE = {
    "Gemm, ScaledTanh": lambda: lone(
        "FusedGemm", X, w=normal(64, 48) / 8, activation="ScaledTanh", activation_alpha=1.0, activation_beta=0.5
    ),
    "MatMul, a transposed input": lambda: lone("FusedMatMul", X.T.copy(), w=normal(48, 64), transA=1, transB=1),
    "Attention, with starts": lambda: attention(extra=[("mask", np.int32([4, 5, 1, 0]))]),
    "CDist": lambda: lone("CDist", X, w=normal(48, 64), metric="sqeuclidean"),
}


@pytest.mark.parametrize("case", TAKEN_APART)
def test_taking_a_fused_operator_apart_keeps_its_results(case):
    source, feeds = TAKEN_APART[case]()
    written = onnx.load_from_string(prepare(open_model(source), Recipe(Settings("int8"))).model.to_bytes())
    onnx.checker.check_model(written, full_check=True)
    assert source.graph.node[0].op_type not in operators(written)
    assert worst_snr(source, written, feeds) > 100


@pytest.mark.parametrize("case", TAKEN_APART)
def test_its_product_gets_an_integer_kernel_and_is_found_by_diff(case):
    source, feeds = TAKEN_APART[case]()
    is_convolution = case.startswith("Conv")
    result, written = quantized(
        source, **{"scheme": "int8", "data": [feeds]} if is_convolution else {"scheme": "hybrid"}
    )
    assert ("QuantizeLinear" if is_convolution else "MatMulInteger") in operators(written)
    assert worst_snr(source, written, feeds) > 24
    layers = {each.name: each for each in quantizer.compare(source, result.to_bytes(), data=[feeds]).layers}
    assert layers["fused"].weight_snr_db > 35 and layers["fused"].output_snr_db < 60


@pytest.mark.parametrize("options", [{}, {"scheme": "float16"}, {"scheme": "hybrid"}, {"bits": 4}], ids=str)
@pytest.mark.parametrize("case", [*KEPT_WHOLE, "Gemm, Relu", "Attention"])
def test_every_form_is_stored_in_fewer_bits(case, options):
    source, feeds = (KEPT_WHOLE | TAKEN_APART)[case]()
    result, written = quantized(source, **options)
    assert not large_floats(written.graph)
    assert worst_snr(source, written, feeds) > (10 if "bits" in options else 30)
    assert quantizer.compare(source, result.to_bytes(), data=[feeds]).layers[0].weight_snr_db > 15


def test_a_skipped_operator_stays_fused():
    source, _ = attention()
    assert operators(quantized(source, scheme="hybrid", skip="fused")[1]) == ["Attention"]


def encoder():
    feeds = {"input_ids": np.int32([[5, 250, 7, 0, 0], [1, 2, 3, 4, 299]]), "attention_mask": MASK}
    inputs = ["input_ids", "", "words", "places", "", "gain", "shift", "attention_mask"]
    nodes = [
        contrib("EmbedLayerNormalization", inputs, ["e", "ends"]),
        contrib("Attention", ["e", "w", "b", "ends"], ["y"], num_heads=4),
    ]
    weights = {"words": normal(300, 32), "places": normal(128, 32), "w": normal(32, 96) / 6, "b": normal(96)}
    return model(nodes, feeds, gain=np.ones(32, np.float32), shift=normal(32), **weights), feeds


def test_fused_tables_are_quantized_and_checked_on_tokens():
    source, feeds = encoder()
    result = quantizer.quantize(source, scheme="hybrid")
    written = onnx.load_from_string(result.to_bytes())
    assert not large_floats(written.graph) and "MultiHeadAttention" in operators(written)
    assert result.verdict.evidence == "estimated" and worst_snr(source, written, feeds) > 33


def test_an_operator_without_a_form_is_warned_of():
    source = model([node("MatMul", ["x", "w"], ["y"])], {"x": X}, w=normal(64, 64))
    source.graph.node.append(node("Mystery", ["y", "v"], ["z"], domain="mine"))
    source.graph.initializer.append(onnx.numpy_helper.from_array(normal(64, 32), "v"))
    source.graph.output.append(info("z", [6, 32]))
    source.opset_import.add(domain="mine", version=1)
    warnings = quantizer.quantize(source, check=False).warnings
    assert any("33% of the weights stay float, in Mystery" in each for each in warnings)


def test_an_ort_file_is_named_for_what_it_is():
    with pytest.raises(quantizer.ModelError, match=r"\.ort format; quantize the \.onnx file"):
        quantizer.quantize(b"\x14\0\0\0ORTM" + bytes(64))


def lstm(directions=1, inputs=32, opset=17, **attributes):
    x, size = normal(7, 3, inputs), 24
    direction = "bidirectional" if directions == 2 else "forward"
    layer = node("LSTM", ["x", "w", "r", "b"], ["y", "h"], "cell", hidden_size=size, direction=direction, **attributes)
    weights = {"w": normal(directions, 4 * size, inputs) / 6, "r": normal(directions, 4 * size, size) / 5}
    return model([layer], {"x": x}, ("y", "h"), opset, b=normal(directions, 8 * size) / 9, **weights), {"x": x}


@pytest.mark.parametrize("granularity", ["channel", "tensor"])
@pytest.mark.parametrize(
    "form", [{}, {"directions": 2}, {"directions": 2, "inputs": 33}, {"layout": 0, "clip": 1.0}, {"opset": 10}], ids=str
)
def test_a_hybrid_lstm_runs_on_the_integer_kernel(form, granularity):
    source, feeds = lstm(**form)
    result, written = quantized(source, granularity=granularity)
    assert "DynamicQuantizeLSTM" in operators(written) and result.bytes_after < 0.45 * result.bytes_before
    assert worst_snr(source, written, feeds) > 30
    (layer,) = quantizer.compare(source, result.to_bytes(), data=[feeds]).layers
    assert layer.encoding.startswith("int8 hybrid") and layer.weight_snr_db > 35


def test_an_lstm_does_not_saturate_on_neighbouring_weights_of_one_sign():
    source, feeds = lstm(directions=2)
    source.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.full((2, 96, 32), 0.02, np.float32), "w"))
    feeds["x"][:] = 1
    written = quantized(source)[1]
    codes = [onnx.numpy_helper.to_array(each) for each in written.graph.initializer if len(each.dims) == 3]
    assert all(np.abs(each[..., ::2].astype(int) + each[..., 1::2]).max() <= 128 for each in codes) and len(codes) == 2
    assert worst_snr(source, written, feeds) > 30


@pytest.mark.parametrize("options", [{"bits": 4}, {"scheme": "weight-only"}], ids=str)
def test_other_encodings_keep_the_standard_lstm(options):
    source, feeds = lstm(directions=2)
    written = quantized(source, **options)[1]
    assert "LSTM" in operators(written) and run(written, feeds)[0].shape == (7, 2, 3, 24)

"""Layers that choose among experts stay precise, and the experts' stacks are quantized."""

import numpy as np
import pytest

import quantizer
from support import litert
from support.builder import Builder
from support.onnx_graphs import contrib, model, node, normal, operators, quantized, session, snr
from tflite_schema.enums import Op

WIDTH, EXPERTS = 128, 8
ROUTER = node("MatMul", ["x", "r"], ["logits"], "router")
CHOICES = {
    "TopK": [node("Softmax", ["logits"], ["p"]), node("TopK", ["p", "one"], ["share", "id"])],
    "ArgMax": [node("ArgMax", ["logits"], ["id"], axis=1)],
    "a threshold": [
        node("ReduceMean", ["logits"], ["mean"]),
        node("Greater", ["mean", "zero"], ["passes"]),
        node("Cast", ["passes"], ["id"], to=7),
    ],
}


def mixture(choice):
    nodes = [ROUTER, *CHOICES[choice], node("Gather", ["stack", "id"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    weights = {"r": normal(WIDTH, EXPERTS), "stack": normal(EXPERTS, WIDTH, 96), "one": np.int64([1])}
    return model(nodes, {"x": normal(1, WIDTH)}, zero=np.float32(0), **weights)


def snr_on_many(source, written, rows=1):
    tokens = normal(400, rows, WIDTH, seed=5)
    first, second = (
        np.array([each.run(None, {"x": x})[0] for x in tokens]) for each in map(session, (source, written))
    )
    return snr(first, second)


def encodings(result):
    return {layer.name: layer.encoding.scheme for layer in result.plan}


@pytest.mark.parametrize("choice", CHOICES)
def test_no_token_changes_its_expert(choice):
    result, written = quantized(source := mixture(choice))
    assert encodings(result)["router"] == "unchanged" and result.bytes_after < 0.27 * result.bytes_before
    assert snr_on_many(source, written) > 38


def test_a_budget_does_not_round_a_router_but_a_rule_does():
    source = mixture("TopK")
    assert encodings(quantizer.quantize(source, data=normal(64, 1, WIDTH), min_snr=10))["router"] == "unchanged"
    recipe = {"rules": [{"match": "router", "scheme": "hybrid"}]}
    assert encodings(quantized(source, recipe=recipe)[0])["router"] == "hybrid"


def test_a_last_layer_before_an_argmax_is_no_router():
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("MatMul", ["h", "r"], ["logits"], "head"), *CHOICES["ArgMax"]]
    source = model(nodes, {"x": normal(1, 1024)}, ["id"], w=normal(1024, WIDTH), r=normal(WIDTH, EXPERTS))
    assert encodings(quantized(source)[0])["head"] == "hybrid"


def test_a_stack_of_experts_is_decoded_once_and_not_in_every_run(tmp_path):
    import onnx

    written = quantized(source := mixture("ArgMax"), bits=4)[1]
    session(written, tmp_path / "loaded.onnx")
    assert operators(onnx.load(tmp_path / "loaded.onnx")).count("Gather") == 1
    assert snr_on_many(source, written) > 15


def test_the_fused_operator_for_experts():
    options = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    nodes = [ROUTER, contrib("MoE", ["x", "logits", "up", "", "down"], ["y"], **options)]
    weights = {"up": normal(EXPERTS, 128, WIDTH) / 11, "down": normal(EXPERTS, WIDTH, 64) / 8}
    source = model(nodes, {"x": normal(4, WIDTH)}, r=normal(WIDTH, EXPERTS) / 11, **weights)
    result, written = quantized(source)
    assert encodings(result)["router"] == "unchanged" and result.bytes_after < 0.27 * result.bytes_before
    assert snr_on_many(source, written, rows=4) > 35


def test_a_router_in_a_tflite_model():
    b = Builder()
    x = b.input((1, WIDTH))
    chosen = b.op(
        Op.ARG_MAX, [b.dense(x, EXPERTS, "router"), np.int32(1)], (1,), "ArgMax", dtype=np.int32, output_type=2
    )
    expert = b.op(Op.GATHER, [b.random((EXPERTS, WIDTH, 96)), chosen], (1, WIDTH, 96), "Gather")
    source = b.build(b.op(Op.BATCH_MATMUL, [x, expert], (1, 1, 96), "BatchMatMul"))
    result = quantizer.quantize(source)
    assert encodings(result)["router"] == "unchanged" and result.bytes_after < 0.29 * result.bytes_before
    assert min(litert.agreement(source, result.to_bytes(), [each]) for each in normal(40, 1, WIDTH)) > 33

"""Budgets on a full-integer ONNX model raise single layers, to forms that ONNX Runtime runs right."""

import numpy as np
import pytest

from support.onnx_graphs import model, node, normal, quantized, worst_snr

DATA, FEEDS = normal(48, 8, 6, 6), {"x": normal(1, 8, 6, 6, seed=1)}


def network(opset=13):
    """One channel between `loud` and `quiet` is 300 times the others, which one scale cannot hold. Tanh hides that
    from any pass that would even it out."""
    gains = np.float32([300, *[1] * 15])[:, None, None, None]
    nodes = [
        node("Conv", ["x", "w1"], ["a"], "first", pads=[1] * 4),
        node("Relu", ["a"], ["b"]),
        node("Conv", ["b", "w2"], ["c"], "loud", pads=[1] * 4),
        node("Tanh", ["c"], ["d"]),
        node("Conv", ["d", "w3"], ["e"], "quiet", pads=[1] * 4),
        node("Flatten", ["e"], ["f"]),
        node("MatMul", ["f", "w4"], ["y"], "head"),
    ]
    weights = {"w1": normal(16, 8, 3, 3) / 8, "w2": normal(16, 16, 3, 3) / 24 * gains, "w4": normal(576, 10)}
    weights["w3"] = normal(16, 16, 3, 3, seed=1) / 12 / gains.reshape(1, -1, 1, 1)
    return model(nodes, FEEDS, opset=opset, **weights)


@pytest.mark.parametrize("opset", [9, 13])
def test_only_the_layer_at_fault_leaves_int8(opset):
    original = network(opset)
    assert worst_snr(original, quantized(original, scheme="int8", data=DATA)[1], FEEDS) < 15
    result, written = quantized(original, scheme="int8", data=DATA, min_snr=22)
    schemes = {layer.name: layer.encoding.scheme for layer in result.plan if layer.elements}
    assert schemes == {"first": "int8", "loud": "weight-only", "quiet": "int8", "head": "int8"}
    assert worst_snr(original, written, FEEDS) > 22


@pytest.mark.parametrize(
    "budget", [{"min_snr": 35}, {"min_snr": 80}, {"max_size": "40kB"}, {"metric": "cosine", "min_metric": 0.999}]
)
def test_every_budget_holds_and_no_layer_claims_16_bits(budget):
    original = network()
    result, written = quantized(original, scheme="int8", data=DATA, **budget)
    assert all(layer.encoding.scheme != "int16x8" for layer in result.plan)
    assert worst_snr(original, written, FEEDS) > budget.get("min_snr", 22) and result.bytes_after <= (
        40_000 if "max_size" in budget else original.ByteSize()
    )
